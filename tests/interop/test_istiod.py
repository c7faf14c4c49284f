import pytest
from cryptography import x509

from tests.interop.istiod import Istiod
from tests.interop.network import ISTIOD_NAME
from tests.interop.programs import CITADEL, needs
from tests.interop.rotation import FAST, only_root, rotate, unbroken, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.interop.ztunnel import Ztunnel
from tests.testbed.envoy import MutualTls
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod), pytest.mark.timeout(600)]


def agent_of(mesh, istiod, *flags):
    return mesh.start_agent("old", istiod.address, "--ca-server-name", ISTIOD_NAME, *flags)


@needs(Sidecar, Ztunnel)
def test_istiod_without_its_ca_serves_xds_with_our_certificate_before_and_after_a_rotation(mesh):
    ca = mesh.start_citadel("--publish", lifetime=FAST)
    istiod = Istiod(mesh).start(ca=False)
    old_roots = ca.bundle()
    sidecar = Sidecar(mesh, "client").start(CITADEL, FAST)
    ztunnel = Ztunnel(mesh, "node-a", "web").start(CITADEL, FAST)
    sidecar.wait_for_xds()
    assert istiod.certificate(old_roots) == istiod.certificate(old_roots, port=15017) == mesh.istiod_tls()
    assert mesh.secret("istio-ca-secret") is None

    new = rotate(ca)
    wait_for(lambda: mesh.published_roots() == ca.bundle(), "the old root to leave the ConfigMap")
    wait_for(lambda: istiod.certificate(ca.bundle()) == mesh.istiod_tls(), "istiod to reload its certificate")
    istiod.certificate(old_roots).verify_directly_issued_by(new)

    # Proxies that have run since before the rotation must be able to connect again.
    updates = sidecar.xds_updates()
    istiod.start(ca=False)
    newcomer = mesh.kubelet.run_pod("demo", "newcomer", ambient=True)
    sidecar.wait_for_xds(beyond=updates)
    ztunnel.process.wait_until(lambda: ztunnel.knows(newcomer), "ztunnel to hear from istiod again")


def test_istiod_started_before_citadel_exits_rather_than_run_without_tls(mesh):
    istiod = Istiod(mesh).start(ca=False, wait=False)
    assert istiod.process.popen.wait(120) != 0
    assert "ca.crt: no such file" in istiod.process.output()

    ca = mesh.start_citadel("--publish")
    assert istiod.start(ca=False).certificate(ca.bundle()) == mesh.istiod_tls()


def test_a_root_that_istiod_generated_is_adopted(mesh):
    istiod = Istiod(mesh).start(ca=True)
    theirs = agent_of(mesh, istiod)
    secret = mesh.secret("istio-ca-secret")

    ca = mesh.start_citadel()
    ours = mesh.start_agent("new", ca.address)

    assert ca.bundle() == mesh.published_roots() == secret["ca-cert.pem"]
    assert [epoch["held"] for epoch in ca.status()["epochs"]] == [True]
    handshake = mesh.enter_context(MutualTls(mesh.logs, theirs.socket, ours.socket)).ready().connect()
    assert [int(event["serial"], 16) for event in ca.events("issued")] == [handshake.server.serial_number]
    assert mesh.secret("istio-ca-secret") == secret


@pytest.mark.parametrize("key_type", ["P-256", "P-384", "RSA-2048"])
def test_istiod_takes_back_an_exported_root(mesh, key_type):
    ca = mesh.start_citadel("--key-type", key_type)
    ca.run("root", "export", "--to", "secret://istio-system/cacerts", "--yes")

    istiod = Istiod(mesh).start(ca=True)
    theirs, ours = agent_of(mesh, istiod), mesh.start_agent("new", ca.address)

    assert mesh.published_roots() == ca.bundle()
    assert mesh.secret("istio-ca-secret") is None
    handshake = mesh.enter_context(MutualTls(mesh.logs, theirs.socket, ours.socket)).ready().connect()
    handshake.client.verify_directly_issued_by(only_root(ca))
    assert istiod.metric("citadel_server_success_cert_issuance_count") == 1


def test_citadel_agent_gets_and_renews_its_certificate_from_istiod(mesh):
    istiod = Istiod(mesh).start(ca=True)
    agent = agent_of(mesh, istiod, "--ttl", FAST)
    envoy = mesh.enter_context(MutualTls(mesh.logs, agent.socket, agent.socket)).ready()

    with unbroken(envoy) as flows:
        wait_for_renewals(flows, 2)

    assert flows[0].identities == {("spiffe://cluster.local/ns/demo/sa/old",) * 2}
    assert agent.roots() == x509.load_pem_x509_certificates(mesh.published_roots())
    # istiod backdates by two minutes, which would put a client that renews at the midpoint in a loop.
    assert 3 <= istiod.metric("citadel_server_csr_count") <= 6
