"""What is published, and where."""

from dataclasses import dataclass

PUBLISHER_LEASE = "citadel-publisher"
# Istio's charts mount this name in proxies whatever their crlConfigMapName says.
MOUNTED_CRL_CONFIG_MAP = "istio-ca-crl"


@dataclass(frozen=True)
class PublishSettings:
    namespace_selector: str = ""
    trust_bundle: bool = False
    """The roots go into one ClusterTrustBundle, not a ConfigMap in each namespace."""
    crl_config_map: str | None = MOUNTED_CRL_CONFIG_MAP
    istiod_hosts: tuple[str, ...] = ()
    """Beyond the names of istiod's Services."""
