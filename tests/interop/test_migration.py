"""The steps of docs/guides/migration.md, in order, under traffic."""

import pytest

from tests.interop.istiod import Istiod
from tests.interop.programs import CITADEL, ISTIOD, needs
from tests.interop.rotation import only_root, rotate, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.interop.workloads import LIFETIME, Workloads
from tests.interop.ztunnel import Ztunnel
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod, Sidecar, Ztunnel), pytest.mark.timeout(900)]

CSR_COUNT = "citadel_server_csr_count"


def test_a_live_mesh_moves_from_istiod_to_citadel_and_back(mesh):
    istiod = Istiod(mesh).start(ca=True)
    workloads = Workloads(mesh, ISTIOD)

    # Install without publishing, and compare the roots.
    with workloads.traffic():
        ca = mesh.start_citadel(lifetime=LIFETIME)
    assert ca.bundle() == mesh.published_roots()
    first_root = only_root(ca)

    # Move the proxies, until istiod's count is flat.
    workloads.roll(CITADEL)
    count = istiod.metric(CSR_COUNT)
    with workloads.traffic() as flows:
        wait_for_renewals(flows)
    assert istiod.metric(CSR_COUNT) == count > 0

    # Publish, and restart istiod, whose CA is still on. Then turn its CA off, and release.
    with workloads.traffic():
        ca = mesh.start_citadel("--publish", lifetime=LIFETIME)
        workloads.restart(istiod, ca=True)
        assert istiod.certificate(ca.bundle()) == mesh.istiod_tls()
        assert ca.status()["warnings"] == []
        workloads.restart(istiod, ca=False)
        ca.run("root", "release", "--yes")

        # Life with Citadel: after this, the root in istio-ca-secret is of no use for going back.
        root = rotate(ca)
        assert root.public_key() != first_root.public_key()
        wait_for(lambda: mesh.published_roots() == ca.bundle(), "the old root to leave the ConfigMap")
        wait_for(lambda: all(ztunnel.roots() == [root] for ztunnel in workloads.ztunnels), "the old root to go")

    # Back: export, turn istiod's CA on, stop publishing, delete istiod-tls, restart istiod, move the proxies.
    with workloads.traffic():
        ca.run("root", "export", "--to", "secret://istio-system/cacerts", "--yes")
        workloads.restart(istiod, ca=True)
        ca = mesh.start_citadel(lifetime=LIFETIME)
        mesh.delete_secret("istiod-tls")
        workloads.restart(istiod, ca=True)
        istiod.certificate(ca.bundle()).verify_directly_issued_by(root)
    workloads.roll(ISTIOD)

    roots = ca.bundle()
    ca.process.stop()
    with workloads.traffic() as flows:
        wait_for_renewals(flows[1:])
    for path in workloads.tunnel, workloads.envoy:
        handshake = path.connect()
        handshake.client.verify_directly_issued_by(root)
        handshake.server.verify_directly_issued_by(root)
    assert mesh.secret("istiod-tls") is None
    mesh.cluster.create_namespace("later")
    assert wait_for(lambda: mesh.published_roots("later"), "istiod to publish again") == roots
