"""The option groups of `citadel serve`. `explain`, `doctor` and `check` take some of them too."""

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer

from citadel.addresses import Address
from citadel.auth import settings as syntax
from citadel.auth.settings import AuthSettings, TokenCheck, parse_list
from citadel.cli.options import TrustDomainOption, address_option, duration_default, duration_option, plain_option
from citadel.cli.state_options import (
    IstioNamespaceOption,
    KeyStoreOption,
    KeyTypeOption,
    LedgerOption,
    PassphraseOption,
    RootConfigMapOption,
    location_option,
)
from citadel.errors import CitadelError
from citadel.publish.settings import PublishSettings

_DNS_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9-]{1,63}")

HostnameOption = Annotated[
    list[str] | None,
    typer.Option(
        "--hostname",
        envvar="CITADEL_HOSTNAME",
        metavar="NAME",
        help="A name or IP address that clients reach the CA by. Repeat it, or separate with commas.",
    ),
]


def parse_hostnames(values: list[str] | None) -> tuple[str, ...]:
    return parse_list(",".join(values or ()))


def checked_hostnames(values: list[str] | None) -> tuple[str, ...]:
    names = parse_hostnames(values)
    for name in names:
        if not _DNS_NAME.fullmatch(name) and not _is_ip_address(name):
            raise CitadelError(f"--hostname {name!r} is not a DNS name or an IP address: give it with no port")
    return names


@dataclass(frozen=True)
class PortOptions:
    """The two addresses that every CA listens on."""

    listen: Annotated[
        Address, address_option("--listen", envvar="CITADEL_LISTEN", help="Where to serve signing requests.")
    ] = cast(Address, "127.0.0.1:15012")
    monitoring: Annotated[
        Address, address_option("--monitoring", envvar="CITADEL_MONITORING", help="For /ready, /healthz and /metrics.")
    ] = cast(Address, "127.0.0.1:15014")


@dataclass(frozen=True)
class ListenOptions(PortOptions):
    """Where the CA listens, and the names that clients reach it by."""

    mtls_listen: Annotated[
        Address | None,
        address_option(
            "--mtls-listen",
            envvar="CITADEL_MTLS_LISTEN",
            help="Where VMs renew by client certificate. Implies --hold-rotations.",
        ),
    ] = None
    hostname: HostnameOption = None
    max_calls: Annotated[
        int,
        typer.Option("--max-calls", envvar="CITADEL_MAX_CALLS", min=1, help="The most calls waiting or being served."),
    ] = 20_000
    max_streams: Annotated[
        int,
        typer.Option("--max-streams", envvar="CITADEL_MAX_STREAMS", min=1, help="The most trust streams of agents."),
    ] = 5_000
    idle_timeout: Annotated[
        timedelta,
        duration_option(
            "--idle-timeout", envvar="CITADEL_IDLE_TIMEOUT", help="Close a connection that has no call for this long."
        ),
    ] = duration_default("15s")

    def hostnames(self, *more_listeners: Address) -> tuple[str, ...]:
        names = checked_hostnames(self.hostname)
        bound = [address.host for address in (self.listen, self.mtls_listen, *more_listeners) if address]
        return (*names, *(host for host in bound if host not in ("0.0.0.0", "::")))


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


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
    """The flags that say who may have a certificate."""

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


_OBJECT_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")


TrustBundleOption = Annotated[
    bool,
    plain_option(
        "--cluster-trust-bundle",
        "ENABLE_CLUSTER_TRUST_BUNDLE_API",
        "The roots go in a ClusterTrustBundle, not in ConfigMaps.",
    ),
]


