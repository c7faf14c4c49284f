"""The flags that say who may have a certificate."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, TypeVar

from citadel.auth import settings as syntax
from citadel.auth.settings import AuthSettings, TokenCheck
from citadel.cli.options import TrustDomainOption, duration_default, duration_option, plain_option
from citadel.cli.state_options import IstioNamespaceOption
from citadel.errors import CitadelError

_Value = TypeVar("_Value")

# Watches last whole seconds, and several must fit into the limit.
_LEAST_STALENESS = timedelta(seconds=5)


def _parsed(name: str, parse: Callable[[str], _Value], text: str) -> _Value:
    try:
        return parse(text)
    except CitadelError as error:
        raise CitadelError(f"{name}: {error}") from None


@dataclass(frozen=True)
class AuthOptions:
    trust_domain: TrustDomainOption = "cluster.local"
    max_staleness: Annotated[
        timedelta,
        duration_option(
            "--max-staleness",
            envvar="CITADEL_MAX_STALENESS",
            help="Sign nothing from a trust state or a cluster cache that was last confirmed longer ago than this.",
        ),
    ] = duration_default("10m")
    istio_namespace: IstioNamespaceOption = "istio-system"
    trust_domain_aliases: Annotated[
        str,
        plain_option(
            "--trust-domain-aliases", "CITADEL_TRUST_DOMAIN_ALIASES", "Other names of the trust domain.", "NAME,..."
        ),
    ] = ""
    token_audiences: Annotated[
        str, plain_option("--token-audiences", "TOKEN_AUDIENCES", "A pod's token must be for one of these.", "NAME,...")
    ] = "istio-ca"
    token_check: Annotated[
        TokenCheck,
        plain_option("--token-check", "CITADEL_TOKEN_CHECK", "Check tokens from caches, or all by TokenReview."),
    ] = TokenCheck.LOCAL
    cluster_id: Annotated[
        str, plain_option("--cluster-id", "CLUSTER_ID", "The name that proxies give this cluster.", "NAME")
    ] = "Kubernetes"
    cluster_aliases: Annotated[
        str,
        plain_option("--cluster-aliases", "CITADEL_CLUSTER_ALIASES", "Other names of clusters.", "ALIAS=CLUSTER,..."),
    ] = ""
    remote_clusters: Annotated[
        bool,
        plain_option(
            "--remote-clusters", "CITADEL_REMOTE_CLUSTERS", "Serve the clusters in istio/multiCluster Secrets."
        ),
    ] = False
    trusted_node_accounts: Annotated[
        str,
        plain_option(
            "--trusted-node-accounts",
            "CA_TRUSTED_NODE_ACCOUNTS",
            "Node proxies, which may have the identities of the pods on their own node.",
            "NAMESPACE/ACCOUNT,...",
        ),
    ] = ""
    ambient_only: Annotated[
        bool, plain_option("--ambient-only", "CITADEL_AMBIENT_ONLY", "Give node proxies only pods in ambient mode.")
    ] = False
    join_tokens: Annotated[
        bool,
        plain_option("--join-tokens", "CITADEL_JOIN_TOKENS", "Take tokens from `citadel token` even with a cluster."),
    ] = False
    jwt_rule: Annotated[
        str,
        plain_option("--jwt-rule", "JWT_RULE", "Take an OIDC issuer's tokens: issuer, audiences, jwks_uri.", "JSON"),
    ] = ""
    trusted_gateway_cidr: Annotated[
        str,
        plain_option(
            "--trusted-gateway-cidr", "TRUSTED_GATEWAY_CIDR", "Believe x-forwarded-client-cert from these.", "CIDR,..."
        ),
    ] = ""

    def settings(self, *, client_certificates: bool = False) -> AuthSettings:
        """`client_certificates` says that --mtls-listen is on."""
        if self.max_staleness < _LEAST_STALENESS:
            raise CitadelError("--max-staleness (CITADEL_MAX_STALENESS) is too short to be met: give 5s or more")
        return AuthSettings(
            trust_domain=self.trust_domain,
            max_staleness=self.max_staleness,
            istio_namespace=self.istio_namespace,
            trust_domain_aliases=_parsed(
                "--trust-domain-aliases", syntax.parse_trust_domains, self.trust_domain_aliases
            ),
            audiences=_parsed("TOKEN_AUDIENCES", syntax.parse_audiences, self.token_audiences),
            token_check=self.token_check,
            cluster_id=self.cluster_id,
            cluster_aliases=_parsed("--cluster-aliases", syntax.parse_aliases, self.cluster_aliases),
            remote_clusters=self.remote_clusters,
            trusted_node_accounts=_parsed(
                "CA_TRUSTED_NODE_ACCOUNTS", syntax.parse_accounts, self.trusted_node_accounts
            ),
            ambient_only=self.ambient_only,
            join_tokens=self.join_tokens,
            jwt_rule=_parsed("JWT_RULE", syntax.parse_jwt_rule, self.jwt_rule),
            client_certificates=client_certificates,
            trusted_gateways=_parsed("TRUSTED_GATEWAY_CIDR", syntax.parse_networks, self.trusted_gateway_cidr),
        )
