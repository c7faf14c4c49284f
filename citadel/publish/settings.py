"""The settings of publishing, apart from its code so that the command line starts without the Kubernetes client."""

from dataclasses import dataclass
from datetime import timedelta

from citadel.durations import format_duration

PUBLISHER_LEASE = "citadel-publisher"
# Istio's charts mount this name in proxies whatever their crlConfigMapName says.
MOUNTED_CRL_CONFIG_MAP = "istio-ca-crl"
# For so long a kubelet may give pods the old contents of a ClusterTrustBundle that has a signer and is mounted by name.
_KUBELET_CACHE = timedelta(minutes=5)


@dataclass(frozen=True)
class PublishSettings:
    """What is published, and in which namespaces."""

    namespace_selector: str = ""
    trust_bundle: bool = False
    """The roots go into one ClusterTrustBundle, not a ConfigMap in each namespace."""
    crl_config_map: str | None = MOUNTED_CRL_CONFIG_MAP
    istiod_hosts: tuple[str, ...] = ()
    """Names for istiod's certificate, in addition to those of its Services."""


def margin_problem(margin: timedelta) -> str:
    """Says why a rotation margin is too short for roots that go in a ClusterTrustBundle, if it is."""
    if margin > _KUBELET_CACHE:
        return ""
    return (
        f"pods may get a changed ClusterTrustBundle {format_duration(_KUBELET_CACHE)} late, "
        f"and a rotation allows only {format_duration(margin)} for that"
    )
