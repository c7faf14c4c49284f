"""Workloads in a running Istio mesh, with traffic that only mutual TLS can carry."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509

from tests.cluster.cluster import SYSTEM
from tests.cluster.stream import Stream
from tests.testbed.process import wait_for

SIDECARS = "sidecars"
_LIFETIME = timedelta(seconds=30)
_STRICT = {
    "apiVersion": "security.istio.io/v1",
    "kind": "PeerAuthentication",
    "metadata": {"name": "default", "namespace": SYSTEM},
    "spec": {"mtls": {"mode": "STRICT"}},
}


class Mesh:
    """The workloads of manifests/mesh.yaml. `traffic` has the ambient client's connections."""

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.settle()
        cluster.kubectl("create", "--filename", Path(__file__).parent / "manifests/mesh.yaml")
        cluster.settle()
        self.traffic = Stream(cluster, "ambient", "client")
        wait_for(self.admits_plain_text, "the server to answer the pod outside the mesh", interval=1)
        cluster.kubectl("create", "--filename=-", stdin=yaml.safe_dump(_STRICT))
        wait_for(lambda: not self.admits_plain_text(), "STRICT to take effect", interval=1)
        self.traffic.advance()

    def admits_plain_text(self):
        fetch = ("timeout", "10", "wget", "-q", "-O-", "http://server:8080/hostname")
        return self._cluster.sandbox.attempt("kubectl", "exec", "-n", "ambient", "outsider", "--", *fetch).stdout != ""

    def sidecar_leaf(self):
        """Returns the certificate that the injected pilot-agent holds."""
        read = ("exec", "-n", SIDECARS, "deploy/app", "-c", "app", "--", "cat", "/var/lib/istio/data/cert-chain.pem")
        return x509.load_pem_x509_certificates(self._cluster.kubectl(*read).encode())[0]

    def restart_sidecar(self):
        self._cluster.kubectl("rollout", "restart", "-n", SIDECARS, "deploy/app")
        self._cluster.settle()

    def outlive_certificates(self):
        """Waits until the short certificates of this moment have expired, and returns the sidecar's next one."""
        end = datetime.now(UTC) + _LIFETIME
        wait_for(lambda: datetime.now(UTC) > end, "the certificates to expire")
        self.traffic.advance()
        leaf = self.sidecar_leaf()
        assert leaf.not_valid_after_utc > end
        return leaf

    def requests_to(self, selector):
        """Returns how many requests the running pods of a CA have had. istiod and Citadel name the counter alike."""
        pages = (
            self._cluster.kubectl("get", "--raw", f"/api/v1/namespaces/{SYSTEM}/pods/{pod}:15014/proxy/metrics")
            for pod in self._cluster.names("pods", "-n", SYSTEM, "-l", selector)
        )
        samples = (line.split() for page in pages for line in page.splitlines())
        return sum(float(sample[1]) for sample in samples if sample and sample[0] == "citadel_server_csr_count")
