"""What the agent has to serve: its own identity, and the files that Envoy names."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import structlog
from cryptography import x509

from citadel.agent.identity import Identity
from citadel.agent.secrets import Secret, certificate_secret, roots_secret, trust_domain_secret
from citadel.agent.settings import AgentSettings
from citadel.agent.trust import beside_file
from citadel.agent.watch import Changes
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.pki.certificates import name_of
from citadel.pki.crl import Crls
from citadel.pki.pem import read_certificates, read_crls, read_key, salvage_certificates
from citadel.tasks import off_loop
from citadel.watched_files import WatchedFiles

SYSTEM_ROOTS = "file-root:system"
# Where systems keep their bundle, in the order in which pilot-agent looks.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/usr/local/etc/ssl/cert.pem",
    "/etc/ssl/certs/ca-certificates",
)


class UnknownSecret(CitadelError):
    """The name is malformed or not allowed, so waiting will not give it a secret."""


def watch_secret(name: str, folders: Sequence[Path]) -> WatchedFiles[Secret]:
    """Watches the files of a `file-cert:CHAIN~KEY` or `file-root:FILE` name, which must be inside `folders`."""
    if name == SYSTEM_ROOTS:
        return WatchedFiles([Path(SYSTEM_ROOTS)], _system_roots, lambda _: _read_system_bundle())
    kind, _, files = name.partition(":")
    paths = [Path(text) for text in files.split("~")] if kind == "file-cert" else [Path(files)]
    if (kind, len(paths)) not in (("file-cert", 2), ("file-root", 1)) or not files.isprintable():
        raise UnknownSecret(f"{name[:200]!r} is no secret: use default, ROOTCA, file-cert:CHAIN~KEY or file-root:FILE")
    for path in paths:
        _confined(path, folders)
    parse = partial(_certificate, name, paths[0], paths[1]) if kind == "file-cert" else partial(_roots, name, paths[0])
    # The check is made again at each read, since a link can be pointed elsewhere.
    return WatchedFiles(paths, parse, lambda path: _read_regular(_confined(path, folders)))


def _confined(path: Path, folders: Sequence[Path]) -> Path:
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
        raise UnknownSecret(f"{str(path)[:200]!r} is outside the folders that may be served: see --secret-folder")
    return real


def _read_regular(path: Path) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for some paths); opening a pipe would block
        raise CitadelError(f"{str(path)[:200]!r} is not a file: check the secret's name and the mount")
    return read_file(path)


def _read_system_bundle() -> bytes:
    if not (path := os.environ.get("SSL_CERT_FILE") or next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)):
        raise CitadelError(f"there is no bundle for {SYSTEM_ROOTS}: install ca-certificates, or set SSL_CERT_FILE")
    return _read_regular(Path(path))


def _system_roots(data: bytes) -> Secret:
    """One odd root among a vendor's hundred must not cost the proxy all the others."""
    found = salvage_certificates("the system's bundle", data)
    if not found.certificates:
        raise CitadelError("the system's bundle holds no certificate: install ca-certificates, or set SSL_CERT_FILE")
    if found.damage:
        log.warning("system_roots_skipped", count=len(found.damage), cause=found.damage[0])
    return roots_secret(SYSTEM_ROOTS, found.certificates)


def _certificate(name: str, chain_path: Path, key_path: Path, chain_data: bytes, key_data: bytes) -> Secret:
    chain, key = read_certificates(str(chain_path), chain_data), read_key(str(key_path), key_data)
    if chain[0].public_key() != key.public_key():
        raise CitadelError(f"{key_path} is not the key of {chain_path}: replace both together")
    return certificate_secret(name, chain, key)


def _roots(name: str, path: Path, data: bytes) -> Secret:
    return roots_secret(name, read_certificates(str(path), data))


log = structlog.get_logger()
_FIX = "give the CA no --extra-roots of a party that may not sign this trust domain's identities"


