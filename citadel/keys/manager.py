"""Turns the key references in a state into keys that sign. A reference is PEM, or the URI of a key in a token."""

from functools import lru_cache

from cryptography import x509

from citadel.keys.hsm_uri import HsmUri
from citadel.pki.keys import KeyType, PrivateKey, check_key, generate_key, key_pem
from citadel.pki.material import HSM_SCHEME
from citadel.pki.pem import parse_key


def in_hsm(reference: str) -> bool:
    """Such a key may be slow or lost, so it is never used on the event loop."""
    return reference.startswith(HSM_SCHEME)


def open_key(reference: str, certificate: x509.Certificate) -> PrivateKey:
    if in_hsm(reference):
        from citadel.keys.hsm import hsm_key

        return hsm_key(reference, check_key(certificate.public_key()))
    return _software_key(reference)


def create_key(key_type: KeyType, key_store: str) -> tuple[str, PrivateKey]:
    """A new key and its reference."""
    if key_store:
        from citadel.keys.hsm import generate_hsm_key

        return generate_hsm_key(key_store, key_type)
    key = generate_key(key_type)
    return key_pem(key).decode(), key


def check_key_store(key_store: str) -> None:
    """Logs in, and leaves nothing behind."""
    from citadel.keys.hsm_session import in_session

    in_session(HsmUri.parse(key_store), lambda session: None, seconds=1)


@lru_cache(maxsize=4)  # checking an RSA key takes tens of milliseconds
def _software_key(pem: str) -> PrivateKey:
    return parse_key("the state's signing key", pem.encode())
