"""Everything needed to answer one way, prepared and checked once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cryptography import x509

from citadel.errors import CannotSign
from citadel.keys.manager import in_hsm, open_key
from citadel.pki.builders import LeafSigner, Validity
from citadel.pki.certificates import certificates_pem
from citadel.pki.csr import VerifiedCsr
from citadel.pki.keys import generate_key, key_pem
from citadel.pki.names import allowed_hosts
from citadel.pki.paths import InvalidPath, issued_by, verify_leaf
from citadel.pki.spiffe import SpiffeId
from citadel.trust.crossing import serving_chain
from citadel.trust.state import SigningConfig, State


@dataclass(frozen=True, slots=True)
class Issuer:
    config: SigningConfig
    signer: LeafSigner
    in_hsm: bool
    reply_tail: tuple[str, ...]
    """What follows the leaf: an element for each intermediate, as ztunnel reads only the first certificate of each,
    then all the roots in one, which clients take as their whole trust store."""


@dataclass(frozen=True, slots=True)
class ServerCertificate:
    leaf: x509.Certificate
    chain_pem: bytes
    """The leaf first."""
    key_pem: bytes = field(repr=False)


def prepare_issuer(config: SigningConfig, key: str, trust_domain: str, now: datetime) -> Issuer:
    """Signs a trial leaf and verifies it as a client would, so that a broken signer is never put to use."""
    certificate = config.authority.signer
    signer = LeafSigner(certificate, open_key(key, certificate), (*config.chain, *config.own_roots))
    trial = signer.sign_workload(
        SpiffeId(trust_domain, "citadel", "trial"),
        VerifiedCsr(generate_key().public_key()),
        Validity.between(now, now + timedelta(seconds=2)),
    )
    try:
        verify_leaf(trial, config.chain, config.bundle, trust_domain, now)
    except InvalidPath as error:
        raise CannotSign("signer_invalid", f"a trial certificate does not verify: {error}") from None
    elements = [*([link] for link in config.chain), config.bundle]
    return Issuer(config, signer, in_hsm(key), tuple(certificates_pem(element).decode() for element in elements))


def servable_hosts(state: State, hosts: Sequence[str], now: datetime) -> list[str]:
    """One name that a constraint forbids would spoil the certificate for all the others, so it is left out."""
    config = state.newest.config
    chain = (*config.authority.path, *serving_chain(state, now))
    above = [root for root in config.own_roots if any(issued_by(link, root) for link in chain)]
    return allowed_hosts(hosts, (*chain, *above)) or list(hosts)


def issue_server_certificate(
    state: State, hosts: Sequence[str], lifetime: timedelta, now: datetime
) -> ServerCertificate:
    """For the CA itself and for istiod. These ignore the horizon, as they are reissued whenever `serving_chain` or
    the signer changes. The key may be in a token: call this off the event loop."""
    authority = state.newest.config.authority
    signer = LeafSigner(authority.signer, open_key(state.keys[authority.key_id], authority.signer))
    if now >= authority.expiry:
        raise CannotSign("signer_expired", "the signer's path has expired", "see `citadel root status`")
    key = generate_key()
    leaf = signer.sign_server(hosts, key.public_key(), Validity.between(now, min(now + lifetime, authority.expiry)))
    return ServerCertificate(leaf, certificates_pem((leaf, *serving_chain(state, now))), key_pem(key))
