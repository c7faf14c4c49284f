"""Reads certificates, keys and CRLs from files: PEM, DER, PKCS#7 or PKCS#12. Errors name the file and the block."""

import base64
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InternalError, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import pkcs7, pkcs12

from citadel.errors import CitadelError
from citadel.pki.armor import Block, find_blocks
from citadel.pki.keys import PrivateKey, UnsupportedKey, check_key

# Everything that `cryptography` raises for bytes that it cannot read.
UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    InternalError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)
_CERTIFICATE_LABELS = (
    "",
    "CERTIFICATE",
    "X509 CERTIFICATE",
    "TRUSTED CERTIFICATE",
    "PKCS7",
    "PKCS #7 SIGNED DATA",
    "CMS",
)
_MAX_TRUST_SETTINGS_BYTES = 512


class BadFile(CitadelError):
    pass


@dataclass(frozen=True, slots=True)
class Salvage:
    certificates: tuple[x509.Certificate, ...]
    damage: tuple[str, ...]


def read_certificates(name: str, data: bytes) -> tuple[x509.Certificate, ...]:
    """At least one certificate, in file order and without repeats. Any damage is an error."""
    found = salvage_certificates(name, data)
    if found.damage:
        raise BadFile(found.damage[0])
    if not found.certificates:
        raise BadFile(f"{name} {_contents(data)}: put a PEM certificate there")
    return found.certificates


def salvage_certificates(name: str, data: bytes, passphrase: bytes | None = None) -> Salvage:
    """The certificates that can be read, and a message for each block that cannot. Other kinds of block are skipped."""
    certificates: list[x509.Certificate] = []
    damage = []
    for block in find_blocks(data):
        if block.label not in _CERTIFICATE_LABELS:
            continue
        if found := _certificates_in(block, passphrase):
            certificates += found
        else:
            damage.append(_damaged(name, block, "certificate"))
    return Salvage(tuple(dict.fromkeys(certificates)), tuple(damage))


def read_key(name: str, data: bytes, passphrase: bytes | None = None) -> PrivateKey:
    blocks = [block for block in find_blocks(data) if not block.label or block.label.endswith("PRIVATE KEY")]
    if not blocks:
        raise BadFile(f"{name} {_contents(data)}: put the private key there")
    if len({block.der for block in blocks}) > 1:
        raise BadFile(f"{name} holds {len(blocks)} private keys: keep only the one that belongs to the certificate")
    key = _key_in(name, blocks[0], passphrase)
    try:
        check_key(key.public_key())
    except UnsupportedKey as error:
        raise BadFile(f"{name}, block {blocks[0].number}: {error}") from None
    assert isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey)
    return key


def read_crls(name: str, data: bytes) -> tuple[x509.CertificateRevocationList, ...]:
    """An empty file holds none."""
    blocks = find_blocks(data)
    crls = []
    for block in blocks:
        if block.label in ("", "X509 CRL", "CRL"):
            try:
                crl = x509.load_der_x509_crl(block.der)
                _ = crl.issuer, crl.extensions, crl.next_update_utc
            except UNREADABLE:
                raise BadFile(_damaged(name, block, "CRL")) from None
            crls.append(crl)
    if blocks and not crls:
        raise BadFile(f"{name} {_contents(data)}: put PEM CRLs there, or leave it empty")
    return tuple(crls)


def _certificates_in(block: Block, passphrase: bytes | None) -> list[x509.Certificate]:
    def archive(der: bytes) -> list[x509.Certificate]:
        _, first, others = pkcs12.load_key_and_certificates(der, passphrase)
        return [first, *others] if first else others

    readers: list[Callable[[bytes], list[x509.Certificate]]] = [
        lambda der: [x509.load_der_x509_certificate(der)],
        pkcs7.load_der_pkcs7_certificates,
        archive,
    ]
    if block.label == "TRUSTED CERTIFICATE":
        readers = [_without_trust_settings]
    for read in readers:
        with _trying():
            certificates = read(block.der)
            for certificate in certificates:
                # These are parsed on first use. Find any damage now, while the file's name is known.
                _ = certificate.subject, certificate.issuer, certificate.extensions, certificate.public_key()
                _ = certificate.not_valid_before_utc, certificate.not_valid_after_utc
            return certificates
    return []


def _without_trust_settings(der: bytes) -> list[x509.Certificate]:
    """OpenSSL appends its own few bytes to a "trusted" certificate."""
    for surplus in range(_MAX_TRUST_SETTINGS_BYTES):
        with suppress(ValueError):
            return [x509.load_der_x509_certificate(der[: len(der) - surplus])]
    return []


def _key_in(name: str, block: Block, passphrase: bytes | None) -> PrivateKeyTypes:
    headers = f"Proc-Type: 4,ENCRYPTED\nDEK-Info: {block.cipher}\n\n" if block.cipher else ""
    body = base64.encodebytes(block.der).decode()
    clean = f"-----BEGIN {block.label}-----\n{headers}{body}-----END {block.label}-----\n".encode()
    for password in (None, passphrase):
        with _trying():
            return serialization.load_der_private_key(block.der, password)
        with _trying():
            return serialization.load_pem_private_key(clean, password)
        with _trying():
            return serialization.load_ssh_private_key(clean, password)
        with _trying():
            if key := pkcs12.load_key_and_certificates(block.der, password)[0]:
                return key
    where = f"{name}, block {block.number}"
    if block.der and (block.cipher or "ENCRYPTED" in block.label):
        if passphrase is None:
            raise BadFile(f"{where}: the key is encrypted; put its passphrase in a file and pass --passphrase-file")
        raise BadFile(f"{where}: the passphrase does not open the key; check the contents of --passphrase-file")
    if block.der and not block.label:
        raise BadFile(f"{where}: it is not a private key, or is encrypted; if it is, check --passphrase-file")
    raise BadFile(_damaged(name, block, "private key"))


@contextmanager
def _trying() -> Iterator[None]:
    """Runs a parser that may be the wrong one for these bytes."""
    with suppress(*UNREADABLE), warnings.catch_warnings(action="ignore"):
        yield


def _damaged(name: str, block: Block, kind: str) -> str:
    cause = block.damage or f"it is not a whole {kind}"
    return f"{name}, block {block.number}: {cause}; copy or export the {kind} again"


def _contents(data: bytes) -> str:
    labels = dict.fromkeys(block.label for block in find_blocks(data))
    return f"holds only {', '.join(labels)}" if labels else "is empty"
