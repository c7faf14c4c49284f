"""What a partner's own tools would make. Nothing here uses Citadel's certificate code."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from tests.testbed.authorities import pem, private_pem


def save_leaf(path, issuer, *names, ca=False):
    """Writes a leaf and its key to one file. Each name is a SPIFFE ID or an IP address."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    alternatives = [
        x509.UniformResourceIdentifier(name) if "://" in name else x509.IPAddress(ipaddress.ip_address(name))
        for name in names
    ]
    leaf = (
        x509.CertificateBuilder(issuer.certificate.subject, x509.Name.from_rfc4514_string("CN=leaf"), key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=1))
        .not_valid_after(now + timedelta(hours=1))
        .add_extension(x509.BasicConstraints(ca, None), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, ca, False, False, False), critical=True)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        .sign(issuer.key, hashes.SHA256())
    )
    path.write_bytes(pem(leaf) + private_pem(key))
    return path
