"""The flags that say what is written into the cluster."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated

from citadel.auth.settings import parse_list
from citadel.cli.options import plain_option
from citadel.errors import CitadelError
from citadel.publish.settings import PublishSettings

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
    istiod_hosts: Annotated[
        str,
        plain_option(
            "--istiod-hosts", "ISTIOD_CUSTOM_HOST", "Names for istiod-tls beyond istiod's Services.", "NAME,..."
        ),
    ] = ""

    def settings(self) -> PublishSettings | None:
        """None unless --publish is given."""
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
    """In the form in which it reads back from a certificate."""
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        if _OBJECT_NAME.fullmatch(text.lower().removeprefix("*.")):
            return text.lower()
    raise CitadelError(f"ISTIOD_CUSTOM_HOST: {text!r} is not a DNS name or an IP address: give it with no port")
