"""Drafts of every certificate that Citadel makes. They hold no private key: only the signer in `ca/` signs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from citadel.pki.certificates import extension
from citadel.pki.csr import VerifiedCsr
from citadel.pki.keys import PrivateKey, PublicKey, check_key, key_id, signature_hash
from citadel.pki.names import constrains, host_name
from citadel.pki.spiffe import SpiffeId

MAX_BACKDATING = timedelta(minutes=2)
_MAX_COMMON_NAME = 64
_NO_SUBJECT = x509.Name([])


def key_usage(*, encipher: bool = False, ca: bool = False) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=False,
        key_encipherment=encipher,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )


def _extension(value: x509.ExtensionType, *, critical: bool) -> x509.Extension[x509.ExtensionType]:
    return x509.Extension(value.oid, critical, value)


_EC_USAGE = _extension(key_usage(), critical=True)
_RSA_USAGE = _extension(key_usage(encipher=True), critical=True)


@dataclass(frozen=True, slots=True)
class Validity:
    not_before: datetime
    not_after: datetime

    @classmethod
    def between(cls, now: datetime, end: datetime) -> "Validity":
        """Backdated for slow clocks, but only a little: ztunnel renews at the midpoint, and loops if that is past."""
        backdating = min(MAX_BACKDATING, (end - now) / 10)
        return cls((now - backdating).replace(microsecond=0), end.replace(microsecond=0))


class LeafSigner:
    """Signs leaves under one CA certificate. What they all share is built once."""

    def __init__(self, certificate: x509.Certificate, key: PrivateKey, above: Sequence[x509.Certificate] = ()) -> None:
        """`above` has the other CAs that a verifier may find on a leaf's path."""
        self._key = key
        # A common name could break a directoryName constraint, which an empty subject never does.
        self._may_name = not any(constrains(ca, x509.DirectoryName) for ca in (certificate, *above))
        self._hash = signature_hash(key)
        both_roles = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        self._issuer = certificate.subject
        self._shared = [
            _extension(x509.BasicConstraints(ca=False, path_length=None), critical=True),
            _extension(both_roles, critical=False),
        ]
        if identifier := extension(certificate, x509.SubjectKeyIdentifier):
            authority = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier)
            self._shared.append(_extension(authority, critical=False))

    def sign_workload(self, identity: SpiffeId, csr: VerifiedCsr, validity: Validity) -> x509.Certificate:
        uri = str(identity)
        subject = _NO_SUBJECT
        if csr.wants_common_name and self._may_name and len(uri) <= _MAX_COMMON_NAME:
            subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, uri)])
        return self._sign(subject, [x509.UniformResourceIdentifier(uri)], csr.public_key, validity)

    def sign_server(self, hosts: Sequence[str], key: PublicKey, validity: Validity) -> x509.Certificate:
        return self._sign(_NO_SUBJECT, [host_name(host) for host in hosts], key, validity)

    def _sign(
        self, subject: x509.Name, names: list[x509.GeneralName], key: PublicKey, validity: Validity
    ) -> x509.Certificate:
        extensions = [
            *self._shared,
            _RSA_USAGE if isinstance(key, rsa.RSAPublicKey) else _EC_USAGE,
            _extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False),
            _extension(x509.SubjectAlternativeName(names), critical=True),
        ]
        # Each of the builder's methods copies it. Only those for the dates check anything that could be wrong here.
        return (
            x509.CertificateBuilder(self._issuer, subject, key, x509.random_serial_number(), extensions=extensions)
            .not_valid_before(validity.not_before)
            .not_valid_after(validity.not_after)
            .sign(self._key, self._hash)
        )


BACKDATING = timedelta(hours=1)
_MAX_ORGANIZATION = 64
# What a CA is and may do. The other extensions describe its issuer, so they do not carry over to another certificate.
_OWN_EXTENSIONS = (
    x509.BasicConstraints,
    x509.ExtendedKeyUsage,
    x509.KeyUsage,
    x509.NameConstraints,
    x509.SubjectAlternativeName,
    x509.SubjectKeyIdentifier,
)


def make_root(key: PrivateKey, trust_domain: str, now: datetime, lifetime: timedelta) -> x509.Certificate:
    # Each root has its own subject, because ztunnel picks a CRL by issuer name alone.
    subject = x509.Name(
        [
            x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, trust_domain[:_MAX_ORGANIZATION]),
            x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Citadel root {now:%Y-%m-%d} {key_id(key.public_key())[:8]}"),
        ]
    )
    return (
        _draft(subject, now, now + lifetime)
        .subject_name(subject)
        .public_key(key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(key_usage(ca=True), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, signature_hash(key))
    )


def renew_root(root: x509.Certificate, key: PrivateKey, now: datetime, lifetime: timedelta) -> x509.Certificate:
    """Same subject, key and key identifier, so every leaf verifies under either copy."""
    return _copy(root, _draft(root.subject, now, now + lifetime)).sign(key, signature_hash(key))


def cross_sign(
    root: x509.Certificate, issuer: x509.Certificate, issuer_key: PrivateKey, now: datetime, end: datetime
) -> x509.Certificate:
    """Lets those who trust only `issuer` verify what `root` signs."""
    identifier = extension(issuer, x509.SubjectKeyIdentifier) or x509.SubjectKeyIdentifier.from_public_key(
        issuer_key.public_key()
    )
    return (
        _copy(root, _draft(issuer.subject, now, end))
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier), critical=False)
        .sign(issuer_key, signature_hash(issuer_key))
    )


def _draft(issuer: x509.Name, now: datetime, end: datetime) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATING)
        .not_valid_after(end)
    )


def _copy(original: x509.Certificate, draft: x509.CertificateBuilder) -> x509.CertificateBuilder:
    draft = draft.subject_name(original.subject).public_key(check_key(original.public_key()))
    if original.version is x509.Version.v1:  # the copy is of version 3, and must say that it is a CA
        return draft.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    for item in original.extensions:
        if isinstance(item.value, _OWN_EXTENSIONS):
            draft = draft.add_extension(item.value, item.critical)
    return draft
