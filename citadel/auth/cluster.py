"""What authentication needs to know about a Kubernetes cluster."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Protocol

from citadel.auth.jwks import JwksCache
from citadel.auth.settings import AuthSettings
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import SpiffeId


@dataclass(frozen=True, slots=True)
class Account:
    uid: str
    deleted_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    uid: str
    account: str
    node: str
    deleted_at: datetime | None = None
    finished: bool = False
    dataplane_mode: str = ""


@dataclass(frozen=True, slots=True)
class Bearer:
    """Whose service-account token it is. A token that is not bound to a pod has no pod."""

    identity: SpiffeId
    pod: str = ""
    pod_uid: str = ""
    node: str = ""


@dataclass(frozen=True, slots=True)
class Placement:
    """The facts that decide whether one pod may ask for another identity."""

    caller: Pod | None
    targets: Sequence[Pod] = ()
    """The pods on the caller's node that run as that identity."""
    namespace_mode: str = ""
    """The data-plane mode of their namespace."""


class Forbidden(Exception):
    """The API server works, but does not let Citadel ask."""


class Cluster(Protocol):
    """Plain methods read caches. Coroutines ask the API server, and raise `Unavailable` if it does not answer."""

    name: str
    jwks: JwksCache

    def pod(self, namespace: str, name: str) -> Pod | None: ...

    def account(self, namespace: str, name: str) -> Account | None: ...

    def was_deleted(self, uid: str) -> bool:
        """True of a pod or account that was seen to go lately."""

    def has_ended(self, uid: str) -> bool:
        """True of a pod that was seen to finish or go lately."""

    def check_in_use(self) -> None:
        """Raises `Unavailable` once the cluster has been removed, or given another kubeconfig."""

    def token_age(self) -> timedelta:
        """Of the oldest of the keys, the pods and the accounts."""

    def placement(self, bearer: Bearer, target: SpiffeId) -> Placement: ...

    def placement_age(self) -> timedelta: ...

    async def look_up_placement(self, bearer: Bearer, target: SpiffeId) -> Placement: ...

    async def look_up_account(self, namespace: str, name: str) -> Account | None:
        """Raises `Forbidden` if Citadel may not list accounts."""

    async def look_up_pod(self, namespace: str, name: str) -> Pod | None:
        """Raises `Forbidden` if Citadel may not list pods."""

    async def review(self, token: str) -> Mapping[str, Any]:
        """The status of a TokenReview for the configured audiences."""


def is_local(sent: str, settings: AuthSettings) -> bool:
    """Whether a caller's cluster ID names the CA's own cluster."""
    return not sent or settings.cluster_id in (sent, settings.cluster_aliases.get(sent))


def resolve_remote(sent: str, remotes: Collection[str], settings: AuthSettings) -> str:
    """The one cluster that may vouch for a caller. Its token is never tried on another."""
    for name in (sent, settings.cluster_aliases.get(sent)):
        if name is not None and name in remotes:
            return name
    remote = "add its istio/multiCluster Secret" if settings.remote_clusters else "turn on --remote-clusters"
    raise Unauthenticated(
        "unknown_cluster",
        f"the caller is in cluster {sent!r:.100}, and this CA knows {[settings.cluster_id, *remotes]}",
        f"set CLUSTER_ID to the mesh's name for this cluster, or give --cluster-aliases; for another cluster, {remote}",
    )
