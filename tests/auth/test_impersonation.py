"""Node proxies against a real cluster. The rows of istiod's own behaviour are in tests/e2e/test_auth.py."""

import asyncio
from datetime import timedelta

import pytest

from citadel.auth.impersonation import check_caller_pod
from citadel.auth.settings import TokenCheck
from citadel.auth.workloads import DATAPLANE_MODE, Bearer, Pod
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import SpiffeId
from tests.testbed.gate import least_kubeconfig, open_gate, spiffe
from tests.testbed.process import until

LOOK_UP = {"method": "GET", "path": "fieldSelector"}


@pytest.fixture
def ztunnel(cluster, namespace):
    return cluster.pod_token(namespace, "ztunnel", account="ztunnel", node="one", labels={DATAPLANE_MODE: "none"})


@pytest.fixture
def gate_for(cluster, namespace, proxy):
    def build(watches=("pods", "serviceaccounts"), **settings):
        kubeconfig = least_kubeconfig(cluster, watches=watches, proxy=proxy)
        return open_gate(kubeconfig, **{"trusted_node_accounts": (f"{namespace}/ztunnel",)} | settings)

    return build


async def test_a_known_pod_costs_no_call_and_counts_until_the_last_twin_goes(
    cluster, namespace, proxy, ztunnel, gate_for
):
    app = spiffe(namespace, "app")
    for name in "ab":
        cluster.create_pod(namespace, name, account="app", node="one")
    async with gate_for() as gate:
        grant = await gate.admit(ztunnel, impersonate=app)
        assert (str(grant.identity), str(grant.caller)) == (app, spiffe(namespace, "ztunnel"))
        pods = gate.metric("citadel_cache_objects", resource="pods")
        cluster.delete_pod(namespace, "b", grace=30)
        cluster.delete_pod(namespace, "a")
        await until(lambda: gate.metric("citadel_cache_objects", resource="pods") == pods - 1)
        assert await gate.verdict(ztunnel, impersonate=app) == "token"
        assert proxy.count(**LOOK_UP) == proxy.count("POST", "") == 0
        cluster.set_phase(namespace, "b", "Succeeded")
        await gate.until("not_on_node", ztunnel, impersonate=app)


async def test_a_pod_that_the_cache_has_not_heard_of_is_served_in_the_same_call(
    cluster, namespace, proxy, ztunnel, gate_for
):
    async with gate_for() as gate:
        proxy.hang(path="watch=true")
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) == "not_on_node"
        cluster.create_pod(namespace, "app", account="app", node="one")
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) == "token"

        newer = cluster.pod_token(namespace, "ztunnel-2", account="ztunnel", node="one")
        assert await gate.verdict(newer, impersonate=spiffe(namespace, "app")) == "token-review"


async def test_an_unlisted_proxy_is_refused_with_its_name_the_list_and_the_setting(namespace, ztunnel, gate_for):
    async with gate_for(trusted_node_accounts=("istio-system/ztunnel",)) as gate:
        refusal = await gate.refusal(ztunnel, impersonate=spiffe(namespace, "ztunnel"))
    assert refusal.reason == "caller_not_trusted"
    assert all(part in str(refusal) for part in (f"{namespace}/ztunnel", "istio-system/ztunnel", "CA_TRUSTED_NODE"))


async def test_another_node_and_a_replaced_caller_have_different_reasons(cluster, namespace, ztunnel, gate_for):
    cluster.create_pod(namespace, "app", account="app", node="two")
    # TokenReview repeats its yes for ten seconds, so the old token gets as far as the check of its pod.
    async with gate_for(watches=["pods"], token_check=TokenCheck.REVIEW) as gate:
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) == "not_on_node"
        cluster.delete_pod(namespace, "ztunnel")
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) == "caller_pod_unknown"
        cluster.create_pod(namespace, "ztunnel", account="ztunnel", node="two")
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) == "caller_pod_replaced"


def test_a_callers_pod_must_run_as_the_callers_account():
    bearer = Bearer(SpiffeId("cluster.local", "mesh", "ztunnel"), "ztunnel", "uid")
    assert check_caller_pod(bearer, Pod("mesh", "uid", "ztunnel", "one")) == "one"
    with pytest.raises(Unauthenticated, match="another UID or account"):
        check_caller_pod(bearer, Pod("mesh", "uid", "other", "one"))


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "looked up"])
async def test_ambient_only_follows_the_pods_label_and_then_the_namespaces(
    cluster, namespace, proxy, ztunnel, gate_for, cached
):
    expected = {
        (None, None): "not_ambient",
        (None, "ambient"): "token",
        ("ambient", None): "token",
        ("ambient", "none"): "not_ambient",
    }

    def create(namespace_mode, pod_mode):
        where = cluster.create_namespace(labels=namespace_mode and {DATAPLANE_MODE: namespace_mode})
        cluster.create_pod(where, "app", account="app", node="one", labels=pod_mode and {DATAPLANE_MODE: pod_mode})
        return spiffe(where, "app")

    targets = {modes: create(*modes) for modes in expected if cached}
    async with gate_for(watches=["pods", "serviceaccounts", "namespaces"], ambient_only=True) as gate:
        proxy.hang(path="watch=true")
        targets = targets or {modes: create(*modes) for modes in expected}
        assert {modes: await gate.verdict(ztunnel, impersonate=each) for modes, each in targets.items()} == expected
        assert await gate.verdict(ztunnel, impersonate=spiffe(namespace, "ztunnel")) == "token"


async def test_refused_look_ups_do_not_open_the_stale_cache(cluster, namespace, proxy, ztunnel, gate_for):
    cluster.create_pod(namespace, "app", account="app", node="one")
    async with gate_for() as gate:
        proxy.hang(path="watch=true")
        cluster.delete_pod(namespace, "app")
        gate.authenticator.kubernetes.clusters.find("").placement_age = lambda: timedelta(minutes=5)
        asking = (gate.verdict(ztunnel, impersonate=spiffe(namespace, "app")) for _ in range(100))
        assert set(await asyncio.gather(*asking)) == {"not_on_node", "auth_overloaded"}


async def test_without_the_api_server_known_pods_last_until_the_limit(cluster, namespace, proxy, ztunnel, gate_for):
    app = spiffe(namespace, "app")
    cluster.create_pod(namespace, "app", account="app", node="one")
    async with gate_for(max_staleness=timedelta(seconds=6)) as gate:
        # Tokens stay checkable, so what is seen here is the pod check alone.
        proxy.fail(503, method="GET", path="pods")
        proxy.break_connections()
        await gate.until("auth_unavailable", ztunnel, impersonate=spiffe(namespace, "unknown"))
        await until(lambda: gate.metric("citadel_cache_age_seconds", resource="pods") > 3)
        assert await gate.verdict(ztunnel, impersonate=app) == "token-review"
        await until(gate.authenticator.unready)
        assert await gate.verdict(ztunnel, impersonate=app) == "auth_unavailable"
