"""The CA certificates that Citadel signs: roots, their renewals, and cross-certificates."""

from datetime import datetime, timedelta

from cryptography import x509

from citadel.pki.certificates import extension
from citadel.pki.keys import PrivateKey, check_key, key_id, signature_hash
from citadel.pki.leaf import key_usage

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
