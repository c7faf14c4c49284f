"""CA files, in Istio's layout or cert-manager's, read into one checked value."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from cryptography import x509

from citadel.pki.authority import Authority
from citadel.pki.certificates import certificates_pem, is_self_signed, name_of
from citadel.pki.crl import Crls, crls_pem, revoked
from citadel.pki.keys import UnsupportedKey, check_key, in_hsm, key_pem
from citadel.pki.paths import Certificates, InvalidPath, NoPath, check_ca, signer_path
from citadel.pki.pem import BadFile, read_certificates, read_crls, read_key, salvage_certificates
from citadel.pki.verdict import explain_gap, path_faults
from citadel.text import decode_text

ISTIO_GENERATED = "istio-generated"
CRL_FILE = "ca-crl.pem"


@dataclass(frozen=True, slots=True)
class _Layout:
    signer: str
    key: str
    chain: str
    roots: str

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.signer, self.key, self.chain, self.roots)))


_ISTIO = _Layout("ca-cert.pem", "ca-key.pem", "cert-chain.pem", "root-cert.pem")
_TLS = _Layout("tls.crt", "tls.key", "tls.crt", "ca.crt")
# istiod reads only these two back from a Secret that it generated, and lets the others go stale.
_SELF_SIGNED = _Layout("ca-cert.pem", "ca-key.pem", "ca-cert.pem", "ca-cert.pem")
FILE_NAMES = (*_ISTIO.names, *_TLS.names, CRL_FILE, ISTIO_GENERATED)


@dataclass(frozen=True, slots=True)
class Material:
    """A set of CA files: the signer with its path and roots, its key, and any CRLs."""

    authority: Authority
    key: str = field(repr=False)
    """PEM, or the URI of a key in an HSM."""
    crls: Crls | None = None
    """None if there was no CRL file; empty if the file was."""
    damage: tuple[str, ...] = ()
    """Blocks of the root file that could not be read."""
    warnings: tuple[str, ...] = ()
    sources: Mapping[x509.Certificate, str] = field(default_factory=dict, compare=False)
    """The file that each certificate came from."""

    @property
    def digest(self) -> str:
        crls = b"none" if self.crls is None else crls_pem(self.crls)
        return hashlib.sha256(self.authority.digest.encode() + crls).hexdigest()[:32]


def read_material(
    files: Mapping[str, bytes],
    trust_domain: str,
    now: datetime,
    passphrase: bytes | None = None,
    *,
    emergency: bool = False,
) -> Material:
    """Finds the signer and its path. Dates are not checked, since an expired root can still be renewed with its key."""
    layout = _layout_of(files)
    candidates = _whole(layout.signer, files, passphrase)
    chain = (*candidates, *_whole(layout.chain, files, passphrase))
    roots = salvage_certificates(layout.roots, files[layout.roots], passphrase)
    if not candidates:
        read_certificates(layout.signer, files[layout.signer])
    if not roots.certificates:
        read_certificates(layout.roots, files[layout.roots], passphrase)
    key, signer = _key_and_signer(layout, files, candidates, passphrase)
    sources = dict.fromkeys(chain, layout.chain) | dict.fromkeys(roots.certificates, layout.roots)
    sources[signer] = layout.signer
    involved = ", ".join(name for name in layout.names if name != layout.key)
    try:
        check_ca(signer)
        # The root file may hold intermediates too. They are anchors only if the path reaches no true root.
        listed = _with_renewal(roots.certificates, signer)
        true_roots, links = tuple(filter(is_self_signed, listed)), (*chain, *listed)
        try:
            path = _path(signer, links, true_roots, trust_domain, now)
            anchors = true_roots if layout is _TLS else listed
        except InvalidPath:
            path, anchors = _path(signer, links, listed, trust_domain, now), listed
    except InvalidPath as error:
        problem = f"{involved}: {error}"
        if isinstance(error, NoPath):
            problem = f"{sources[error.highest]}: {explain_gap(error.highest, list(sources), layout.roots)}"
            if roots.damage:  # What is missing may be in the damaged part, so the only advice is to mend that.
                problem = problem.rpartition(": ")[0]
        raise BadFile("; ".join([problem, *roots.damage])) from None
    for certificate in path:
        try:
            check_key(certificate.public_key())
        except UnsupportedKey as error:
            raise BadFile(f"{sources[certificate]}: in {name_of(certificate)}, {error}") from None
    crls, unread = None, []
    try:
        crls = read_crls(CRL_FILE, files[CRL_FILE]) if CRL_FILE in files else None
    except BadFile as error:
        if not emergency:
            raise
        unread.append(f"{error}. The emergency goes ahead without that file")
    for certificate in revoked(crls or (), path):
        raise BadFile(
            f"{CRL_FILE} revokes {name_of(certificate)}, which these files sign under: use another intermediate"
        )
    warnings = (
        *unread,
        *_warnings(path, chain, anchors),
        *(fault.text for fault in path_faults(path, trust_domain) if fault.only_webpki),
    )
    return Material(Authority(path, anchors), key, crls, roots.damage, warnings, sources)


def istio_layout(authority: Authority, bundle: Certificates, key: str, crls: Crls) -> dict[str, bytes]:
    files = {
        _ISTIO.signer: certificates_pem([authority.signer]),
        _ISTIO.key: key.encode(),
        _ISTIO.chain: certificates_pem(authority.path),
        _ISTIO.roots: certificates_pem(bundle),
    }
    return files | ({CRL_FILE: crls_pem(crls)} if crls else {})


def _layout_of(files: Mapping[str, bytes]) -> _Layout:
    if not files:
        raise BadFile(
            f"it does not exist or has no CA files: supply {', '.join(_ISTIO.names)}; or {', '.join(_TLS.names)}"
        )
    if _TLS.signer in files or not any(name in files for name in _ISTIO.names):
        layout = _TLS
    else:
        layout = _SELF_SIGNED if ISTIO_GENERATED in files else _ISTIO
    if absent := [name for name in layout.names if name not in files]:
        raise BadFile(f"{' and '.join(absent)} not found: supply all of {', '.join(layout.names)}")
    return layout


def _whole(name: str, files: Mapping[str, bytes], passphrase: bytes | None) -> Certificates:
    found = salvage_certificates(name, files[name], passphrase)
    if found.damage:
        raise BadFile(found.damage[0])
    return found.certificates


def _key_and_signer(
    layout: _Layout, files: Mapping[str, bytes], candidates: Certificates, passphrase: bytes | None
) -> tuple[str, x509.Certificate]:
    text = decode_text(files[layout.key]).strip()
    if in_hsm(text):
        return text, candidates[0]  # Only the HSM can tell whether they match.
    key = read_key(layout.key, files[layout.key], passphrase)
    for certificate in candidates:
        if certificate.public_key() == key.public_key():
            return key_pem(key).decode(), certificate
    raise BadFile(f"{layout.key} is not the key of {name_of(candidates[0])} in {layout.signer}: supply a matching pair")


def _with_renewal(roots: Certificates, signer: x509.Certificate) -> Certificates:
    """A renewed root replaces the older copy of itself that was left in the root file."""

    def superseded(root: x509.Certificate) -> bool:
        return root.public_key() == signer.public_key() and root.not_valid_after_utc < signer.not_valid_after_utc

    if not is_self_signed(signer):
        return roots
    return tuple(dict.fromkeys(signer if superseded(root) else root for root in roots))


def _path(
    signer: x509.Certificate, chain: Certificates, roots: Certificates, trust_domain: str, now: datetime
) -> Certificates:
    links = [link for link in dict.fromkeys(chain) if not is_self_signed(link)]
    try:
        return signer_path(signer, links, roots, trust_domain, now)
    except InvalidPath:
        return signer_path(signer, links, roots, trust_domain, None)


def _warnings(path: Certificates, chain: Certificates, roots: Certificates) -> tuple[str, ...]:
    warnings = [
        f"{name_of(certificate)} is not on the path from the signer to its root, and is left out"
        for certificate in dict.fromkeys(chain)
        if certificate not in (*path, *roots) and not is_self_signed(certificate)
    ]
    for root in roots:
        try:
            check_ca(root)
        except InvalidPath:
            warnings.append(f"{name_of(root)} is among the roots, but cannot be a CA for workloads: remove it")
    if not is_self_signed(path[-1]):
        warnings.append(
            f"{name_of(path[-1])} is trusted as a root but is not self-signed, which OpenSSL accepts only with "
            "-partial_chain: supply the path up to a self-signed root"
        )
    return tuple(warnings)
