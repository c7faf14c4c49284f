"""A real `citadel agent`."""

import tempfile
from pathlib import Path

import grpc
from cryptography import x509

from citadel._proto.discovery_pb2 import DiscoveryRequest, DiscoveryResponse
from citadel._proto.secret_pb2 import Secret
from citadel.pki.pem import parse_crls
from tests.testbed.process import CITADEL, Process, free_port, http_get, metric

SDS = "/envoy.service.secret.v3.SecretDiscoveryService"


class Agent(Process):
    """Starts at once; `ready()` waits for a certificate. With `token=None`, the token file is left as it is.

    with Agent.of(ca, "shop/web", "--ttl", "6s") as agent:
        agent.ready()
    """

    def __init__(self, folder, ca_addr, ca_root, token, *flags, env=None, socket=None, piped=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.token_file = self.folder / "token"
        if token is not None:
            self.token_file.write_text(token)
        # pytest's folders are too deep for a Unix socket.
        self._shallow = tempfile.TemporaryDirectory(prefix="sds")
        self.socket = socket or Path(self._shallow.name, "agent.sock")
        monitoring = f"127.0.0.1:{free_port()}"
        self.url = f"http://{monitoring}"
        command = [*CITADEL, "agent", "--ca-addr", ca_addr, "--ca-root", ca_root, "--token-file", self.token_file]
        command += ["--socket", self.socket, "--monitoring", monitoring, *flags]
        super().__init__(command, self.folder / "agent.log", env, piped=piped)

    @classmethod
    def of(cls, ca, account, *flags, token=None, **options):
        """An agent for NAMESPACE/ACCOUNT under a running `Ca` whose state is a folder."""
        folder, roots = ca.folder / account.replace("/", "-"), ca.state / "root-cert.pem"
        return cls(folder, ca.address, roots, token or ca.token(account), *flags, **options)

    def ready(self):
        self.wait_until(lambda: http_get(f"{self.url}/ready")[0] == 200, "the agent to be ready")
        return self

    def metric(self, name, **labels):
        status, page = http_get(f"{self.url}/metrics")
        return metric(page, name, **labels) if status == 200 else None

    def secret(self, name):
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            fetch = channel.unary_unary(f"{SDS}/FetchSecrets", DiscoveryRequest.SerializeToString)
            response = DiscoveryResponse.FromString(fetch(DiscoveryRequest(resource_names=[name]), timeout=30))
        return Secret.FromString(response.resources[0].value)

    def chain(self):
        """The leaf and intermediates being served."""
        return x509.load_pem_x509_certificates(self.secret("default").tls_certificate.certificate_chain.inline_bytes)

    def roots(self):
        return x509.load_pem_x509_certificates(self.secret("ROOTCA").validation_context.trusted_ca.inline_bytes)

    def crls(self):
        return parse_crls(self.secret("ROOTCA").validation_context.crl.inline_bytes)

    def following(self):
        """Waits until the trust stream is open."""
        self.wait_until(lambda: self.metric("citadel_agent_trust_stream_connected"), "the trust stream")
        return self

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._shallow.cleanup()
