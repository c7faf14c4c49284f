"""Join tokens: how a workload outside Kubernetes gets its first certificate. The trust state holds their key."""

from datetime import datetime, timedelta

import jwt

from citadel.durations import format_time
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import InvalidIdentity, SpiffeId

ISSUER = "citadel"
_ALGORITHM = "HS256"
_NEW_TOKEN = "get a new one with `citadel token`"


def mint_join_token(key: bytes, identity: SpiffeId, lifetime: timedelta, now: datetime) -> str:
    claims = {"iss": ISSUER, "sub": f"{identity.namespace}/{identity.account}", "iat": now, "exp": now + lifetime}
    return jwt.encode(claims, key, _ALGORITHM)


def verify_join_token(key: bytes, token: str, trust_domain: str, now: datetime) -> SpiffeId:
    try:
        claims = jwt.decode(
            token,
            key,
            algorithms=[_ALGORITHM],
            issuer=ISSUER,
            options={"require": ["exp", "sub"], "verify_exp": False, "verify_iat": False},  # `now` decides
        )
        namespace, _, account = claims["sub"].partition("/")
        identity = SpiffeId(trust_domain, namespace, account)
    except (jwt.InvalidTokenError, InvalidIdentity, UnicodeError):
        fix = f"{_NEW_TOKEN}; a pod's token needs a CA with --in-cluster or --kubeconfig"
        raise Unauthenticated("join_token_invalid", "the token is not a join token of this CA", fix) from None
    if now.timestamp() >= claims["exp"]:
        expiry = format_time(datetime.fromtimestamp(claims["exp"], now.tzinfo))
        raise Unauthenticated("join_token_expired", f"the join token of {identity} expired at {expiry}", _NEW_TOKEN)
    return identity
