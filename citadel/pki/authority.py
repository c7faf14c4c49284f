"""A CA that can sign leaves, as its certificates describe it."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from cryptography import x509

from citadel.pki.certificates import certificates_pem, earliest_expiry, is_self_signed
from citadel.pki.keys import key_id
from citadel.pki.paths import Certificates


@dataclass(frozen=True)
class Authority:
    """A signer's certificate, with its path to a root and the roots that it comes with."""

    path: Certificates
    """From the certificate that signs leaves up to its root. A root that signs them itself stands alone."""
    roots: Certificates
    """The roots that came with it, its own among them."""

    @classmethod
    def of_root(cls, root: x509.Certificate) -> "Authority":
        return cls((root,), (root,))

    @property
    def signer(self) -> x509.Certificate:
        return self.path[0]

    @property
    def root(self) -> x509.Certificate:
        return self.path[-1]

    @property
    def intermediates(self) -> Certificates:
        return self.path[:-1]

    @property
    def is_root(self) -> bool:
        return len(self.path) == 1 and is_self_signed(self.signer)

    @cached_property
    def key_id(self) -> str:
        return key_id(self.signer.public_key())

    @cached_property
    def expiry(self) -> datetime:
        return earliest_expiry(self.path)

    @property
    def digest(self) -> str:
        """A hash that is the same for the same certificates, however their files were saved."""
        return hashlib.sha256(certificates_pem((*self.path, *self.roots))).hexdigest()[:32]
