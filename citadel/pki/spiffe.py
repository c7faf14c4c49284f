"""SPIFFE IDs, in the one shape that Istio's proxies parse: spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/ACCOUNT."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from citadel.errors import CitadelError

if TYPE_CHECKING:
    from cryptography import x509

_TRUST_DOMAIN = re.compile(r"[a-z0-9._-]{1,255}")
_SEGMENT = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]+")
_SHAPE = re.compile(r"spiffe://([^/]*)/ns/([^/]*)/sa/([^/]*)")
_MAX_LENGTH = 2048
# It is not of the shape of a workload's ID, so no workload can get it.
BUNDLE_ENDPOINT_PATH = "/citadel/bundle-endpoint"


class InvalidIdentity(CitadelError):
    """A SPIFFE ID or a trust domain is malformed, or a certificate does not name exactly one ID."""


def check_trust_domain(name: str) -> str:
    if not _TRUST_DOMAIN.fullmatch(name):
        raise InvalidIdentity(f"{name[:300]!r} is not a trust domain: use 1 to 255 of a-z, 0-9, '.', '-' and '_'")
    return name


def trust_domain_of(text: str) -> str | None:
    """Returns the domain of a SPIFFE ID of any shape, as a partner's may be, or None if the text is no such ID."""
    scheme, _, rest = text.partition("://")
    domain, *path = rest.split("/")
    is_whole = scheme == "spiffe" and _TRUST_DOMAIN.fullmatch(domain) and path and all(map(_SEGMENT.fullmatch, path))
    return domain if is_whole and len(text) <= _MAX_LENGTH else None


@dataclass(frozen=True, slots=True)
class SpiffeId:
    """A workload's identity. Its parts are checked when it is made."""

    trust_domain: str
    namespace: str
    account: str

    def __post_init__(self) -> None:
        check_trust_domain(self.trust_domain)
        for kind, segment in (("a namespace", self.namespace), ("an account", self.account)):
            if not _SEGMENT.fullmatch(segment):
                raise InvalidIdentity(f"{segment[:300]!r} is not {kind} name: use letters, digits, '.', '-' and '_'")
        if len(str(self)) > _MAX_LENGTH:
            raise InvalidIdentity(f"a SPIFFE ID has at most {_MAX_LENGTH} bytes: use shorter names")

    @classmethod
    def parse(cls, text: str) -> "SpiffeId":
        match = _SHAPE.fullmatch(text)
        if not match:
            raise InvalidIdentity(f"{text[:300]!r} is not of the form spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/ACCOUNT")
        return cls(*match.groups())

    @classmethod
    def of(cls, certificate: "x509.Certificate") -> "SpiffeId":
        """Returns the identity that a certificate names. This says nothing of whether to trust it."""
        from cryptography import x509  # every command loads this module for its flags, and the agent must start quickly

        try:
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (x509.ExtensionNotFound, x509.DuplicateExtension, x509.UnsupportedGeneralNameType, ValueError):
            names = x509.SubjectAlternativeName([])
        uris = names.get_values_for_type(x509.UniformResourceIdentifier)
        if len(uris) != 1:
            raise InvalidIdentity(f"the certificate has {len(uris)} URI names; a SPIFFE certificate has exactly one")
        return cls.parse(uris[0])

    def __str__(self) -> str:
        return f"spiffe://{self.trust_domain}/ns/{self.namespace}/sa/{self.account}"
