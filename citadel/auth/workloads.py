"""Reads pods, accounts and namespaces, and keeps only the fields that Citadel needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from sys import intern
from typing import TypeVar

from citadel.kube.client import Api, Json
from citadel.kube.informer import pages
from citadel.pki.spiffe import SpiffeId

T = TypeVar("T")

DATAPLANE_MODE = "istio.io/dataplane-mode"


@dataclass(frozen=True, slots=True)
class Account:
    """What is kept of a service account."""

    uid: str
    deleted_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    """What is kept of a pod."""

    namespace: str
    uid: str
    account: str
    node: str
    deleted_at: datetime | None = None
    finished: bool = False
    dataplane_mode: str = ""


@dataclass(frozen=True, slots=True)
class Bearer:
    """The holder of a service-account token. The pod and the node are empty unless the token is bound to a pod."""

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


def read_pod(item: Json) -> Pod:
    # Many pods share these names, and interning keeps one copy of each.
    return Pod(
        namespace=intern(item["metadata"]["namespace"]),
        uid=item["metadata"]["uid"],
        account=intern(item["spec"].get("serviceAccountName") or "default"),
        node=intern(item["spec"].get("nodeName", "")),
        deleted_at=_deleted_at(item),
        finished=item.get("status", {}).get("phase") in ("Succeeded", "Failed"),
        dataplane_mode=read_dataplane_mode(item),
    )


def read_account(item: Json) -> Account:
    return Account(item["metadata"]["uid"], _deleted_at(item))


def read_dataplane_mode(item: Json) -> str:
    return intern(item["metadata"].get("labels", {}).get(DATAPLANE_MODE, ""))


def containers_of(item: Json) -> list[Json]:
    """Returns a pod's containers, with its init containers, as a native sidecar is one of those."""
    return [*item["spec"].get("initContainers", ()), *item["spec"]["containers"]]


def projected_tokens(item: Json) -> list[tuple[str, str]]:
    """Returns the volume and the audience of each projected token. An empty audience means the API server."""
    return [
        (volume["name"], source["serviceAccountToken"].get("audience", ""))
        for volume in item["spec"].get("volumes", ())
        for source in volume.get("projected", {}).get("sources") or ()
        if "serviceAccountToken" in source
    ]


async def select(api: Api, path: str, fields: Mapping[str, str], keep: Callable[[Json], T]) -> list[T]:
    """Reads the matching objects consistently. It always lists, so it needs no more permissions than an informer."""
    selector = ",".join(f"{name}={value}" for name, value in fields.items())
    return [item async for page in pages(api, path, {"fieldSelector": selector}, keep) for item in page.items]


async def find(api: Api, path: str, name: str) -> Json | None:
    return next(iter(await select(api, path, {"metadata.name": name}, dict)), None)


async def look_up_placement(api: Api, bearer: Bearer, target: SpiffeId, *, with_mode: bool) -> Placement:
    found = await find(api, f"/api/v1/namespaces/{bearer.identity.namespace}/pods", bearer.pod)
    caller = read_pod(found) if found else None
    if caller is None or not caller.node:
        return Placement(caller)
    fields = {"spec.nodeName": caller.node, "spec.serviceAccountName": target.account}
    targets = await select(api, f"/api/v1/namespaces/{target.namespace}/pods", fields, read_pod)
    namespace = await find(api, "/api/v1/namespaces", target.namespace) if with_mode and targets else None
    return Placement(caller, targets, read_dataplane_mode(namespace) if namespace else "")


def _deleted_at(item: Json) -> datetime | None:
    text = item["metadata"].get("deletionTimestamp")
    return datetime.fromisoformat(text) if text else None
