import asyncio
import base64
import json
from datetime import timedelta

import pytest

from tests.testbed.faults import FaultProxy
from tests.testbed.gate import least_kubeconfig, open_gate, spiffe
from tests.testbed.process import until


class Mesh:
    """Two real clusters with one namespace name, which is also where the Secrets are."""

    def __init__(self, local, remote, namespace):
        self.local, self.remote, self.namespace = local, remote, remote.create_namespace(namespace)
        self.secrets = f"/api/v1/namespaces/{namespace}/secrets"

    def open(self, proxy=None, **settings):
        kubeconfig = least_kubeconfig(self.local, secrets_in=self.namespace, proxy=proxy)
        return open_gate(kubeconfig, remote_clusters=True, istio_namespace=self.namespace, **settings)

    def register(self, secret, labelled=True, **kubeconfigs):
        labels = {"istio/multiCluster": "true"} if labelled else {}
        self.local.ensure(self.secrets, {"metadata": {"name": secret, "labels": labels}})
        data = {name: text and base64.b64encode(text.encode()).decode() for name, text in kubeconfigs.items()}
        self.local.request("PATCH", f"{self.secrets}/{secret}", {"data": data})

    def kubeconfig(self, **options):
        return least_kubeconfig(self.remote, **options).read_text()


@pytest.fixture
def mesh(cluster, second_cluster, namespace):
    return Mesh(cluster, second_cluster, namespace)


async def test_each_token_is_checked_only_by_the_cluster_that_its_caller_names(mesh):
    local, remote = (cluster.pod_token(mesh.namespace, "p") for cluster in (mesh.local, mesh.remote))
    mesh.register("east", east=mesh.kubeconfig())
    async with mesh.open(cluster_aliases={"home": "Kubernetes", "away": "east"}) as gate:
        await gate.until("token", remote, cluster_id="east")
        assert (await gate.admit(remote, cluster_id="away")).cluster == "east"
        assert (await gate.admit(local, cluster_id="home")).cluster == "Kubernetes"
        assert await gate.verdict(remote) == await gate.verdict(local, cluster_id="east") == "token_rejected"
        assert await gate.verdict(remote, cluster_id="west") == "unknown_cluster"
        assert gate.metric("citadel_cache_age_seconds", cluster="east", resource="pods") < 60


async def test_a_node_proxy_gets_only_pods_of_its_own_cluster_and_only_while_that_is_registered(mesh):
    namespace = mesh.namespace
    ztunnel = mesh.remote.pod_token(namespace, "ztunnel", account="ztunnel", node="same-name")
    mesh.remote.create_pod(namespace, "there", account="there", node="same-name")
    mesh.local.create_pod(namespace, "here", account="here", node="same-name")
    there = {"cluster_id": "east", "impersonate": spiffe(namespace, "there")}
    async with mesh.open(trusted_node_accounts=(f"{namespace}/ztunnel",)) as gate:
        assert await gate.verdict(ztunnel, **there) == "unknown_cluster"
        mesh.register("east", east=mesh.kubeconfig())
        await gate.until("token", ztunnel, **there)
        assert await gate.verdict(ztunnel, cluster_id="east", impersonate=spiffe(namespace, "here")) == "not_on_node"
        mesh.local.request("DELETE", f"{mesh.secrets}/east")
        await gate.until("unknown_cluster", ztunnel, **there)
        assert gate.metric("citadel_cache_objects", cluster="east", resource="pods") is None


async def test_new_credentials_take_over_once_loaded_and_the_old_serve_until_then(mesh):
    token = mesh.remote.pod_token(mesh.namespace, "p")
    with FaultProxy(mesh.remote) as old, FaultProxy(mesh.remote) as new:
        mesh.register("east", east=mesh.kubeconfig(proxy=old))
        async with mesh.open() as gate:
            await gate.until("token", token, cluster_id="east")
            new.hang()
            mesh.register("east", east=mesh.kubeconfig(proxy=new))
            await until(lambda: new.requests)
            assert await gate.verdict(token, cluster_id="east") == "token"
            new.heal()
            old.stop()
            await gate.until("token", mesh.remote.pod_token(mesh.namespace, "later"), cluster_id="east")


