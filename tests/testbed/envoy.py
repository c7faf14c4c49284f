"""Real Envoy, making mutual TLS connections from one agent's identity to another's.

with MutualTls(tmp_path, client_agent.socket, server_agent.socket) as mesh, Traffic(mesh.ready()) as traffic:
    wait_for(lambda: traffic.rotations >= 4, "four rotations")
assert traffic.failures == []
"""

import json
import ssl
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import unquote

from cryptography import x509

from citadel.durations import utc_now
from citadel.pki.spiffe import SpiffeId
from tests.testbed.process import Process, free_port, http_get, tool
from tests.testbed.repeating import Repeating

_TYPES = "type.googleapis.com/envoy.extensions"
_CLUSTER = "type.googleapis.com/envoy.config.cluster.v3.Cluster"
_HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"


def start_envoy(config, log, cwd=None, prefix=()):
    envoy = tool("envoy", "run `make setup`")
    command = [*prefix, envoy, "-c", config, "--concurrency", "1", "--disable-hot-restart", "-l", "warn"]
    return Process(command, log, cwd=cwd)


@dataclass(frozen=True)
class Handshake:
    """The leaf that each end showed the other."""

    client: x509.Certificate
    server: x509.Certificate


class MutualTls(ExitStack):
    """plain request -> client half -> a new connection with a full handshake -> server half.

    `mode` is "sotw", "delta", "ads" or "delta-ads". An Envoy has only one ADS server, so those take two Envoys.
    `names` are the secrets that both halves ask for. `prefix` goes before Envoy's command.
    """

    def __init__(self, folder, client_socket, server_socket, mode="sotw", names=("default", "ROOTCA"), prefix=()):
        super().__init__()
        self._folder = Path(tempfile.mkdtemp(prefix="envoy", dir=folder))
        self._ads, self._names, self._prefix = mode.endswith("ads"), names, prefix
        self._api = {"sotw": "GRPC", "ads": "GRPC", "delta": "DELTA_GRPC", "delta-ads": "DELTA_GRPC"}[mode]
        self.port, self._tls_port = free_port(), free_port()
        self.envoys, self._admins = [], []
        halves = [self._client_half(client_socket), self._server_half(server_socket)]
        for group in [halves[:1], halves[1:]] if self._ads else [halves]:
            self._start(group)

    def ready(self):
        """Waits until Envoy has its secrets. It makes no connection, so the first one still counts."""
        for envoy, admin in zip(self.envoys, self._admins, strict=True):
            envoy.wait_until(lambda admin=admin: http_get(f"{admin}/ready")[0] == 200, "Envoy to be ready")
        return self

    def connect(self):
        """Raises ConnectionError if the handshake fails."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", "/")
            reply = connection.getresponse()
            body = reply.read().decode()
        except (OSError, HTTPException) as error:
            raise ConnectionError(repr(error)) from error
        finally:
            connection.close()
        if reply.status != 200:
            raise ConnectionError(f"{reply.status} {body}")
        client, server = (
            x509.load_pem_x509_certificate(unquote(reply.headers[name]).encode()) for name in ("x-client", "x-server")
        )
        return Handshake(client, server)

    def connects(self):
        try:
            return self.connect()
        except ConnectionError:
            return None

    def admits(self, chain_and_key):
        """Whether the server half accepts a client that shows this file's certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.load_cert_chain(chain_and_key)
        with closing(HTTPSConnection("127.0.0.1", self._tls_port, timeout=30, context=context)) as connection:
            try:
                connection.request("GET", "/")
                return connection.getresponse().status == 200
            except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
                return False

    def counter(self, suffix):
        """The sum of Envoy's counters whose names end so, such as "update_rejected"."""
        lines = [line for admin in self._admins for line in http_get(f"{admin}/stats")[1].splitlines()]
        return sum(int(value) for name, _, value in (line.partition(": ") for line in lines) if name.endswith(suffix))

    def _start(self, halves):
        admin = free_port()
        listeners = [listener for listener, _ in halves]
        clusters = [cluster for _, clusters in halves for cluster in clusters]
        config = {"node": {"id": "test", "cluster": "test"}, "admin": {"address": _loopback(admin)}}
        if self._ads:
            # Envoy 1.40 crashes if a static cluster takes its secrets from ADS, so that one comes from a file.
            clusters, later = clusters[:1], [{"@type": _CLUSTER, **cluster} for cluster in clusters[1:]]
            cds = self._folder / f"{admin}-clusters.json"
            cds.write_text(json.dumps({"resources": later}))
            config["dynamic_resources"] = {
                "ads_config": self._source(clusters[0]["name"]),
                "cds_config": {"path_config_source": {"path": str(cds)}},
            }
        config["static_resources"] = {"listeners": listeners, "clusters": clusters}
        path = self._folder / f"{admin}.json"
        path.write_text(json.dumps(config))
        self.envoys.append(self.enter_context(start_envoy(path, path.with_suffix(".log"), prefix=self._prefix)))
        self._admins.append(f"http://127.0.0.1:{admin}")

    def _client_half(self, socket):
        server = _cluster("server", _loopback(self._tls_port), protocol="http_protocol_options")
        server["typed_extension_protocol_options"][_HTTP_OPTIONS]["common_http_protocol_options"] = {
            "max_requests_per_connection": 1
        }
        server["transport_socket"] = self._tls("Upstream", "client-agent", max_session_keys=0)
        route = {"route": {"cluster": "server"}, **_header("x-server", "%UPSTREAM_PEER_CERT%")}
        return _listener("client", self.port, route), [_agent_cluster("client-agent", socket), server]

    def _server_half(self, socket):
        tls = self._tls(
            "Downstream", "server-agent", require_client_certificate=True, disable_stateless_session_resumption=True
        )
        seen = _header("x-client", "%DOWNSTREAM_PEER_CERT%")
        listener = _listener("server", self._tls_port, {"direct_response": {"status": 200}, **seen})
        listener["filter_chains"][0]["transport_socket"] = tls
        return listener, [_agent_cluster("server-agent", socket)]

    def _tls(self, direction, agent, **settings):
        source = {"ads": {}} if self._ads else {"api_config_source": self._source(agent)}
        config = {"resource_api_version": "V3", "initial_fetch_timeout": "0s", **source}
        certificate, roots = ({"name": name, "sds_config": config} for name in self._names)
        common = {"tls_certificate_sds_secret_configs": [certificate], "validation_context_sds_secret_config": roots}
        context = {"@type": f"{_TYPES}.transport_sockets.tls.v3.{direction}TlsContext", "common_tls_context": common}
        return {"name": "envoy.transport_sockets.tls", "typed_config": context | settings}

    def _source(self, agent):
        services = [{"envoy_grpc": {"cluster_name": agent}}]
        return {"api_type": self._api, "transport_api_version": "V3", "grpc_services": services}


