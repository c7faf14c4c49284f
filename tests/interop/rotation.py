"""Traffic that notes who signed each end's certificate, and a root rotation to run under it."""

from contextlib import ExitStack, contextmanager

from cryptography import x509

from tests.testbed.envoy import Traffic
from tests.testbed.process import wait_for

# One end renews several times in the other's life, so the two are certain to meet under different roots.
SLOW, FAST = "40s", "12s"


class Watched:
    """Wraps a path that has `connect()`, and keeps the pairs of issuers with which it has succeeded."""

    def __init__(self, path):
        self._path = path
        self.issuers = set()

    def connect(self):
        handshake = self._path.connect()
        self.issuers.add((handshake.client.issuer, handshake.server.issuer))
        return handshake


def every_pair(*roots):
    """Either end may be the first to renew, so each mixed pair is seen in one direction or the other."""
    return {(client.subject, server.subject) for client in roots for server in roots}


@contextmanager
def unbroken(*paths):
    """Connects over each path throughout the block and a little after. No connection may fail."""
    with ExitStack() as stack:
        flows = [stack.enter_context(Traffic(path, interval=0.1)) for path in paths]
        yield flows
        goals = {flow: flow.successes + 5 for flow in flows}
        wait_for(lambda: all(flow.failures or flow.successes >= goal for flow, goal in goals.items()), "connections")
    assert not any(flow.failures for flow in flows), [flow.failures[:5] for flow in flows]


def wait_for_renewals(flows, count=1):
    """Until both ends of each flow have changed their certificate that many times more."""
    wait_for(lambda: all(flow.successes or flow.failures for flow in flows), "a first connection")
    seen = [(serials, len(serials)) for flow in flows for serials in (flow.client_serials, flow.server_serials)]
    wait_for(lambda: all(len(serials) >= before + count for serials, before in seen), "renewals", 120)


def only_root(ca):
    (root,) = x509.load_pem_x509_certificates(ca.bundle())
    return root


def rotate(ca, *flags):
    """Returns the new root, once the old one has left the bundle."""
    ca.run("root", "rotate", "--yes", "--wait", *flags, timeout=400)
    return only_root(ca)