@dataclass(frozen=True)
class PublishOptions:
    """The flags that say what is written into the cluster."""

    publish: Annotated[
        bool, plain_option("--publish", "CITADEL_PUBLISH", "Write the roots, the CRLs and istiod-tls into the cluster.")
    ] = False
    namespace_selector: Annotated[
        str,
        plain_option(
            "--namespace-selector",
            "CITADEL_NAMESPACE_SELECTOR",
            "Write ConfigMaps only in istiod's namespace and those that this label selector matches.",
            "SELECTOR",
        ),
    ] = ""
    cluster_trust_bundle: TrustBundleOption = False
    publish_crl: Annotated[
        bool, plain_option("--publish-crl/--no-publish-crl", "PILOT_ENABLE_CA_CRL", "Write the CRL ConfigMaps.")
    ] = True
    crl_configmap: Annotated[
        str, plain_option("--crl-configmap", "PILOT_CRL_CONFIGMAP", "The ConfigMap that gives pods the CRLs.", "NAME")
    ] = "istio-ca-crl"
    publish_revocations: Annotated[
        bool,
        plain_option(
            "--publish-revocations",
            "CITADEL_PUBLISH_REVOCATIONS",
            "Put Citadel's own CRLs there too, while something is revoked. That breaks sidecars' TLS origination.",
        ),
    ] = False
    istiod_hosts: Annotated[
        str,
        plain_option(
            "--istiod-hosts", "ISTIOD_CUSTOM_HOST", "Names for istiod-tls beyond istiod's Services.", "NAME,..."
        ),
    ] = ""

    def settings(self) -> PublishSettings | None:
        """Returns None unless --publish is given."""
        if self.publish_revocations and not (self.publish and self.publish_crl):
            raise CitadelError("--publish-revocations needs the CRL ConfigMaps: give --publish, and keep --publish-crl")
        if not self.publish:
            return None
        if not _OBJECT_NAME.fullmatch(self.crl_configmap):
            raise CitadelError(f"--crl-configmap {self.crl_configmap!r} is not a name: write it like istio-ca-crl")
        return PublishSettings(
            namespace_selector=self.namespace_selector,
            trust_bundle=self.cluster_trust_bundle,
            crl_config_map=self.crl_configmap if self.publish_crl else None,
            istiod_hosts=tuple(map(_host, parse_list(self.istiod_hosts))),
        )


def _host(text: str) -> str:
    """Returns a host in the form in which it reads back from a certificate."""
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        if _OBJECT_NAME.fullmatch(text.lower().removeprefix("*.")):
            return text.lower()
    raise CitadelError(f"ISTIOD_CUSTOM_HOST: {text!r} is not a DNS name or an IP address: give it with no port")


@dataclass(frozen=True)
class LedgerOptions:
    """Where the CA records what it issues, and for how long."""

    ledger: LedgerOption = None
    ledger_retention: Annotated[
        timedelta,
        duration_option(
            "--ledger-retention",
            envvar="CITADEL_LEDGER_RETENTION",
            help="How long the ledger keeps a certificate after it has expired.",
        ),
    ] = duration_default("720h")


@dataclass(frozen=True)
class TrustOptions:
    """The flags that say what signs, for how long, and how roots are rotated."""

    default_ttl: Annotated[
        timedelta,
        duration_option(
            "--default-ttl", envvar="DEFAULT_WORKLOAD_CERT_TTL", help="A certificate's lifetime if none is asked for."
        ),
    ] = duration_default("24h")
    max_ttl: Annotated[
        timedelta | None,
        duration_option(
            "--max-ttl",
            envvar="MAX_WORKLOAD_CERT_TTL",
            help="Grant requests up to this, and refuse longer. Without it they are cut to 24h, or a longer default.",
        ),
    ] = None
    cacerts: Annotated[
        Any,
        location_option("--cacerts", "CITADEL_CACERTS", "FILES", "Sign with these, and follow changes to them."),
    ] = None
    passphrase_file: PassphraseOption = None
    extra_roots: Annotated[
        Path | None,
        typer.Option(
            "--extra-roots", envvar="CITADEL_EXTRA_ROOTS", help="A file of roots to trust but not sign under."
        ),
    ] = None
    crls: Annotated[
        Path | None,
        typer.Option("--crls", envvar="CITADEL_CRLS", help="A file of other CAs' CRLs, where there is no --cacerts."),
    ] = None
    new_root: Annotated[
        bool,
        typer.Option(
            "--new-root",
            envvar="CITADEL_NEW_ROOT",
            help="If there is no state, start one even though a mesh exists that will not trust it.",
        ),
    ] = False
    root_configmap: RootConfigMapOption = "istio-ca-root-cert"
    root_ttl: Annotated[
        timedelta,
        duration_option(
            "--root-ttl", envvar="CITADEL_SELF_SIGNED_CA_CERT_TTL", help="The life of a root that it makes."
        ),
    ] = duration_default("87600h")
    key_type: KeyTypeOption = "P-256"
    key_store: KeyStoreOption = None
    rotation_margin: Annotated[
        timedelta,
        duration_option(
            "--rotation-margin",
            envvar="CITADEL_ROTATION_MARGIN",
            help="Added to each wait in a rotation, for clock skew and the kubelet's delay.",
        ),
    ] = duration_default("10m")
    hold_rotations: Annotated[
        bool,
        typer.Option(
            "--hold-rotations",
            envvar="CITADEL_HOLD_ROTATIONS",
            help="Wait for `citadel root release` at each step: other CAs share this root.",
        ),
    ] = False
