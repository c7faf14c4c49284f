import pytest

from tests.interop.istiod import Istiod
from tests.interop.programs import CITADEL, needs
from tests.interop.ztunnel import Tunnel, Ztunnel
from tests.testbed.authorities import make_ca
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod, Ztunnel), pytest.mark.timeout(600)]


def test_ztunnel_follows_the_published_crls_from_none_to_a_revocation_and_back(mesh, tmp_path):
    root = make_ca("Root")
    issuer = make_ca("Issuer", root)
    files = issuer.save(tmp_path / "cacerts")
    mesh.start_citadel("--publish", "--cacerts", files)
    Istiod(mesh).start(ca=False)
    client, server = Ztunnel(mesh, "node-a", "web"), Ztunnel(mesh, "node-b", "db")
    mesh.kubelet.mount(server.pod, "crl", "configmaps", "istio-ca-crl")
    tunnel = Tunnel(client.start(CITADEL), server.start(CITADEL, env={"CRL_PATH": "./crl/ca-crl.pem"})).ready()

    def connects():
        try:
            return tunnel.connect()
        except ConnectionError:
            return None

    assert (server.pod.folder / "crl/ca-crl.pem").read_bytes() == b""
    leaf = tunnel.connect().client

    (files / "ca-crl.pem").write_bytes(root.crl() + issuer.crl(leaf))
    wait_for(lambda: not connects(), "the revoked leaf to be refused", 90, interval=0.2)
    server.process.wait_until(lambda: "Revoked" in server.process.output(), "ztunnel to log the cause")

    (files / "ca-crl.pem").write_bytes(b"")
    assert wait_for(connects, "the CRLs to be withdrawn", 90, interval=0.2).client == leaf
