import pytest
from cryptography import x509

from citadel.pki.spiffe import SpiffeId
from tests.interop.istiod import Istiod
from tests.interop.programs import CITADEL, needs
from tests.interop.rotation import FAST, SLOW, Watched, every_pair, only_root, rotate, unbroken, wait_for_renewals
from tests.interop.ztunnel import Tunnel, Ztunnel
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod, Ztunnel), pytest.mark.timeout(600)]


@pytest.mark.parametrize("env", [{}, {"COMPLIANCE_POLICY": "pqc"}], ids=["default", "post-quantum"])
def test_a_shared_ztunnel_gets_the_identities_of_its_own_node(mesh, env):
    ca = mesh.start_citadel("--publish")
    Istiod(mesh).start(ca=False)
    mesh.kubelet.run_pod("demo", "neighbour", "node-a", ambient=True)
    mesh.kubelet.run_pod("demo", "stranger", "node-b", ambient=True)
    ztunnel = Ztunnel(mesh, "node-a", "web").start(CITADEL, env=env)

    def granted():
        return {(event["identity"], event["caller"], event["node"]) for event in ca.events("issued")}

    caller = "spiffe://cluster.local/ns/istio-system/sa/ztunnel"
    expected = {(f"spiffe://cluster.local/ns/demo/sa/{name}", caller, "node-a") for name in ("web", "neighbour")}
    wait_for(lambda: len(granted()) >= 2, "both pods' certificates")
    assert granted() == expected
    assert ca.events("refused") == []
    assert str(SpiffeId.of(ztunnel.leaf())) == ztunnel.workload.identity
    assert ztunnel.roots() == x509.load_pem_x509_certificates(ca.bundle())
    ztunnel.leaf().verify_directly_issued_by(only_root(ca))


def test_a_ztunnel_that_is_not_a_trusted_node_account_gets_nothing(mesh):
    ca = mesh.start_citadel("--publish", "--trusted-node-accounts", "kube-system/ztunnel")
    Istiod(mesh).start(ca=False)
    ztunnel = Ztunnel(mesh, "node-a", "web").start(CITADEL, wait=False)

    refusal = wait_for(lambda: ca.events("refused"), "a refusal")[0]
    ztunnel.process.wait_until(lambda: refusal["request_id"] in ztunnel.process.output(), "ztunnel to log the ID")
    assert "CA_TRUSTED_NODE_ACCOUNTS" in refusal["fix"]
    assert ztunnel.leaf() is None


def test_two_ztunnels_carry_traffic_through_a_root_rotation_with_no_failure_and_no_restart(mesh):
    ca = mesh.start_citadel("--publish", lifetime=SLOW)
    old = only_root(ca)
    Istiod(mesh).start(ca=False)
    slow = Ztunnel(mesh, "node-a", "web").start(CITADEL, SLOW)
    fast = Ztunnel(mesh, "node-b", "db").start(CITADEL, FAST)
    there, back = Watched(Tunnel(slow, fast).ready()), Watched(Tunnel(fast, slow))

    with unbroken(there, back) as flows:
        wait_for_renewals(flows)
        new = rotate(ca)
        wait_for(lambda: slow.roots() == fast.roots() == [new], "both to drop the old root", 120)

    assert there.issuers | back.issuers == every_pair(old, new)
    total = sum(flow.successes for flow in flows)
    for flow, client, server in (flows[0], slow, fast), (flows[1], fast, slow):
        assert server.mutual_tls_connections(client.workload) == flow.successes
        assert server.connections_accepted() - total == flow.successes, "each connection has a tunnel of its own"
    assert ca.events("refused") == []