class Traffic(Repeating):
    """Connects again and again in the background, for as long as its `with` block lasts."""

    def __init__(self, mesh, interval=0.05):
        super().__init__(self._connect, interval)
        self._mesh = mesh
        self.successes = 0
        self.failures = []
        self.client_serials, self.server_serials, self.identities = set(), set(), set()

    @property
    def rotations(self):
        """How many times both ends have been seen to change their certificate."""
        return min(len(self.client_serials), len(self.server_serials)) - 1

    def _connect(self):
        try:
            handshake = self._mesh.connect()
        except Exception as error:
            self.failures.append(f"{utc_now():%H:%M:%S.%f} {error!r}")
            return
        self.client_serials.add(handshake.client.serial_number)
        self.server_serials.add(handshake.server.serial_number)
        self.identities.add((str(SpiffeId.of(handshake.client)), str(SpiffeId.of(handshake.server))))
        self.successes += 1


def _loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def _header(key, value):
    return {"response_headers_to_add": [{"header": {"key": key, "value": value}}]}


def _cluster(name, address, protocol):
    options = {"@type": f"type.googleapis.com/{_HTTP_OPTIONS}", "explicit_http_config": {protocol: {}}}
    return {
        "name": name,
        "connect_timeout": "20s",
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}],
        },
        "typed_extension_protocol_options": {_HTTP_OPTIONS: options},
    }


def _agent_cluster(name, socket):
    return _cluster(name, {"pipe": {"path": str(socket)}}, protocol="http2_protocol_options")


def _listener(name, port, route):
    host = {"name": name, "domains": ["*"], "routes": [{"match": {"prefix": "/"}, **route}]}
    router = {"name": "envoy.filters.http.router", "typed_config": {"@type": f"{_TYPES}.filters.http.router.v3.Router"}}
    manager = {
        "@type": f"{_TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": name,
        "route_config": {"virtual_hosts": [host], "validate_clusters": False},
        "http_filters": [router],
    }
    filters = [{"name": "envoy.filters.network.http_connection_manager", "typed_config": manager}]
    return {"name": name, "address": _loopback(port), "filter_chains": [{"filters": filters}]}