async def test_an_account_that_cannot_watch_accounts_is_served_by_token_review(mesh):
    token = mesh.remote.pod_token(mesh.namespace, "p")
    mesh.register("east", east=mesh.kubeconfig(watches=["pods"]))
    async with mesh.open() as gate:
        await until(lambda: gate.metric("citadel_cache_objects", cluster="east", resource="pods"))
        assert (await gate.verdict(token, cluster_id="east"), gate.authenticator.unready()) == ("token-review", None)


async def test_a_secret_cannot_take_an_id_in_use_and_needs_its_label(mesh):
    local, remote = (cluster.pod_token(mesh.namespace, "p") for cluster in (mesh.local, mesh.remote))
    mesh.register("a", east=mesh.kubeconfig(), Kubernetes=mesh.kubeconfig())
    mesh.register("b", east=least_kubeconfig(mesh.local).read_text())
    mesh.register("c", labelled=False, west=mesh.kubeconfig())
    async with mesh.open() as gate:
        await gate.until("token", remote, cluster_id="east")
        assert await gate.verdict(local, cluster_id="Kubernetes") == "token"
        assert await gate.verdict(remote, cluster_id="west") == "unknown_cluster"
        mesh.register("a", east=None)
        await gate.until("token", local, cluster_id="east")


async def test_a_kubeconfig_that_would_run_a_program_ends_that_cluster_alone(mesh, tmp_path):
    local, remote = (cluster.pod_token(mesh.namespace, "p") for cluster in (mesh.local, mesh.remote))
    good = mesh.kubeconfig()
    unsafe = json.loads(good)
    unsafe["users"][0]["user"] = {"exec": {"apiVersion": "v1", "command": "touch", "args": [str(tmp_path / "ran")]}}
    mesh.register("east", east=good)
    async with mesh.open() as gate:
        await gate.until("token", remote, cluster_id="east")
        mesh.register("east", east=json.dumps(unsafe))
        await gate.until("unknown_cluster", remote, cluster_id="east")
        assert "'exec', which is not safe" in str(await gate.refusal(remote, cluster_id="east"))
        assert await gate.verdict(local) == "token"
        mesh.register("east", east=good)
        await gate.until("token", remote, cluster_id="east")
    assert not (tmp_path / "ran").exists()


async def test_a_cluster_is_not_called_unknown_before_the_secrets_have_loaded(mesh, proxy):
    proxy.hang(path="secrets")
    async with mesh.open(proxy, ready=False) as gate:
        assert await gate.verdict(mesh.remote.pod_token(mesh.namespace, "p"), cluster_id="east") == "auth_unavailable"


@pytest.mark.parametrize(("stale", "call"), [("token_age", "tokenreviews"), ("placement_age", "spec.nodeName")])
async def test_a_cluster_that_is_removed_during_a_call_to_it_vouches_for_nobody(mesh, stale, call):
    token = mesh.remote.pod_token(mesh.namespace, "ztunnel", account="ztunnel", node="n")
    request = {"cluster_id": "east", "impersonate": spiffe(mesh.namespace, "ztunnel")}
    with FaultProxy(mesh.remote) as proxy:
        mesh.register("east", east=mesh.kubeconfig(proxy=proxy))
        async with mesh.open(trusted_node_accounts=(f"{mesh.namespace}/ztunnel",)) as gate:
            await gate.until("token", token, **request)
            setattr(gate.authenticator.kubernetes.clusters.find("east"), stale, lambda: timedelta(minutes=5))
            held = proxy.hang(path=call)
            asking = asyncio.create_task(gate.verdict(token, **request))
            await until(lambda: held.hits)
            mesh.local.request("DELETE", f"{mesh.secrets}/east")
            assert await asking == "auth_unavailable"
