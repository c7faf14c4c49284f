"""A cluster on a private network, in which Citadel and Istio's programs can be started."""

import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from cryptography import x509

from tests.interop.kubelet import Kubelet
from tests.interop.network import CITADEL_ADDRESSES, CITADEL_NAME, HUB_ADDRESS, Network
from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.kube import Cluster, unique
from tests.testbed.process import wait_for


class Mesh(ExitStack):
    """Whatever is started in it is stopped when it is closed."""

    def __init__(self, logs):
        super().__init__()
        self.logs = logs
        self._ca = None
        self._addresses = itertools.cycle(CITADEL_ADDRESSES)

    def open(self):
        # pytest's folders are too deep for a Unix socket.
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mesh")))
        network = self.enter_context(Network(folder))
        self.cluster = self.enter_context(Cluster(self.logs / "cluster", host=HUB_ADDRESS))
        self.kubeconfig = self.cluster.kubeconfig()
        self.cluster.create_namespace("istio-system")
        self.cluster.create_namespace("demo")
        self.kubelet = self.enter_context(Kubelet(self.cluster, network, folder))
        return self

    def start_citadel(self, *flags, lifetime="24h"):
        """As in a rolling update, the replica that was running stops once the new one is ready."""
        env = {
            "CA_TRUSTED_NODE_ACCOUNTS": "istio-system/ztunnel",
            "DEFAULT_WORKLOAD_CERT_TTL": lifetime,
            "CITADEL_ROTATION_MARGIN": "5s",
        }
        where = {"state": "secret://istio-system/citadel-state", "kubeconfig": self.kubeconfig}
        ca = Ca(self.logs / unique("citadel"), "--hostname", CITADEL_NAME, *flags, env=env, **where)
        ca.address = f"{next(self._addresses)}:15012"
        previous, self._ca = self._ca, self.enter_context(ca)
        if previous:
            previous.process.stop()
        return ca

    def start_agent(self, name, ca_address, *flags, pod=None, socket=None):
        """`citadel agent`, with the token and the root volume of a pod."""
        if pod is None:
            pod = self.kubelet.run_pod("demo", name)
            self.kubelet.mount(pod, "var/run/secrets/istio", "configmaps", "istio-ca-root-cert")
        self.wait_for_roots(pod)
        token = pod.token_file.read_text()
        agent = Agent(self.logs / f"{name}-agent", ca_address, pod.root_file, token, *flags, socket=socket)
        return self.enter_context(agent).ready()

    def published_roots(self, namespace="demo"):
        found = self.cluster.get(f"/api/v1/namespaces/{namespace}/configmaps/istio-ca-root-cert")
        return found["data"]["root-cert.pem"].encode() if found else None

    def secret(self, name):
        return self.cluster.secret("istio-system", name)

    def istiod_tls(self):
        return x509.load_pem_x509_certificate(self.secret("istiod-tls")["tls.crt"])

    def delete_secret(self, name):
        self.cluster.request("DELETE", f"/api/v1/namespaces/istio-system/secrets/{name}")

    def wait_for_roots(self, pod):
        """The root volume is mandatory, so no proxy starts without it."""
        wait_for(pod.root_file.exists, f"the root ConfigMap in {pod.namespace}")
