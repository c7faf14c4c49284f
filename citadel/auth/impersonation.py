"""A node's proxy may have the identities of the pods on its own node, and no others."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from citadel.auth.bulkhead import Bulkhead
from citadel.auth.clusters import Cluster
from citadel.auth.settings import AuthSettings
from citadel.auth.workloads import DATAPLANE_MODE, Bearer, Placement, Pod
from citadel.errors import Unauthenticated, Unavailable
from citadel.pki.spiffe import InvalidIdentity, SpiffeId


class Impersonation:
    def __init__(self, settings: AuthSettings) -> None:
        self._settings = settings
        self._look_ups: dict[str, Bulkhead[Placement]] = defaultdict(
            lambda: Bulkhead("a pod look-up", running=8, queue=64)
        )

    async def authorise(self, bearer: Bearer, requested: str, cluster: Cluster) -> SpiffeId:
        settings = self._settings
        check_trusted(bearer.identity, settings)
        target = parse_target(requested, settings)
        if not bearer.pod:
            detail = f"the token of {bearer.identity} is not bound to a pod, so its node is unknown"
            raise Unauthenticated("caller_pod_unknown", detail, "use the token that is projected into the pod")

        def cache_allows() -> bool:
            with suppress(Unauthenticated):
                check_placement(bearer, target, cluster.placement(bearer, target), settings)
                return True
            return False

        async def look_up() -> Placement:
            placement = await cluster.look_up_placement(bearer, target)
            check_placement(bearer, target, placement, settings)  # Here, so that the lane counts a refusal.
            return placement

        if cluster.placement_age() <= settings.fresh_for and cache_allows():
            return target
        # ztunnel can hear of a pod before the cache does, so only the API server may say no.
        try:
            found = await self._look_ups[cluster.name].run_afresh((cluster, bearer, target), bearer.pod_uid, look_up)
        except Unavailable:
            cluster.check_in_use()
            if cluster.placement_age() > settings.max_staleness or not cache_allows():
                raise
        else:
            cluster.check_in_use()
            check_placement(bearer, target, _without_ended(found, cluster), settings)
        return target


def _without_ended(placement: Placement, cluster: Cluster) -> Placement:
    """The watch may have seen a pod end while the look-up's answer was on its way."""
    caller = placement.caller
    return replace(
        placement,
        caller=None if caller and cluster.has_ended(caller.uid) else caller,
        targets=[pod for pod in placement.targets if not cluster.has_ended(pod.uid)],
    )


def check_trusted(caller: SpiffeId, settings: AuthSettings) -> None:
    settings.check_impersonation_enabled()
    account = f"{caller.namespace}/{caller.account}"
    if account not in settings.trusted_node_accounts:
        raise Unauthenticated(
            "caller_not_trusted",
            f"{account} asks for another's identity, and only {list(settings.trusted_node_accounts)} may",
            "if it is the node proxy, add it to CA_TRUSTED_NODE_ACCOUNTS",
        )


def parse_target(requested: str, settings: AuthSettings) -> SpiffeId:
    try:
        return settings.check_in_mesh(SpiffeId.parse(requested))
    except InvalidIdentity as error:
        raise Unauthenticated("identity_malformed", f"the identity asked for is malformed: {error}") from None


def check_placement(bearer: Bearer, target: SpiffeId, placement: Placement, settings: AuthSettings) -> None:
    node = check_caller_pod(bearer, placement.caller)
    running = check_on_node(target, node, placement)
    # ztunnel asks for its own identity this way too, and is never in ambient mode itself.
    own = (target.namespace, target.account) == (bearer.identity.namespace, bearer.identity.account)
    if settings.ambient_only and not own:
        check_ambient(target, running, placement.namespace_mode)


def check_caller_pod(bearer: Bearer, pod: Pod | None) -> str:
    """The node for which the caller speaks."""
    name = f"{bearer.identity.namespace}/{bearer.pod}"
    fix = "the node proxy needs the token of its own running pod"
    if pod is None or pod.finished or not pod.node:
        raise Unauthenticated("caller_pod_unknown", f"the caller's pod, {name}, is not running on any node", fix)
    if pod.uid != bearer.pod_uid or pod.account != bearer.identity.account:
        detail = f"the pod {name} has another UID or account than the caller's token says"
        raise Unauthenticated("caller_pod_replaced", detail, fix)
    return pod.node


def check_on_node(target: SpiffeId, node: str, placement: Placement) -> list[Pod]:
    """Pending and terminating pods count, as they still need certificates."""
    place = (node, target.namespace, target.account)
    running = [pod for pod in placement.targets if (pod.node, pod.namespace, pod.account) == place and not pod.finished]
    if not running:
        raise Unauthenticated(
            "not_on_node",
            f"no unfinished pod on the caller's node, {node}, runs as {target.namespace}/{target.account}",
            "none is needed if the pod has just gone; otherwise find out why this node asks",
        )
    return running


def check_ambient(target: SpiffeId, pods: list[Pod], namespace_mode: str) -> None:
    if not any(pod.dataplane_mode != "none" and "ambient" in (pod.dataplane_mode, namespace_mode) for pod in pods):
        raise Unauthenticated(
            "not_ambient",
            f"--ambient-only is set, and no pod of {target.namespace}/{target.account} on the node is in ambient mode",
            f"label the pod or its namespace {DATAPLANE_MODE}=ambient, and not the pod {DATAPLANE_MODE}=none",
        )
