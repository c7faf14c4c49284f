"""The settings that say who may have a certificate, and the parsers of their flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import urlsplit

from citadel.errors import CitadelError, Unauthenticated
from citadel.pki.spiffe import SpiffeId, check_trust_domain

EXACT_ISSUER = "write exactly that as the issuer in JWT_RULE, where even a final slash counts"


class TokenCheck(StrEnum):
    """Whether service-account tokens are checked from caches where possible, or always by TokenReview."""

    LOCAL = "local"
    REVIEW = "review"


@dataclass(frozen=True, slots=True)
class JwtRule:
    """The OIDC issuer whose tokens are accepted, as Istio's JWT_RULE gives it."""

    issuer: str
    audiences: tuple[str, ...]
    jwks_uri: str | None = None


@dataclass(frozen=True)
class AuthSettings:
    """Which credentials the CA accepts, and from whom."""

    trust_domain: str = "cluster.local"
    max_staleness: timedelta = timedelta(minutes=10)
    istio_namespace: str = "istio-system"
    trust_domain_aliases: tuple[str, ...] = ()
    audiences: tuple[str, ...] = ("istio-ca",)
    token_check: TokenCheck = TokenCheck.LOCAL
    cluster_id: str = "Kubernetes"
    cluster_aliases: Mapping[str, str] = field(default_factory=dict)
    remote_clusters: bool = False
    trusted_node_accounts: tuple[str, ...] = ()
    """Each is NAMESPACE/ACCOUNT."""
    ambient_only: bool = False
    join_tokens: bool = False
    jwt_rule: JwtRule | None = None
    client_certificates: bool = False
    trusted_gateways: tuple[IPv4Network | IPv6Network, ...] = ()

    @property
    def trust_domains(self) -> tuple[str, ...]:
        return (self.trust_domain, *self.trust_domain_aliases)

    @property
    def fresh_for(self) -> timedelta:
        """The age up to which a cache is trusted. An older one is used only if the API server cannot be asked."""
        return min(timedelta(minutes=3), self.max_staleness / 2)

    @property
    def watch_period(self) -> timedelta:
        """The length of one watch. A healthy cache is at most two periods old, so several may fail in a row."""
        return max(timedelta(seconds=1), self.fresh_for / 6)

    def check_in_mesh(self, identity: SpiffeId) -> SpiffeId:
        """Returns the identity if it is in one of this CA's trust domains, and refuses it otherwise."""
        if identity.trust_domain not in self.trust_domains:
            raise Unauthenticated(
                "foreign_trust_domain",
                f"{identity} is outside this CA's trust domains, {list(self.trust_domains)}",
                "set TRUST_DOMAIN to istiod's; during a move, list the other in --trust-domain-aliases",
            )
        return identity

    def check_impersonation_enabled(self) -> None:
        if not self.trusted_node_accounts:
            fix = "set CA_TRUSTED_NODE_ACCOUNTS to ztunnel's NAMESPACE/ACCOUNT"
            raise Unauthenticated("impersonation_disabled", "no account may ask for another's identity", fix)


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(entry.strip() for entry in text.split(",") if entry.strip()))


def parse_audiences(text: str) -> tuple[str, ...]:
    if not (audiences := parse_list(text)):
        raise CitadelError("the list is empty, which would admit nobody: name an audience, such as istio-ca")
    return audiences


def parse_trust_domains(text: str) -> tuple[str, ...]:
    return tuple(map(check_trust_domain, parse_list(text)))


def parse_accounts(text: str) -> tuple[str, ...]:
    accounts = parse_list(text)
    for entry in accounts:
        namespace, _, account = entry.partition("/")
        try:
            SpiffeId("any", namespace, account)
        except CitadelError:
            raise CitadelError(f"{entry!r} is not an account: write NAMESPACE/ACCOUNT") from None
    return accounts


def parse_aliases(text: str) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for entry in parse_list(text):
        alias, _, cluster = (part.strip() for part in entry.partition("="))
        if not alias or not cluster:
            raise CitadelError(f"{entry!r} is not an alias: write ALIAS=CLUSTER")
        if aliases.setdefault(alias, cluster) != cluster:
            raise CitadelError(f"{alias!r} stands for two clusters: keep one")
    return aliases


def parse_networks(text: str) -> tuple[IPv4Network | IPv6Network, ...]:
    def parse(entry: str) -> IPv4Network | IPv6Network:
        try:
            network = ip_network(entry, strict=False) if "/" in entry else None
        except ValueError:
            network = None
        if network is None:
            raise CitadelError(f"{entry!r} is not a CIDR: write it like 10.0.0.0/24")
        if network.prefixlen == 0:
            raise CitadelError(f"{entry!r} would let anyone claim any identity: list only the gateways' addresses")
        return network

    return tuple(map(parse, parse_list(text)))


def parse_jwt_rule(text: str) -> JwtRule | None:
    if not text.strip():
        return None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"issuer": str(issuer), "audiences": [_, *_] as audiences} if issuer and all(
            isinstance(audience, str) for audience in audiences
        ):
            jwks_uri = document.get("jwks_uri") or document.get("jwksUri")
            check_key_url(jwks_uri or issuer)
            return JwtRule(issuer, tuple(audiences), jwks_uri or None)
    raise CitadelError('it is not a rule: write JSON like {"issuer": "https://id.example", "audiences": ["istio-ca"]}')


def check_key_url(url: object) -> str:
    """Returns the URL if it is HTTPS or on loopback. Whoever can forge its reply can have any identity."""
    try:
        if isinstance(url, str) and (parts := urlsplit(url)).hostname:
            loopback = parts.hostname in ("127.0.0.1", "::1", "localhost")
            if parts.scheme == "https" or (parts.scheme == "http" and loopback):
                return url
    except ValueError:
        pass
    raise CitadelError(f"signing keys cannot be fetched safely from {url!r:.200}: give an https:// address")
