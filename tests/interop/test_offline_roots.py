import pytest

from tests.interop.istiod import Istiod
from tests.interop.programs import CITADEL, needs
from tests.interop.rotation import rotate, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.interop.workloads import LIFETIME, Workloads
from tests.interop.ztunnel import Ztunnel
from tests.testbed.authorities import make_ca, rsa_key
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod, Sidecar, Ztunnel), pytest.mark.timeout(900)]


def test_a_mesh_moves_between_intermediates_of_two_offline_roots_with_no_failed_connection(mesh, tmp_path):
    old = make_ca("Old issuer", make_ca("Old root", key=rsa_key(0)), key=rsa_key(1))
    new = make_ca("New issuer", make_ca("New region", make_ca("New root")))
    ca = mesh.start_citadel("--publish", "--cacerts", old.save(tmp_path / "old"), lifetime=LIFETIME)
    ca.run("root", "release", "--yes")
    istiod = Istiod(mesh).start(ca=False)
    workloads = Workloads(mesh, CITADEL)

    def signers():
        handshakes = [workloads.tunnel.connect(), workloads.envoy.connect()]
        return {leaf.issuer for handshake in handshakes for leaf in (handshake.client, handshake.server)}

    assert signers() == {old.certificate.subject}
    with workloads.traffic() as flows:
        root = rotate(ca, "--to", new.save(tmp_path / "new"))
        wait_for(lambda: all(ztunnel.roots() == [root] for ztunnel in workloads.ztunnels), "the old root to go")
        # Nothing can vouch for the new root to a pilot-agent that read only the old one. On a new connection it
        # fails once, reads its root file again, and must recover before its certificate expires.
        mesh.start_citadel("--publish", lifetime=LIFETIME)
        wait_for_renewals(flows, 2)
        workloads.restart(istiod, ca=False)

    assert root == new.path[-1]
    assert signers() == {new.certificate.subject}
