"""Join tokens, with which a workload outside Kubernetes gets its first certificate. Their key is in the state."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import jwt

from citadel.auth.caller import Credentials, Grant
from citadel.auth.settings import AuthSettings
from citadel.auth.tokens import check_size
from citadel.durations import format_time
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import InvalidIdentity, SpiffeId
from citadel.trust.state import State

ISSUER = "citadel"
_ALGORITHM = "HS256"
_NEW_TOKEN = "get a new one with `citadel token`"


@dataclass(frozen=True)
class JoinTokenAuthenticator:
    """Admits a caller by a join token. It gets every bearer token that no other authenticator takes."""

    settings: AuthSettings
    has_cluster: bool

    async def authenticate(self, credentials: Credentials, state: State, now: datetime) -> Grant | None:
        text = credentials.bearer_token()
        if text is None or self._is_for_another_authenticator(credentials):
            return None
        check_size(text)
        if self.has_cluster and not self.settings.join_tokens:
            fix = "to admit workloads outside Kubernetes, turn on --join-tokens"
            raise Unauthenticated("join_tokens_disabled", "this CA has a cluster, and takes no join tokens", fix)
        return verify_join_token(state.join_key, text, self.settings.trust_domain, now)

    def _is_for_another_authenticator(self, credentials: Credentials) -> bool:
        rule = self.settings.jwt_rule
        if rule and credentials.token and credentials.token.issuer == rule.issuer:
            return True
        return self.has_cluster and credentials.token is not None and credentials.token.issuer != ISSUER


def mint_join_token(
    key: bytes, identity: SpiffeId, lifetime: timedelta, now: datetime, dns_names: Sequence[str] = ()
) -> str:
    claims = {"iss": ISSUER, "sub": f"{identity.namespace}/{identity.account}", "iat": now, "exp": now + lifetime}
    return jwt.encode(claims | ({"dns": list(dns_names)} if dns_names else {}), key, _ALGORITHM)


def verify_join_token(key: bytes, token: str, trust_domain: str, now: datetime) -> Grant:
    try:
        claims = jwt.decode(
            token,
            key,
            algorithms=[_ALGORITHM],
            issuer=ISSUER,
            options={"require": ["exp", "sub"], "verify_exp": False, "verify_iat": False},  # `now` decides.
        )
        namespace, _, account = claims["sub"].partition("/")
        identity = SpiffeId(trust_domain, namespace, account)
    except (jwt.InvalidTokenError, InvalidIdentity, UnicodeError):
        fix = f"{_NEW_TOKEN}; a pod's token needs a CA with --in-cluster or --kubeconfig"
        raise Unauthenticated("join_token_invalid", "the token is not a join token of this CA", fix) from None
    if now.timestamp() >= claims["exp"]:
        expiry = format_time(datetime.fromtimestamp(claims["exp"], now.tzinfo))
        raise Unauthenticated("join_token_expired", f"the join token of {identity} expired at {expiry}", _NEW_TOKEN)
    return Grant(identity, identity, "join-token", dns_names=tuple(claims.get("dns", ())))
