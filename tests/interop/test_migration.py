"""The steps of docs/migration.md, in order, under traffic."""

import pytest

from tests.interop.istiod import Istiod
from tests.interop.programs import CITADEL, ISTIOD, needs
from tests.interop.rotation import FAST, only_root, rotate, unbroken, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.interop.ztunnel import Tunnel, Ztunnel
from tests.testbed.envoy import MutualTls
from tests.testbed.process import wait_for

pytestmark = [needs(Istiod, Sidecar, Ztunnel), pytest.mark.timeout(900)]

LIFETIME = "20s"
CSR_COUNT = "citadel_server_csr_count"


class Workloads:
    """Two ambient pods on two nodes, and two pods with sidecars. They start with istiod as their CA."""

    def __init__(self, mesh):
        self.ztunnels = [Ztunnel(mesh, "node-a", "web").start(ISTIOD), Ztunnel(mesh, "node-b", "db").start(ISTIOD)]
        self.sidecars = [Sidecar(mesh, name).start(ISTIOD, LIFETIME) for name in ("client", "server")]
        self.tunnel = Tunnel(*self.ztunnels).ready()
        self.envoy = mesh.enter_context(MutualTls(mesh.logs, *(sidecar.socket for sidecar in self.sidecars))).ready()

    def traffic(self):
        return unbroken(self.tunnel, self.envoy)

    def roll(self, ca_address):
        """One at a time. After each, traffic must flow, so it crosses between the two CAs' certificates."""
        for ztunnel in self.ztunnels:
            # istiod's two minutes of backdating would make ztunnel renew a short certificate in a loop.
            ztunnel.start(ca_address, "24h" if ca_address == ISTIOD else FAST)
            self.tunnel.ready().connect()
        for sidecar in self.sidecars:
            with self.traffic():
                before = self.envoy.connect()
                sidecar.start(ca_address, LIFETIME).wait_for_xds()
                wait_for(lambda sidecar=sidecar, before=before: self._shown(sidecar, before), "Envoy to reconnect")

    def _shown(self, sidecar, before):
        end = ("client", "server")[self.sidecars.index(sidecar)]
        return getattr(self.envoy.connect(), end) != getattr(before, end)

    def restart(self, istiod, *, ca):
        updates = [sidecar.xds_updates() for sidecar in self.sidecars]
        istiod.start(ca=ca)
        for sidecar, before in zip(self.sidecars, updates, strict=True):
            sidecar.wait_for_xds(beyond=before)


def test_a_live_mesh_moves_from_istiod_to_citadel_and_back(mesh):
    istiod = Istiod(mesh).start(ca=True)
    workloads = Workloads(mesh)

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
