"""The settings of publishing, apart from its code so that the command line starts without the Kubernetes client."""

from dataclasses import dataclass

PUBLISHER_LEASE = "citadel-publisher"
# Istio's charts mount this name in proxies whatever their crlConfigMapName says.
MOUNTED_CRL_CONFIG_MAP = "istio-ca-crl"


@dataclass(frozen=True)
class PublishSettings:
    """What is published, and in which namespaces."""

    namespace_selector: str = ""
    trust_bundle: bool = False
    """The roots go into one ClusterTrustBundle, not a ConfigMap in each namespace."""
    crl_config_map: str | None = MOUNTED_CRL_CONFIG_MAP
    istiod_hosts: tuple[str, ...] = ()
    """Names for istiod's certificate, in addition to those of its Services."""
