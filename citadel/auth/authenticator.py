"""Tries each credential that a request carries, in istiod's order. The first that passes decides."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from cryptography import x509

from citadel.auth import join
from citadel.auth.caller import Credentials, Grant
from citadel.auth.certificates import check_client_certificate, check_forwarded
from citadel.auth.clusters import Cluster
from citadel.auth.impersonation import Impersonation
from citadel.auth.service_accounts import TokenChecker
from citadel.auth.settings import AuthSettings
from citadel.auth.tokens import Token, check_size, parse_token
from citadel.errors import Refusal, Unauthenticated
from citadel.trust.denials import in_force
from citadel.trust.state import State

if TYPE_CHECKING:
    from citadel.auth.oidc import OidcIssuer

_Attempt = Callable[[], Awaitable[Grant]]
_FORWARDED = "x-forwarded-client-cert"


@dataclass(frozen=True)
class Kubernetes:
    """The parts that exist only with a cluster."""

    find_cluster: Callable[[str], Cluster]
    tokens: TokenChecker
    impersonation: Impersonation
    unready: Callable[[], str | None]


@dataclass(frozen=True)
class AuthenticatorChain:
    settings: AuthSettings
    kubernetes: Kubernetes | None = None
    oidc: "OidcIssuer | None" = None

    async def admit(self, credentials: Credentials, state: State, now: datetime) -> Grant:
        """Raises a `Refusal` unless the credentials prove an identity. The verdict holds for this state only."""
        if credentials.impersonate:
            return await self._for_another(credentials, now)
        return await _first_grant(self._attempts(credentials, state, now))

    def unready(self) -> str | None:
        """Called from another thread."""
        return self.kubernetes.unready() if self.kubernetes else None

    def _attempts(self, credentials: Credentials, state: State, now: datetime) -> Iterator[_Attempt]:
        if credentials.certificate and self.settings.client_certificates:
            yield partial(self._by_certificate, credentials.certificate, state, now)
        if (text := credentials.bearer_token()) is not None:
            yield partial(self._by_token, text, credentials, state, now)
        if self.settings.trusted_gateways and credentials.values(_FORWARDED):
            yield partial(self._by_gateway, credentials, state, now)

    async def _for_another(self, credentials: Credentials, now: datetime) -> Grant:
        """Only a service-account token says on which node its bearer runs."""
        self.settings.check_impersonation_enabled()
        text = credentials.bearer_token()
        if text is None or self.kubernetes is None:
            detail = "asking for another's identity takes a pod's token, and a cluster to check it"
            raise Unauthenticated("no_credentials", detail, "send the node proxy's token to a CA with a cluster")
        return await self._by_service_account(self.kubernetes, parse_token(text), credentials, now)

    async def _by_certificate(self, leaf: x509.Certificate, state: State, now: datetime) -> Grant:
        identity = check_client_certificate(leaf, state, self.settings, now)
        return Grant(identity, identity, "client-certificate")

    async def _by_gateway(self, credentials: Credentials, state: State, now: datetime) -> Grant:
        identity = check_forwarded(credentials.values(_FORWARDED), credentials.peer, state, self.settings, now)
        return Grant(identity, identity, "forwarded-certificate")

    async def _by_token(self, text: str, credentials: Credentials, state: State, now: datetime) -> Grant:
        if not self.kubernetes and not self.oidc:
            check_size(text)
            return self._by_join_token(text, state, now)
        token = parse_token(text)
        attempts: list[_Attempt] = []
        if self.oidc and token.issuer == self.oidc.rule.issuer:
            attempts.append(partial(self._by_oidc, self.oidc, token, credentials, state, now))
        if self.kubernetes and token.issuer != join.ISSUER:
            attempts.append(partial(self._by_service_account, self.kubernetes, token, credentials, now))
        return await _first_grant(attempts) if attempts else self._by_join_token(text, state, now)

    def _by_join_token(self, text: str, state: State, now: datetime) -> Grant:
        if self.kubernetes and not self.settings.join_tokens:
            fix = "to admit workloads outside Kubernetes, turn on --join-tokens"
            raise Unauthenticated("join_tokens_disabled", "this CA has a cluster, and takes no join tokens", fix)
        identity = join.verify_join_token(state.join_key, text, self.settings.trust_domain, now)
        return Grant(identity, identity, "join-token")

    async def _by_oidc(
        self, oidc: "OidcIssuer", token: Token, credentials: Credentials, state: State, now: datetime
    ) -> Grant:
        identity = await oidc.authenticate(token, credentials.peer, now)
        # The issuer may be a cluster, whose pods must not escape the denial of their node.
        pod, node = token.bound_to("pod"), token.bound_to("node")
        if pod and not node and any(denial.kind == "node" for denial in in_force(state.denials, now)):
            detail = f"a node is on the deny list, and the token of pod {pod!r:.300} does not say where it runs"
            raise Unauthenticated("denied", detail, "let this CA check it with its cluster, which knows the node")
        return Grant(identity, identity, "oidc", pod=pod, node=node)

    async def _by_service_account(
        self, kubernetes: Kubernetes, token: Token, credentials: Credentials, now: datetime
    ) -> Grant:
        cluster = kubernetes.find_cluster(credentials.cluster_id())
        bearer, method = await kubernetes.tokens.authenticate(token, cluster, credentials.peer, now)
        identity = bearer.identity
        if credentials.impersonate:
            identity = await kubernetes.impersonation.authorise(bearer, credentials.impersonate, cluster)
        return Grant(identity, bearer.identity, method, cluster.name, bearer.pod, bearer.node)


async def _first_grant(attempts: Iterable[_Attempt]) -> Grant:
    refusals = []
    for attempt in attempts:
        try:
            return await attempt()
        except Refusal as refusal:
            refusals.append(refusal)
    if not refusals:
        raise Unauthenticated("no_credentials", "the request has no bearer token", "check the client's token file")
    # A credential that could not be checked may be good, so its caller must be told to retry.
    raise min(refusals, key=lambda refusal: isinstance(refusal, Unauthenticated))
