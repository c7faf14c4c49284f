"""CAs as an operator's own tools would make them. Nothing here uses Citadel's certificate code."""

import subprocess
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.testbed.process import tool

YEAR = timedelta(days=365)


@cache
def rsa_key(number=0):
    """The same key for the same number, as making one is slow."""
    return rsa.generate_private_key(65537, 2048)


def pem(*certificates):
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def private_pem(key, form=serialization.PrivateFormat.PKCS8, password=None):
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, form, encryption)


@dataclass(frozen=True)
class OutsideCa:
    certificate: x509.Certificate
    key: object
    parent: "OutsideCa | None" = None

    @property
    def path(self):
        return (self.certificate, *(self.parent.path if self.parent else ()))

    def files(self):
        """Istio's `cacerts` layout."""
        return {
            "ca-cert.pem": pem(self.certificate),
            "ca-key.pem": private_pem(self.key),
            "cert-chain.pem": pem(*self.path),
            "root-cert.pem": pem(self.path[-1]),
        }

    def save(self, folder, **replaced):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in (self.files() | replaced).items():
            (folder / name).write_bytes(data)
        return folder

    def crl(self, *revoked, now=None):
        now = now or datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder().issuer_name(self.certificate.subject)
        builder = builder.last_update(now - timedelta(hours=1)).next_update(now + timedelta(days=30))
        for certificate in revoked:
            entry = x509.RevokedCertificateBuilder(certificate.serial_number, now - timedelta(hours=1)).build()
            builder = builder.add_revoked_certificate(entry)
        return pem(builder.add_extension(x509.CRLNumber(1), critical=False).sign(self.key, hashes.SHA256()))


def make_ca(name, parent=None, *, key=None, now=None, start=None, life=10 * YEAR, path_length=None, ca=True, more=()):
    now = now or datetime.now(UTC)
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = name if isinstance(name, x509.Name) else x509.Name.from_rfc4514_string(f"CN={name},O=Example")
    signing_key = parent.key if parent else key
    builder = (
        x509.CertificateBuilder(parent.certificate.subject if parent else subject, subject, key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start or now - timedelta(hours=1))
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(ca, path_length), critical=True)
        .add_extension(x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), critical=False)
    )
    for extension in more:
        builder = builder.add_extension(extension, critical=True)
    return OutsideCa(builder.sign(signing_key, hashes.SHA256()), key, parent)


def cross_certificate(new_root, old_root, **options):
    return make_ca(new_root.certificate.subject, old_root, key=new_root.key, **options).certificate


def sign_request(csr, issuer, *, subject=None, **options):
    """The intermediate that `issuer` makes of a CSR, and then its chain."""
    public_only = SimpleNamespace(public_key=csr.public_key)
    return make_ca(subject or csr.subject, issuer, key=public_only, **options).path


def openssl(*args, stdin=b"", cwd=None):
    command = [tool("openssl", "install OpenSSL"), *map(str, args)]
    return subprocess.run(command, input=stdin, capture_output=True, check=True, cwd=cwd, timeout=60).stdout


def openssl_accepts(chain, roots, at=None):
    """Both are PEM, and the leaf comes first."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chain").write_bytes(chain)
        Path(folder, "roots").write_bytes(roots)
        only = ["-trusted", "roots", "-untrusted", "chain"]
        try:
            openssl("verify", *only, *(["-attime", int(at.timestamp())] if at else []), "chain", cwd=folder)
        except subprocess.CalledProcessError:
            return False
        return True
