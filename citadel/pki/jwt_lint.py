"""Checks a JWT-SVID that was signed against what its signer meant. Like `lint.py`, it shares no code with the builder.

"JWT-SVID" is the SPIFFE specification of that name.
"""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from citadel.errors import CannotSign


@dataclass(frozen=True, slots=True, kw_only=True)
class JwtIntent:
    """What the signer means to sign."""

    identity: str
    audiences: Sequence[str]
    issuer: str
    key_id: str
    now: datetime
    latest_end: datetime


def lint_jwt(token: str, intent: JwtIntent) -> None:
    header, claims = (json.loads(base64.urlsafe_b64decode(f"{part}==")) for part in token.split(".")[:2])
    if failed := [f"{name} ({source})" for name, source, holds in JWT_RULES if not holds(header, claims, intent)]:
        detail = f"the JWT-SVID breaks these rules: {', '.join(failed)}"
        raise CannotSign("lint_failed", detail, "report this as a fault in Citadel")


def _in_date(_: Any, claims: Any, intent: JwtIntent) -> bool:
    issued, end = claims.get("iat"), claims.get("exp")
    return type(issued) is type(end) is int and issued <= intent.now.timestamp() < end <= intent.latest_end.timestamp()


JWT_RULES: tuple[tuple[str, str, Callable[[Any, Any, JwtIntent], bool]], ...] = (
    ("algorithm", "JWT-SVID 2.1", lambda header, _, __: header.get("alg") in ("RS256", "ES256")),
    ("key-id", "JWT-SVID 2.2", lambda header, _, intent: header.get("kid") == intent.key_id),
    ("header", "JWT-SVID 2", lambda header, _, __: header.keys() == {"alg", "kid", "typ"} and header["typ"] == "JWT"),
    ("subject", "JWT-SVID 3.1", lambda _, claims, intent: claims.get("sub") == intent.identity),
    ("audience", "JWT-SVID 3.2", lambda _, claims, intent: claims.get("aud") == list(intent.audiences) != []),
    ("dates", "JWT-SVID 3.3", _in_date),
    ("issuer", "RFC 7519 4.1.1", lambda _, claims, intent: claims.get("iss") == intent.issuer),
    ("known-claims", "JWT-SVID 3", lambda _, claims, __: claims.keys() <= {"iss", "sub", "aud", "jti", "iat", "exp"}),
)
