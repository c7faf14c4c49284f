"""A small mesh of both kinds of proxy."""

from tests.interop.programs import ISTIOD
from tests.interop.rotation import unbroken
from tests.interop.sidecar import Sidecar
from tests.interop.ztunnel import Tunnel, Ztunnel
from tests.testbed.envoy import MutualTls
from tests.testbed.process import wait_for

LIFETIME = "20s"


class Workloads:
    """Two ambient pods on two nodes, and two pods with sidecars."""

    def __init__(self, mesh, ca_address):
        self.ztunnels = [Ztunnel(mesh, "node-a", "web"), Ztunnel(mesh, "node-b", "db")]
        for ztunnel in self.ztunnels:
            ztunnel.start(ca_address, _ztunnel_ttl(ca_address))
        self.sidecars = [Sidecar(mesh, name).start(ca_address, LIFETIME) for name in ("client", "server")]
        self.tunnel = Tunnel(*self.ztunnels).ready()
        self.envoy = mesh.enter_context(MutualTls(mesh.logs, *(sidecar.socket for sidecar in self.sidecars))).ready()

    def traffic(self):
        return unbroken(self.tunnel, self.envoy)

    def roll(self, ca_address):
        """One at a time. After each, traffic must flow, so it crosses between the two CAs' certificates."""
        for ztunnel in self.ztunnels:
            ztunnel.start(ca_address, _ztunnel_ttl(ca_address))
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


def _ztunnel_ttl(ca_address):
    """istiod's two minutes of backdating would make ztunnel renew a short certificate in a loop."""
    return "24h" if ca_address == ISTIOD else LIFETIME
