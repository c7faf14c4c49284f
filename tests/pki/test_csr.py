import base64
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given
from hypothesis import strategies as st

from citadel.errors import InvalidRequest
from citadel.pki.csr import MAX_CSR_BYTES, make_csr, verify_csr
from citadel.pki.keys import UnsupportedKey, check_key, generate_key
from tests.testbed.authorities import rsa_key

KEY = generate_key()
DER = x509.load_pem_x509_csr(make_csr(KEY).encode()).public_bytes(Encoding.DER)


def armored(der):
    return f"-----BEGIN CERTIFICATE REQUEST-----\n{base64.encodebytes(der).decode()}-----END CERTIFICATE REQUEST-----\n"


def reason(text):
    with pytest.raises(InvalidRequest) as caught:
        verify_csr(text)
    return caught.value.reason


@pytest.mark.parametrize("curve", [ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1(), None])
def test_each_allowed_key_is_taken(curve):
    key = ec.generate_private_key(curve) if curve else rsa_key()
    assert verify_csr(make_csr(key)).public_key == key.public_key()


@pytest.mark.parametrize(
    ("key", "digest"),
    [
        (rsa.generate_private_key(65537, 1024), hashes.SHA256()),
        (ec.generate_private_key(ec.SECP256K1()), hashes.SHA256()),
        (ed25519.Ed25519PrivateKey.generate(), None),
    ],
)
def test_other_keys_are_refused(key, digest):
    csr = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, digest)
    assert reason(csr.public_bytes(Encoding.PEM).decode()) == "csr_key"


@pytest.mark.parametrize(("bits", "allowed"), [(2047, False), (2048, True), (8192, True), (8193, False)])
def test_rsa_sizes_are_bounded_at_both_ends(bits, allowed):
    key = rsa.RSAPublicNumbers(65537, (1 << (bits - 1)) + 1).public_key()
    if allowed:
        assert check_key(key) is key
    else:
        with pytest.raises(UnsupportedKey, match=f"RSA-{bits}"):
            check_key(key)


def test_the_size_limit_is_exact():
    assert verify_csr(armored(DER).ljust(MAX_CSR_BYTES, "\n")).public_key == KEY.public_key()
    assert reason(armored(DER).ljust(MAX_CSR_BYTES + 1, "\n")) == "csr_too_large"


def test_a_wrong_signature_is_told_from_bad_syntax():
    assert reason(armored(DER[:-1] + bytes([DER[-1] ^ 1]))) == "csr_signature"
    assert {reason(text) for text in ("", "hello", armored(DER[:-5]), armored(b""), "\ud800")} == {"csr_malformed"}


@given(st.integers(0, len(DER) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_no_edit_makes_a_request_for_another_key(position, inserted, removed):
    with suppress(InvalidRequest):
        edited = DER[:position] + inserted + DER[position + removed :]
        assert verify_csr(armored(edited)).public_key == KEY.public_key()
