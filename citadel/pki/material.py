"""CA files, in Istio's layout or cert-manager's, read into one checked value."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from cryptography import x509

from citadel.pki.assembly import Names, cautions, crosses_in, find_path
from citadel.pki.authority import Authority
from citadel.pki.certificates import certificates_pem, is_self_signed, name_of
from citadel.pki.crl import Crls, crls_pem, revoked
from citadel.pki.keys import KeyRef, key_pem
from citadel.pki.paths import Certificates
from citadel.pki.pem import BadFile, read_certificates, read_crls, read_key, salvage_certificates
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
    key: KeyRef
    """PEM, or the URI of a key in an HSM."""
    crls: Crls | None = None
    """None if there was no CRL file; empty if the file was."""
    damage: tuple[str, ...] = ()
    """Blocks of the root file that could not be read."""
    warnings: tuple[str, ...] = ()
    sources: Mapping[x509.Certificate, str] = field(default_factory=dict, compare=False)
    """The file that each certificate came from."""
    crosses: Certificates = ()
    """Cross-certificates for the root that came with the chain. They are not judged yet."""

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
    found = find_path(signer, chain, roots, sources, Names(involved, layout.roots), trust_domain, now)
    path, true_roots = found.path, tuple(filter(is_self_signed, found.roots))
    # In cert-manager's layout, ca.crt may hold the issuer's chain, which is not meant to be trusted.
    anchors = true_roots if layout is _TLS and found.root in true_roots else found.roots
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
    authority = Authority(path, anchors)
    warnings = (*unread, *cautions(authority, chain, trust_domain))
    return Material(authority, key, crls, roots.damage, warnings, sources, crosses_in(chain, authority))


def istio_layout(authority: Authority, bundle: Certificates, key: KeyRef, crls: Crls) -> dict[str, bytes]:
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
) -> tuple[KeyRef, x509.Certificate]:
    text = KeyRef(decode_text(files[layout.key]).strip())
    if text.in_hsm:
        return text, candidates[0]  # Only the HSM can tell whether they match.
    key = read_key(layout.key, files[layout.key], passphrase)
    for certificate in candidates:
        if certificate.public_key() == key.public_key():
            return KeyRef(key_pem(key).decode()), certificate
    raise BadFile(f"{layout.key} is not the key of {name_of(candidates[0])} in {layout.signer}: supply a matching pair")
