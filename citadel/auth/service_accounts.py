"""Service-account tokens: the API server's own checks made from caches, and TokenReview for the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from citadel.auth.cluster import Account, Bearer, Cluster, Pod
from citadel.auth.lanes import Budget, Lane
from citadel.auth.settings import AuthSettings, TokenCheck
from citadel.auth.tokens import (
    LEEWAY,
    Token,
    check_algorithm,
    check_audience,
    check_dates,
    check_signature,
    identity_of,
    not_an_account,
)
from citadel.durations import format_time
from citadel.errors import Unauthenticated, Unavailable

_EXTRA = "authentication.kubernetes.io/"
# Any other member may be a binding, to a Secret for instance, that only the API server can check.
_KNOWN_CLAIMS = frozenset({"namespace", "serviceaccount", "pod", "node", "warnafter"})


class TokenChecker:
    def __init__(self, settings: AuthSettings, count_review: Callable[[str, str], None]) -> None:
        self._settings = settings
        self._count_review = count_review
        # Anyone can make up a token, but not a signature by the cluster's key: a flood gets only the narrow lane.
        self._signed: dict[str, Lane[Bearer]] = defaultdict(lambda: Lane("TokenReview", running=16, places=128))
        self._strangers: Lane[Bearer] = Lane(
            "TokenReview with an unknown key", running=8, places=32, failures=Budget(per_second=20, burst=60)
        )

    async def authenticate(self, token: Token, cluster: Cluster, peer: str, now: datetime) -> tuple[Bearer, str]:
        """The bearer, and the method that decided."""
        settings = self._settings
        signed = self._is_signed(token, cluster)
        known = None
        if signed and settings.token_check is TokenCheck.LOCAL:
            known = check_locally(token, cluster, settings, now)
        if known and cluster.token_age() <= settings.fresh_for:
            return known, "token"
        try:
            return await self._review(token, cluster, peer, signed), "token-review"
        except Unavailable:
            if known and cluster.token_age() <= settings.max_staleness:
                return known, "token"
            raise

    def _is_signed(self, token: Token, cluster: Cluster) -> bool:
        check_algorithm(token)
        key = cluster.keyring.current.keys.get(token.key_id)
        if key is None:
            cluster.keyring.refetch_soon()
            return False
        if self._settings.token_check is TokenCheck.LOCAL:
            check_signature(token, key)
            return True
        with suppress(Unauthenticated):
            check_signature(token, key)
            return True
        return False

    async def _review(self, token: Token, cluster: Cluster, peer: str, signed: bool) -> Bearer:
        async def review() -> Bearer:
            result = "failed"
            try:
                status = await cluster.review(token.text)
                result = "refused"
                bearer = read_review(status, self._settings)
                result = "accepted"
            finally:
                self._count_review(cluster.name, result)
            if bearer.node or not (pod := cluster.pod(bearer.identity.namespace, bearer.pod)):
                return bearer
            # Older API servers do not name the node, and the deny list needs it.
            return Bearer(bearer.identity, bearer.pod, bearer.pod_uid, pod.node)

        if signed:
            return await self._signed[cluster.name].run((cluster, token.text), hash(token.signed_part), review)
        return await self._strangers.run((cluster, token.text), peer, review)


def check_locally(token: Token, cluster: Cluster, settings: AuthSettings, now: datetime) -> Bearer | None:
    """For a token that the cluster's key signed. None means that only TokenReview can tell.

    No refusal here can be undone by news, so each holds however old the caches are.
    """
    if token.issuer != cluster.keyring.current.issuer:
        return None
    check_dates(token, now)
    check_audience(token.claims.get("aud"), settings.audiences, "TOKEN_AUDIENCES")
    claims: Any = token.claims.get("kubernetes.io")
    match claims:
        case {"namespace": str(namespace), "serviceaccount": {"name": str(name), "uid": str(uid)}}:
            username = f"system:serviceaccount:{namespace}:{name}"
        case _:
            return None
    if token.claims.get("sub") != username or not _KNOWN_CLAIMS.issuperset(claims):
        return None
    identity = identity_of(username, settings.trust_domain)
    account_stands = _stands(f"account {namespace}/{name}", cluster.account(namespace, name), uid, cluster, now)
    match claims:
        case {"pod": {"name": str(pod_name), "uid": str(pod_uid)}}:
            pod = cluster.pod(namespace, pod_name)
            if _stands(f"pod {namespace}/{pod_name}", pod, pod_uid, cluster, now) and pod and account_stands:
                return Bearer(identity, pod_name, pod_uid, pod.node)
        case _ if account_stands and "pod" not in claims and "node" not in claims:
            return Bearer(identity)
    return None


def check_not_deleted(what: str, found: Account | Pod, now: datetime) -> None:
    if found.deleted_at and now > found.deleted_at + LEEWAY:
        raise _revoked(f"{what} was due to be deleted at {format_time(found.deleted_at)}, over a minute ago")


def read_review(status: Mapping[str, Any], settings: AuthSettings) -> Bearer:
    if status.get("error") or status.get("authenticated") is not True:
        raise Unauthenticated(
            "token_rejected",
            f"the API server rejects the token for {list(settings.audiences)} ({status.get('error')!s:.300})",
            "check that its pod still exists, and its audience and the caller's cluster ID",
        )
    # An authenticator that knows nothing of audiences says yes to a token meant for any service.
    check_audience(status.get("audiences"), settings.audiences, "TOKEN_AUDIENCES")
    user: Any = status.get("user")
    match user:
        case {"username": username, "groups": list(groups)} if "system:serviceaccounts" in groups:
            identity = identity_of(username, settings.trust_domain)
            return Bearer(identity, *(_extra(user, name) for name in ("pod-name", "pod-uid", "node-name")))
        case {"username": username}:
            raise not_an_account(username)
    raise not_an_account(None)


def _stands(what: str, found: Account | Pod | None, uid: str, cluster: Cluster, now: datetime) -> bool:
    if found and found.uid == uid:
        check_not_deleted(what, found, now)
        return True
    # TokenReview would not do: it repeats a recent yes for ten seconds.
    if cluster.was_deleted(uid):
        raise _revoked(f"the {what} that the token was made for has been deleted")
    return False


def _extra(user: Mapping[str, Any], name: str) -> str:
    extras = user.get("extra")
    match extras.get(_EXTRA + name) if isinstance(extras, dict) else None:
        case [str(value), *_]:
            return value
    return ""


def _revoked(detail: str) -> Unauthenticated:
    return Unauthenticated("token_revoked", detail, "a new pod gets a new token")
