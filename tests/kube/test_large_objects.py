"""Whatever a tenant gets the API server to store, Citadel reads."""

import json
from contextlib import contextmanager

import pytest

from citadel.kube.client import connect
from tests.testbed.gate import least_kubeconfig, open_gate, spiffe
from tests.testbed.mesh import Mesh, add_pod, istio_pod
from tests.testbed.process import citadel, until, wait_for

pytestmark = pytest.mark.slow

# JSON spends six bytes on each of these.
ESCAPED = "<" * 1_200_000


def deeply_managed(item):
    """The item as JSON text, with managedFields nested deeper than Python's own JSON code can follow."""
    entry = {"manager": "m", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": "DEEP"}
    item["metadata"]["managedFields"] = [entry]
    return json.dumps(item).replace('"DEEP"', '{"f:a":' * 3000 + "{}" + "}" * 3000).encode()


@contextmanager
def pods_removed_afterwards(cluster, namespace, names):
    """The cluster is shared, and the test bed cannot parse every reply about these pods."""
    try:
        yield
    finally:
        for name in names:
            cluster.text("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0")


def add_escaped_pod(cluster, namespace, name):
    add_pod(cluster, namespace, istio_pod(name, "istio-proxy", {"CA_ADDR": ESCAPED}))


def add_deep_pod(cluster, namespace, name):
    cluster.create_account(namespace, "default")
    pod = deeply_managed(istio_pod(name, "app", {}))
    assert cluster.text("POST", f"/api/v1/namespaces/{namespace}/pods", pod).count('"f:a"') == 3000


@pytest.mark.parametrize("add", [add_escaped_pod, add_deep_pod])
async def test_an_outsized_pod_is_watched_looked_up_listed_and_read(cluster, namespace, proxy, add):
    ztunnel = cluster.pod_token(namespace, "ztunnel", account="ztunnel", node="node-1")
    trusted, target = {"trusted_node_accounts": (f"{namespace}/ztunnel",)}, spiffe(namespace, "default")
    async with open_gate(least_kubeconfig(cluster, proxy=proxy), **trusted) as gate:
        watched = gate.authenticator.kubernetes.clusters.find("")
        proxy.hang(path="watch=true")
        add(cluster, namespace, "large")
        with pods_removed_afterwards(cluster, namespace, ["large"]):
            assert await gate.verdict(ztunnel, impersonate=target) == "token"
            proxy.heal()
            await until(lambda: watched.pod(namespace, "large"), timeout=20)
            async with open_gate(least_kubeconfig(cluster)) as restarted:
                assert await restarted.verdict(cluster.token(namespace, "default", pod="large")) == "token"
            async with connect(cluster.kubeconfig()) as api:
                reply = await api.request("GET", f"/api/v1/namespaces/{namespace}/pods/large")
            assert reply.body["spec"]["nodeName"] == "node-1"


def test_a_page_of_large_pods_keeps_neither_the_ca_nor_its_commands_from_working(cluster, tmp_path):
    mesh = Mesh(cluster, tmp_path)
    namespace, names = mesh.add_namespace(), [f"large-{number}" for number in range(24)]
    for name in names:
        add_escaped_pod(cluster, namespace, name)
    with pods_removed_afterwards(cluster, namespace, names), mesh.ca() as ca:
        assert ca.sign(cluster.token(namespace, "default", pod=names[-1]))
        report = ca.run("doctor", "--hostname", "ca.test", "--output", "json", env=mesh.env, check=False).stdout
        details = [check["detail"] for check in json.loads(report)["checks"]]
        ours = [detail for detail in details if f"pod {namespace}/large-0 and 23 more" in detail]
        assert 0 < max(map(len, ours), default=0) < 1000
        assert "would get" in citadel("explain", f"{namespace}/large-0", "--kubeconfig", cluster.kubeconfig()).stdout


def test_a_root_config_map_that_a_tenant_has_inflated_is_mended(cluster, tmp_path):
    mesh = Mesh(cluster, tmp_path)
    with mesh.ca():
        namespace = cluster.create_namespace()
        inflated = {"metadata": {"name": mesh.roots_name}, "data": {"root-cert.pem": ESCAPED[:1_000_000]}}
        cluster.text("POST", f"/api/v1/namespaces/{namespace}/configmaps", deeply_managed(inflated))
        try:
            cluster.request("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": {"mesh": mesh.name}}})
            wait_for(lambda: "BEGIN CERTIFICATE" in cluster.text("GET", mesh.path(namespace)), "the roots", 30, 0.5)
        finally:
            cluster.text("DELETE", mesh.path(namespace))
