"""A real pilot-agent.

Istio's bootstrap needs Istio's build of Envoy. So the Envoy that pilot-agent starts gets a small bootstrap of ours,
which only follows istiod through the agent's xDS proxy. Traffic goes through another Envoy, on the agent's SDS socket.
"""

import json

from tests.interop.programs import ISTIOD, Program
from tests.testbed.process import tool

_ENDPOINTS = "outbound|443||kubernetes.default.svc.cluster.local"


class Sidecar(Program):
    variable = "CITADEL_TEST_PILOT_AGENT"

    def __init__(self, mesh, name):
        super().__init__(mesh, mesh.kubelet.run_pod("demo", name))
        mesh.kubelet.mount(self.pod, "var/run/secrets/istio", "configmaps", "istio-ca-root-cert")
        self.socket = self.pod.folder / "var/run/secrets/workload-spiffe-uds/socket"
        self.socket.parent.mkdir()
        (self.pod.folder / "etc/istio/proxy").mkdir(parents=True)
        (self.pod.folder / "bootstrap.json").write_text(json.dumps(_bootstrap(self.pod)))

    def start(self, ca_address, ttl="24h", env=None):
        self.mesh.wait_for_roots(self.pod)
        config = {
            "discoveryAddress": ISTIOD,
            "binaryPath": tool("envoy", "run `make setup`"),
            "customConfigFile": "bootstrap.json",
            "concurrency": 1,
            "terminationDrainDuration": "0.1s",
        }
        settings = {"CA_ADDR": ca_address, "SECRET_TTL": ttl, "PROXY_CONFIG": json.dumps(config)}
        settings |= {"SERVICE_ACCOUNT": self.pod.name, "ISTIO_META_CLUSTER_ID": "Kubernetes"}
        # pilot-agent finds its other files from its working folder, but the CRLs by an absolute path.
        self._launch(["proxy", "sidecar"], settings | (env or {}), self.pod.with_secrets)
        self.process.wait_until(lambda: self.pod.host.get(15000, "/stats"), "pilot-agent to start Envoy")
        return self

    def metric(self, name):
        return self._sample(15020, "/stats/prometheus", f"istio_agent_{name}")

    def xds_updates(self):
        """How many replies its Envoy has accepted from istiod."""
        page = self.pod.host.get(15000, "/stats?filter=^cluster.probe.update_success$")
        return int(page.partition(": ")[2] or 0)

    def wait_for_xds(self, beyond=0):
        self.process.wait_until(lambda: self.xds_updates() > beyond, "Envoy to hear from istiod")


def _bootstrap(pod):
    options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    http2 = {"@type": f"type.googleapis.com/{options}", "explicit_http_config": {"http2_protocol_options": {}}}
    endpoint = {"endpoint": {"address": {"pipe": {"path": "./etc/istio/proxy/XDS"}}}}
    agent = {
        "name": "agent",
        "load_assignment": {"cluster_name": "agent", "endpoints": [{"lb_endpoints": [endpoint]}]},
        "typed_extension_protocol_options": {options: http2},
    }
    source = {"service_name": _ENDPOINTS, "eds_config": {"ads": {}, "resource_api_version": "V3"}}
    services = [{"envoy_grpc": {"cluster_name": "agent"}}]
    return {
        "node": {
            "id": f"sidecar~{pod.host.address}~{pod.name}.{pod.namespace}~{pod.namespace}.svc.cluster.local",
            "cluster": pod.name,
            "metadata": {"NAMESPACE": pod.namespace, "SERVICE_ACCOUNT": pod.name, "CLUSTER_ID": "Kubernetes"},
        },
        "admin": {"address": {"socket_address": {"address": "127.0.0.1", "port_value": 15000}}},
        "dynamic_resources": {
            "ads_config": {"api_type": "GRPC", "transport_api_version": "V3", "grpc_services": services}
        },
        "static_resources": {"clusters": [agent, {"name": "probe", "type": "EDS", "eds_cluster_config": source}]},
    }
