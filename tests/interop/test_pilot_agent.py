import pytest
from cryptography import x509

from citadel.pki.keys import describe_key
from tests.interop.programs import CITADEL, needs
from tests.interop.rotation import FAST, SLOW, Watched, every_pair, only_root, rotate, unbroken, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.testbed.envoy import MutualTls
from tests.testbed.process import wait_for

pytestmark = [needs(Sidecar), pytest.mark.timeout(600)]


def test_pilot_agent_feeds_envoy_through_a_root_rotation_with_no_failed_connection_or_call(mesh):
    ca = mesh.start_citadel("--publish", lifetime=SLOW)
    old = only_root(ca)
    slow, fast = Sidecar(mesh, "web"), Sidecar(mesh, "db")
    for sidecar, ttl in (slow, SLOW), (fast, FAST):
        sidecar.start(CITADEL, ttl, {"OUTPUT_CERTS": "."})
    envoys = [mesh.enter_context(MutualTls(mesh.logs, a.socket, b.socket)) for a, b in ((slow, fast), (fast, slow))]
    there, back = (Watched(envoy.ready()) for envoy in envoys)

    def trusted(sidecar):
        return x509.load_pem_x509_certificates((sidecar.pod.folder / "root-cert.pem").read_bytes())

    with unbroken(there, back) as flows:
        wait_for_renewals(flows)
        new = rotate(ca)
        wait_for(lambda: trusted(slow) == trusted(fast) == [new], "both to drop the old root", 120)
        # They read their root file at start, so a new connection must verify under the old root, whose key is gone.
        ca = mesh.start_citadel("--publish", lifetime=SLOW)
        wait_for(lambda: len({event["identity"] for event in ca.events("issued")}) == 2, "both to renew")

    assert there.issuers | back.issuers == every_pair(old, new)
    assert flows[0].identities == {(slow.pod.identity, fast.pod.identity)}
    assert [envoy.counter("update_rejected") for envoy in envoys] == [0, 0]
    for sidecar in slow, fast:
        assert sidecar.metric("num_outgoing_requests") >= 4
        assert "unknown authority" not in sidecar.process.output()


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({}, "RSA-2048"),
        ({"ECC_SIGNATURE_ALGORITHM": "ECDSA"}, "P-256"),
        ({"COMPLIANCE_POLICY": "fips-140-2"}, "RSA-2048"),
        ({"COMPLIANCE_POLICY": "pqc"}, "RSA-2048"),
    ],
    ids=["default", "ecdsa", "tls-1.2", "post-quantum"],
)
def test_pilot_agent_gets_and_renews_its_certificate(mesh, env, key):
    mesh.start_citadel("--publish")
    sidecar = Sidecar(mesh, "web").start(CITADEL, FAST, env)
    envoy = mesh.enter_context(MutualTls(mesh.logs, sidecar.socket, sidecar.socket)).ready()

    with unbroken(envoy) as flows:
        wait_for_renewals(flows)

    assert flows[0].identities == {(sidecar.pod.identity, sidecar.pod.identity)}
    assert describe_key(envoy.connect().client.public_key()) == key
    assert sidecar.metric("num_outgoing_requests") >= 2
    assert sidecar.metric("num_failed_outgoing_requests") == 0


@pytest.mark.parametrize("name", ["socket", "citadel"])
def test_pilot_agent_defers_to_the_socket_of_citadel_agent(mesh, name):
    ca = mesh.start_citadel("--publish")
    sidecar = Sidecar(mesh, "web")
    socket = sidecar.socket.with_name(name)
    agent = mesh.start_agent("web", ca.address, pod=sidecar.pod, socket=socket)
    bound = socket.stat().st_ino

    sidecar.start(CITADEL, env={"WORKLOAD_IDENTITY_SOCKET_FILE": name})
    envoy = mesh.enter_context(MutualTls(mesh.logs, socket, socket)).ready()

    assert envoy.connect().client == agent.chain()[0]
    assert (socket.stat().st_ino, sidecar.socket.exists()) == (bound, name == "socket")
    assert sidecar.metric("num_outgoing_requests") == 0
    assert len(ca.events("issued")) == 1
