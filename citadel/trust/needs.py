"""What the planner needs signed. It holds no key, so it returns a need, and is run again with the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeAlias

from cryptography import x509

from citadel.errors import Refusal
from citadel.pki.keys import KeyRef, KeyType, PublicKey
from citadel.trust.state import SigningConfig


@dataclass(frozen=True, slots=True)
class NewRoot:
    """A new key, and a root certificate for it."""

    trust_domain: str
    key_type: KeyType
    key_store: str
    start: datetime
    end: datetime


@dataclass(frozen=True, slots=True)
class NewRequest:
    """A new key, and a CSR for it. Commands and renewals need this, and the planner never does."""

    trust_domain: str
    key_type: KeyType
    key_store: str
    now: datetime
    subject: x509.Name | None = None
    """The default is a subject that no other key has."""
    ca_extensions: bool = True


@dataclass(frozen=True, slots=True)
class Reissue:
    """The name and key of `root`, signed by `issuer`: a renewal if the two are one, and else a cross-certificate."""

    root: x509.Certificate
    issuer: x509.Certificate
    issuer_key: KeyRef
    start: datetime
    end: datetime
    adds_crl_sign: bool = False
    """For a renewal: the copy may sign CRLs even if the root may not."""


@dataclass(frozen=True, slots=True)
class NewCrl:
    """A signer's CRL."""

    issuer: x509.Certificate
    issuer_key: KeyRef
    number: int
    entries: tuple[tuple[int, datetime], ...]
    """Each serial, and when it was revoked."""
    start: datetime
    end: datetime


@dataclass(frozen=True, slots=True)
class NewJwtKey:
    """A new key for JWT-SVIDs."""

    key_type: KeyType
    key_store: str


@dataclass(frozen=True, slots=True)
class KeptJwtKey:
    """A stored JWT key, opened so that its HSM does not offer it again in place of a new one."""

    key: KeyRef
    public_key: PublicKey = field(compare=False)


@dataclass(frozen=True, slots=True)
class Trial:
    """A leaf that is thrown away, to show that a key can sign under a config."""

    config: SigningConfig
    key: KeyRef


@dataclass(frozen=True, slots=True)
class Signed:
    """A need that was met."""

    certificate: x509.Certificate
    key: KeyRef
    """The reference of the key that signed it."""


Need: TypeAlias = NewRoot | Reissue
Supplies: TypeAlias = Mapping[Need, Signed | Refusal]
"""The needs that have been tried so far. A refusal says why a key could not sign."""


class Unmet(Exception):
    """Raised where the planner lacks a certificate, and caught in `plan`, which returns the need."""

    def __init__(self, need: Need) -> None:
        self.need = need


def supplied(need: Need, supplies: Supplies) -> Signed:
    if need not in supplies:
        raise Unmet(need)
    if isinstance(result := supplies[need], Refusal):
        raise result
    return result
