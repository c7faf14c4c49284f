"""What is published, and where."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishSettings:
    namespace_selector: str = ""
    trust_bundle: bool = False
    """The roots go into one ClusterTrustBundle, not a ConfigMap in each namespace."""
    crl_config_map: str | None = "istio-ca-crl"
    istiod_hosts: tuple[str, ...] = ()
    """Beyond the names of istiod's Services."""
