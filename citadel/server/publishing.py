"""Connects the server to the publisher."""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from citadel.errors import CitadelError
from citadel.kube.publish.settings import PublishSettings
from citadel.server.places import RootNames
from citadel.trust.replica import Replica

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.kube.publish.publisher import Publisher


def open_publisher(
    settings: PublishSettings, names: RootNames, api: "Api | None", replica: Replica, registry: CollectorRegistry
) -> AbstractAsyncContextManager["Publisher"]:
    """Entering returns at once: the replica has not read the state yet."""
    if api is None:
        raise CitadelError("--publish writes into a cluster: pass --kubeconfig FILE or --in-cluster")
    if settings.crl_config_map == names.config_map:
        raise CitadelError("--crl-configmap and --root-configmap are the same: give them different names")
    from citadel.kube.publish.objects import root_config_maps, trust_bundle
    from citadel.kube.publish.publisher import Publisher
    from citadel.kube.publish.term import Scope

    roots = trust_bundle(names.trust_bundle) if settings.trust_bundle else root_config_maps(names.config_map)
    publisher = Publisher(api, Scope(settings, names.istio_namespace, roots), replica)
    registry.register(publisher)
    return publisher.running()
