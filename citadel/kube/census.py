"""What a live mesh is set up to expect of its CA, read from its pods, its configuration and the published objects."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import yaml

from citadel.kube.client import Api, Json
from citadel.kube.mirror import key_of, pages
from citadel.kube.publish.istiod import ISTIOD_TLS
from citadel.kube.publish.objects import Family, blocks_of
from citadel.kube.workloads import containers_of, find, projected_tokens, read_pod


@dataclass(frozen=True, slots=True)
class Istiod:
    revision: str
    cluster_id: str
    signs: bool


@dataclass(frozen=True, slots=True)
class Proxy:
    """The settings of a sidecar, gateway or ztunnel. Each is empty if the pod does not set it."""

    cluster_id: str
    trust_domain: str
    audience: str
    ca_address: str
    node_account: str


@dataclass
class Census:
    istiods: set[Istiod] = field(default_factory=set)
    proxies: Counter[Proxy] = field(default_factory=Counter)
    examples: dict[Proxy, str] = field(default_factory=dict)
    """One pod for each of `proxies`."""
    proxy_namespaces: set[str] = field(default_factory=set)
    trust_domains: dict[str, str] = field(default_factory=dict)
    """By the name of each revision's ConfigMap."""
    roots: dict[str, frozenset[str]] = field(default_factory=dict)
    """The PEM blocks in each object, by its key."""
    istiod_tls: Mapping[str, str] | None = field(default=None, repr=False)


async def take_census(api: Api, istio_namespace: str, roots: Family) -> Census:
    census = Census()
    async for page in pages(api, "/api/v1/pods", {}):
        for pod in page["items"] or ():
            _count(census, pod, istio_namespace)
    async for page in pages(api, f"/api/v1/namespaces/{istio_namespace}/configmaps", {}):
        for item in page["items"] or ():
            name = item["metadata"]["name"]
            if (name == "istio" or name.startswith("istio-")) and (domain := _trust_domain(item)):
                census.trust_domains[name] = domain
    if roots.kind == "ClusterTrustBundle":
        # Read by name, which is all that a CA that does not publish may do.
        if reply := await api.get_if_present(f"{roots.collection()}/{roots.name}"):
            census.roots[key_of(reply.body)] = _roots_in(reply.body, roots)
    else:
        async for page in pages(api, roots.collection(), roots.selectors):
            census.roots |= {key_of(item): _roots_in(item, roots) for item in page["items"] or ()}
    if secret := await find(api, ISTIOD_TLS.collection(istio_namespace), ISTIOD_TLS.name):
        census.istiod_tls = ISTIOD_TLS.files(secret)
    return census


def _roots_in(item: Json, family: Family) -> frozenset[str]:
    return frozenset(blocks_of(family.files(item).get(family.keys[0], "")))


def _count(census: Census, item: Json, istio_namespace: str) -> None:
    pod, app = read_pod(item), item["metadata"].get("labels", {}).get("app")
    if pod.finished or pod.deleted_at:
        return
    for container in containers_of(item):
        env = {variable["name"]: variable.get("value", "") for variable in container.get("env", ())}
        if container["name"] == "discovery" and app == "istiod" and pod.namespace == istio_namespace:
            signs = env.get("ENABLE_CA_SERVER", "").lower() not in ("false", "f", "0")
            census.istiods.add(Istiod(env.get("REVISION") or "default", env.get("CLUSTER_ID") or "Kubernetes", signs))
        elif container["name"] == "istio-proxy":
            proxy = Proxy(
                cluster_id=env.get("ISTIO_META_CLUSTER_ID", ""),
                trust_domain=env.get("TRUST_DOMAIN", ""),
                audience=_audience(item),
                ca_address=env.get("CA_ADDR") or env.get("CA_ADDRESS", ""),
                node_account=f"{pod.namespace}/{pod.account}" if app == "ztunnel" else "",
            )
            census.proxies[proxy] += 1
            census.examples.setdefault(proxy, key_of(item))
            census.proxy_namespaces.add(pod.namespace)


def _audience(pod: Json) -> str:
    return next((audience for volume, audience in projected_tokens(pod) if volume == "istio-token" and audience), "")


def _trust_domain(config_map: Json) -> str | None:
    """None unless it holds a mesh configuration."""
    try:
        mesh = yaml.safe_load(config_map.get("data", {}).get("mesh", ""))
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return str(mesh.get("trustDomain") or "cluster.local") if isinstance(mesh, dict) else None
