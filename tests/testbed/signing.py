"""Orders for an upstream."""

from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from citadel.upstream.base import Order


def make_order(name="citadel-1", lifetime=timedelta(days=30)):
    subject = x509.Name.from_rfc4514_string(f"CN=Mesh CA {name},O=Example")
    key = ec.generate_private_key(ec.SECP256R1())
    return Order(name, x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256()), lifetime)
