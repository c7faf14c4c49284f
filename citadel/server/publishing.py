"""Connects the server to the publisher."""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from citadel.ca.reconciler import Reconciler
from citadel.errors import CitadelError
from citadel.publish.settings import PublishSettings
from citadel.store.locations import RootNames

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.publish.publisher import Publisher


def open_publisher(
    settings: PublishSettings, names: RootNames, api: "Api | None", reconciler: Reconciler, registry: CollectorRegistry
) -> AbstractAsyncContextManager["Publisher"]:
    """Entering returns at once: the replica has not read the state yet."""
    if api is None:
        raise CitadelError("--publish writes into a cluster: pass --kubeconfig FILE or --in-cluster")
    if settings.crl_config_map == names.config_map:
        raise CitadelError("--crl-configmap and --root-configmap are the same: give them different names")
    from citadel.publish.objects import root_config_maps, trust_bundle
    from citadel.publish.publisher import Publisher
    from citadel.publish.term import Scope

    roots = trust_bundle(names.trust_bundle) if settings.trust_bundle else root_config_maps(names.config_map)
    publisher = Publisher(api, Scope(settings, names.istio_namespace, roots), reconciler)
    registry.register(publisher)
    return publisher.running()
