"""The one profile of every certificate that is not a CA's."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from citadel.pki.certificates import extension
from citadel.pki.csr import VerifiedCsr
from citadel.pki.keys import PrivateKey, PublicKey, signature_hash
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
