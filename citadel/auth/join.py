"""Join tokens, with which a workload outside Kubernetes gets its first certificate. Their key is in the state."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import jwt

from citadel.auth.caller import Credentials, Grant
from citadel.auth.settings import AuthSettings
from citadel.auth.tokens import check_size
from citadel.durations import format_time
from citadel.errors import Unauthenticated
from citadel.pki.csr import verify_csr
from citadel.pki.keys import key_id
from citadel.pki.spiffe import InvalidIdentity, SpiffeId
from citadel.trust.join_tokens import WITHDRAWN, Spend, token_id
from citadel.trust.state import State

ISSUER = "citadel"
_ALGORITHM = "HS256"
_ONCE = "once"
_NEW_TOKEN = "get a new one with `citadel token`"


@dataclass(frozen=True, slots=True)
class JoinToken:
    """A join token whose signature is good."""

    id: str
    grant: Grant
    once_from: int | None
    """For a one-time token, the generation of the state that it was made from."""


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
        token = verify_join_token(state.access.join_key, text, self.settings.trust_domain, now)
        return _unless_ended(token, state, credentials, now)

    def _is_for_another_authenticator(self, credentials: Credentials) -> bool:
        rule = self.settings.jwt_rule
        if rule and credentials.token and credentials.token.issuer == rule.issuer:
            return True
        return self.has_cluster and credentials.token is not None and credentials.token.issuer != ISSUER


def mint_join_token(
    key: bytes,
    identity: SpiffeId,
    lifetime: timedelta,
    now: datetime,
    dns_names: Sequence[str] = (),
    once_from: int | None = None,
) -> str:
    subject = f"{identity.namespace}/{identity.account}"
    claims: dict[str, Any] = {"iss": ISSUER, "sub": subject, "iat": now, "exp": now + lifetime}
    claims |= {"jti": secrets.token_hex(8)} | ({"dns": list(dns_names)} if dns_names else {})
    if once_from is None:
        return jwt.encode(claims, key, _ALGORITHM)
    return jwt.encode(claims | {"generation": once_from}, _one_time_key(key), _ALGORITHM, headers={"kid": _ONCE})


def verify_join_token(key: bytes, token: str, trust_domain: str, now: datetime) -> JoinToken:
    try:
        once = jwt.get_unverified_header(token).get("kid") == _ONCE
        claims = jwt.decode(
            token,
            _one_time_key(key) if once else key,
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
    # A signature can be written in more than one way, so the ID comes from the signed part alone.
    name = token_id(claims["exp"], hashlib.sha256(token.rpartition(".")[0].encode()).digest())
    grant = Grant(identity, identity, "join-token", dns_names=tuple(claims.get("dns", ())), join_token=name)
    return JoinToken(name, grant, claims["generation"] if once else None)


def _unless_ended(token: JoinToken, state: State, credentials: Credentials, now: datetime) -> Grant:
    name, ended_by = f"the join token {token.id} of {token.grant.identity}", state.access.ended_tokens.get(token.id)
    if ended_by == WITHDRAWN:
        raise Unauthenticated("join_token_withdrawn", f"{name} was withdrawn", _NEW_TOKEN)
    if token.once_from is None:
        return token.grant
    if not credentials.spender:
        fix = "renew by certificate: give the agent --mtls-addr"
        raise Unauthenticated("join_token_once", f"{name} is good for one certificate and nothing else", fix)
    if ended_by and (spend := Spend.parse(token.id, ended_by)).request != credentials.spender:
        detail = f"{name} was already used, by request {spend.request}"
        if not spend.key_id or key_id(verify_csr(credentials.csr).public_key) != spend.key_id:
            fix = f"if that was not its owner, revoke what it got; {_NEW_TOKEN}"
            raise Unauthenticated("join_token_spent", detail, fix)
        if not spend.may_be_repeated(state, now):
            detail += " for this same key, but over an hour ago or before a revocation"
            raise Unauthenticated("join_token_spent", detail, _NEW_TOKEN)
    if token.once_from < state.access.restored:
        detail = f"{name} may have been used, as the trust state has since been restored from a backup"
        raise Unauthenticated("join_token_spent", detail, _NEW_TOKEN)
    return replace(token.grant, must_spend=ended_by is None)


def _one_time_key(key: bytes) -> bytes:
    """Its own key keeps such a token from passing for an ordinary one with a verifier that ignores a claim."""
    return hmac.digest(key, b"citadel one-time join token", "sha256")
