"""A real istiod, with the volumes that its chart gives it."""

import socket
import ssl

import yaml
from cryptography import x509

from tests.interop.network import ISTIOD_ADDRESS, ISTIOD_NAME
from tests.interop.programs import Program
from tests.testbed.process import REPOSITORY

_VALUES = REPOSITORY / "charts/istio-values"


class Istiod(Program):
    variable = "CITADEL_TEST_ISTIOD"
    address = f"{ISTIOD_ADDRESS}:15012"

    def __init__(self, mesh):
        super().__init__(mesh, mesh.kubelet.run_pod("istio-system", "istiod", address=ISTIOD_ADDRESS))
        mesh.kubelet.mount(self.pod, "etc/cacerts", "secrets", "cacerts")
        mesh.kubelet.mount(self.pod, "var/run/secrets/istiod/tls", "secrets", "istiod-tls")
        mesh.kubelet.mount(self.pod, "var/run/secrets/istiod/ca", "configmaps", "istio-ca-root-cert")

    def start(self, *, ca, wait=True):
        """As the values that we ship for its chart would have it, with its own CA on or off."""
        values = yaml.safe_load((_VALUES / ("istiod-migration.yaml" if ca else "istiod.yaml")).read_text())
        arguments = ["discovery", "--kubeconfig", self.mesh.kubeconfig, "--shutdownDuration=1s", "--ctrlz_port=0"]
        env = {"PILOT_ENABLE_AMBIENT": "true", "CA_TRUSTED_NODE_ACCOUNTS": "istio-system/ztunnel"}
        arguments += [flag.replace("=/", "=./") for flag in values.get("extraContainerArgs", ())]
        self._launch(arguments, env | values.get("env", {}))
        if wait:
            self.process.wait_until(lambda: self.pod.host.get(8080, "/ready"), "istiod to be ready", 120)
        return self

    def metric(self, name):
        return self._sample(15014, "/metrics", name)

    def certificate(self, roots, port=15012):
        """What it serves, verified for its name under these roots alone."""
        context = ssl.create_default_context(cadata=roots.decode())
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        with (
            socket.create_connection((ISTIOD_ADDRESS, port), 30) as plain,
            context.wrap_socket(plain, server_hostname=ISTIOD_NAME) as connection,
        ):
            return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))
