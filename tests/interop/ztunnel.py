"""A real ztunnel in shared mode, with one pod on its node, and connections from one such pod to another."""

import base64
import json
import socket
import threading
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from tests.interop.programs import ISTIOD, Program
from tests.testbed.envoy import Handshake

_APP_PORT = 8000
_SOCKS_PORT = 15080


class Ztunnel(Program):
    variable = "CITADEL_TEST_ZTUNNEL"

    def __init__(self, mesh, node, workload):
        super().__init__(mesh, mesh.kubelet.run_pod("istio-system", f"ztunnel-{node}", node, account="ztunnel"))
        mesh.kubelet.mount(self.pod, "var/run/secrets/istio", "configmaps", "istio-ca-root-cert")
        self.workload = mesh.kubelet.run_pod("demo", workload, node, ambient=True)
        self._cni = mesh.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._cni.bind(str(self.pod.folder / "cni.sock"))
        self._cni.listen()
        self._cni.settimeout(120)
        mesh.enter_context(_Greeter(self.workload))

    def start(self, ca_address, ttl="24h", env=None, wait=True):
        self.mesh.wait_for_roots(self.pod)
        settings = {
            "CA_ADDRESS": ca_address,
            "XDS_ADDRESS": ISTIOD,
            "SECRET_TTL": ttl,
            "NODE_NAME": self.pod.node,
            "SERVICE_ACCOUNT": "ztunnel",
            "INPOD_UDS": self._cni.getsockname(),
            "IPV6_ENABLED": "false",
            "ISTIO_META_DNS_CAPTURE": "false",
            "CONNECTION_TERMINATION_DEADLINE": "1s",
            # No firewall rules redirect the pod's traffic, so it enters by SOCKS and leaves from the pod's address.
            "UNSTABLE_ENABLE_SOCKS5": "true",
            "ENABLE_ORIG_SRC": "false",
            # A pooled tunnel would hide a handshake that fails.
            "POOL_MAX_STREAMS_PER_CONNECTION": "1",
            "POOL_UNUSED_RELEASE_TIMEOUT": "1ms",
        }
        self._launch(["proxy", "ztunnel"], settings | (env or {}))
        self._hand_over_workload()
        self.process.wait_until(lambda: self.pod.host.get(15021, "/healthz/ready"), "ztunnel to be ready")
        if wait:
            self.process.wait_until(self.leaf, "ztunnel to get its pod's certificate")
        return self

    def leaf(self):
        """The certificate that it holds for its pod, if any."""
        return next(iter(self._held("certChain")), None)

    def roots(self):
        return self._held("rootCerts")

    def knows(self, pod):
        return any(pod.host.address in workload["workloadIps"] for workload in self._dump()["workloads"])

    def mutual_tls_connections(self, source):
        """How many it has let in from that pod's identity."""
        labels = {"reporter": "destination", "connection_security_policy": "mutual_tls"}
        name = "istio_tcp_connections_opened_total"
        return self._sample(15020, "/metrics", name, source_principal=source.identity, **labels)

    def connections_accepted(self):
        """By the kernel's count in its pod: from tunnels, by the application, and by SOCKS."""
        with self.workload.host.entered(), Path("/proc/thread-self/net/snmp").open() as table:
            names, values = (line.split() for line in table if line.startswith("Tcp:"))
        return int(values[names.index("PassiveOpens")])

    def _dump(self):
        return json.loads(self.pod.host.get(15000, "/config_dump"))

    def _held(self, field):
        entries = [entry for entry in self._dump()["certificates"] if entry["identity"] == self.workload.identity]
        return [x509.load_pem_x509_certificate(base64.b64decode(c["pem"])) for entry in entries for c in entry[field]]

    def _hand_over_workload(self):
        """Does what Istio's CNI agent does: passes the pod's network namespace, then ends the snapshot."""
        connection = self.mesh.enter_context(self._cni.accept()[0])
        connection.settimeout(120)
        connection.recv(1024)
        name, namespace = self.workload.name.encode(), self.workload.namespace.encode()
        about = _field(1, name) + _field(2, namespace) + _field(3, name)
        success = _field(1, b"")
        with self.workload.host.path.open() as network:
            socket.send_fds(connection, [_field(1, _field(1, name) + _field(2, about))], [network.fileno()])
        assert connection.recv(1024) == success
        connection.send(_field(3, b""))
        assert connection.recv(1024) == success


class Tunnel:
    """client's pod -> its ztunnel -> mutual TLS -> the other ztunnel -> server's pod."""

    def __init__(self, client, server):
        self._client, self._server = client, server

    def ready(self):
        for one, other in (self._client, self._server), (self._server, self._client):
            one.process.wait_until(lambda one=one, other=other: one.knows(other.workload), "xDS to name the peer")
        return self

    def connect(self):
        """Returns the leaves that the ends held. Raises ConnectionError if the server's pod does not answer."""
        held = Handshake(self._client.leaf(), self._server.leaf())
        target = self._server.workload
        with self._client.workload.host.socket() as connection, connection.makefile("rb") as replies:
            connection.settimeout(30)
            connection.connect(("127.0.0.1", _SOCKS_PORT))
            connection.sendall(b"\x05\x01\x00")
            replies.read(2)
            connection.sendall(b"\x05\x01\x00\x01" + socket.inet_aton(target.host.address) + _APP_PORT.to_bytes(2))
            replies.read(10)
            if (greeting := replies.readline()) != f"{target.name}\n".encode():
                raise ConnectionError(f"{target.name} answered {greeting!r}")
        return held

    def connects(self):
        try:
            return self.connect()
        except ConnectionError:
            return None


class _Greeter:
    """The application in a pod: it says the pod's name to whoever connects."""

    def __init__(self, pod):
        self._greeting = f"{pod.name}\n".encode()
        self._listener = pod.host.socket()
        self._listener.bind((pod.host.address, _APP_PORT))
        self._listener.listen()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection:
                    connection.sendall(self._greeting)

    def __enter__(self):
        self._thread.start()

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()


def _field(number, value):
    """A protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value
