"""The Secret `istiod-tls`, which holds the certificate with which istiod serves xDS and its webhooks."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from cryptography import x509

from citadel.ca.signer import sign_server
from citadel.errors import CitadelError
from citadel.pki.certificates import certificates_pem, extension
from citadel.pki.paths import issued_by
from citadel.pki.pem import parse_certificates, parse_key
from citadel.publish.objects import Family, blocks_of
from citadel.trust.crossing import servable_hosts, serving_chain
from citadel.trust.state import State

ISTIOD_TLS = Family("Secret", "istiod-tls", ("tls.crt", "tls.key", "ca.crt"))
# Istio's chart puts this label on the Service of each revision and of each revision tag.
ISTIOD_SERVICES = {"labelSelector": "app=istiod"}
_LIFETIME = timedelta(days=30)


def istiod_hosts(namespace: str, services: Iterable[str], custom: Iterable[str]) -> list[str]:
    names = {"istiod", "istiod-remote", "istio-pilot", *services}
    return sorted({*(f"{name}.{namespace}.svc" for name in names), *custom})


def istiod_files(state: State, hosts: list[str], known: Iterable[Mapping[str, str]], now: datetime) -> dict[str, str]:
    """Returns the Secret's files: the first of `known` that is still right, or else a new certificate and key.

    The signing key may be in an HSM, so call this off the event loop.
    """
    roots = {"ca.crt": certificates_pem(state.newest.config.bundle).decode()}
    hosts = servable_hosts(state, hosts, now)
    for files in known:
        # istiod before 1.31 reads ca.crt again only when tls.crt or tls.key changes.
        same_roots = set(blocks_of(files.get("ca.crt", ""))) == set(blocks_of(roots["ca.crt"]))
        if same_roots and _still_right(files, state, hosts, now):
            return {**files, **roots}
    issued = sign_server(state, "istiod-tls", hosts, _LIFETIME, now)
    return {"tls.crt": issued.chain_pem.decode(), "tls.key": issued.key_pem.decode(), **roots}


def chain_in(files: Mapping[str, str]) -> tuple[x509.Certificate, ...]:
    """Returns the chain in `tls.crt`, or nothing if it cannot be read."""
    try:
        return parse_certificates("tls.crt", files.get("tls.crt", "").encode())
    except CitadelError:
        return ()


def hosts_of(leaf: x509.Certificate) -> set[str]:
    return {str(name.value) for name in extension(leaf, x509.SubjectAlternativeName) or ()}


def _still_right(files: Mapping[str, str], state: State, hosts: list[str], now: datetime) -> bool:
    if not (chain := chain_in(files)):
        return False
    try:
        key = parse_key("tls.key", files.get("tls.key", "").encode())
    except CitadelError:
        return False
    leaf, authority = chain[0], state.newest.config.authority
    start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    # A certificate that ends with its signer is not renewed early, as a new one would last no longer.
    renew_at = end if end >= authority.expiry else start + (end - start) / 2
    return (
        start <= now < renew_at
        and issued_by(leaf, authority.signer)
        and chain[1:] == serving_chain(state, now)
        and hosts_of(leaf) == set(hosts)
        and key.public_key() == leaf.public_key()
    )