class ForeignRoots:
    """Warns that --spiffe-validator lets every root from the CA vouch for our trust domain, even another party's.

    A reply does not say whose a root is, so this goes by names, and decides nothing.
    """

    def __init__(self) -> None:
        self._own_names: set[x509.Name | str | bytes] = set()
        self._reported: list[x509.Certificate] = []
        cause = "--spiffe-validator files every root from the CA under this trust domain, its --extra-roots too"
        log.warning("roots_not_kept_apart", cause=cause, fix=_FIX)

    def check(self, identity: Identity) -> None:
        # A rotation hands out a root before our chain leads to it, and after. Such a root was on an earlier chain, or
        # is named for the trust domain, as Citadel's and istiod's are, or for the organisation behind our chain.
        self._own_names.add(identity.spiffe_id.trust_domain)
        for link in identity.chain:
            self._own_names.update(_names(link.issuer))
        foreign = [root for root in identity.roots if self._own_names.isdisjoint(_names(root.subject))]
        if any(root not in self._reported for root in foreign):
            cause = (
                f"these roots can sign any identity in {identity.spiffe_id.trust_domain}, but this agent's chain "
                "does not lead to them"
            )
            fix = f"nothing, if the CA is rotating to or from them; otherwise {_FIX}"
            log.warning("foreign_roots", roots=[name_of(root) for root in foreign], cause=cause, fix=fix)
        self._reported = foreign


def _names(name: x509.Name) -> Iterable[x509.Name | str | bytes]:
    return [name, *(part.value for part in name.get_attributes_for_oid(x509.NameOID.ORGANIZATION_NAME))]


CERTIFICATE, ROOTS = "default", "ROOTCA"
# How long a call that must be answered waits for an agent that is still starting.
PATIENCE = timedelta(seconds=3)


class Catalog:
    """The secrets that SDS and the Workload API serve. `changes` announces each change to them."""

    def __init__(self, settings: AgentSettings, now: Callable[[], datetime] = utc_now) -> None:
        self._settings, self._now = settings, now
        self._own: dict[str, Secret] = {}
        self._files: dict[str, WatchedFiles[Secret]] = {}
        self._crl_file: WatchedFiles[Crls] | None = None
        self.identity: Identity | None = None
        self.crls: Crls = ()
        self.changes = Changes()
        self._poll_crl()

    def valid_identity(self) -> Identity | None:
        identity = self.identity
        return identity if identity and self._now() < identity.expires else None

    def publish(self, identity: Identity) -> None:
        revocations = beside_file(identity, (self._crl_file.value if self._crl_file else None) or ())
        if self._settings.spiffe_validator:
            roots = trust_domain_secret(ROOTS, identity, revocations.crls)
        else:
            roots = roots_secret(ROOTS, identity.roots, revocations)
        self._own = {CERTIFICATE: certificate_secret(CERTIFICATE, identity.chain, identity.key), ROOTS: roots}
        self.identity, self.crls = identity, revocations.crls
        self.changes.announce()

    def secret(self, name: str) -> Secret | None:
        """Returns the named secret, or None if there is none yet. Raises `UnknownSecret` if there never will be."""
        if name == CERTIFICATE and not self.valid_identity():
            return None
        if name in (CERTIFICATE, ROOTS):
            return self._own.get(name)
        if name not in self._files:
            self._files[name] = watch_secret(name, self._settings.secret_folders)
            self._files[name].poll()
        return self._files[name].value

    async def poll_files(self, names_in_use: Collection[str]) -> None:
        self._files = {name: files for name, files in self._files.items() if name in names_in_use}
        for files in list(self._files.values()):
            if await files.refresh():
                self.changes.announce()
        crl_changed = await off_loop(self._settings.crl_file, self._poll_crl) if self._settings.crl_file else False
        if crl_changed and self.identity:
            self.publish(self.identity)

    def _poll_crl(self) -> bool:
        # Istio's CRL volume is optional, so a file that has never been there is no problem.
        path = self._settings.crl_file
        if path and not self._crl_file and os.path.lexists(path):
            self._crl_file = WatchedFiles([path], partial(read_crls, str(path)))
        return bool(self._crl_file and self._crl_file.poll())
