"""A corner of a test cluster in which a CA may publish without touching other tests' namespaces."""

from cryptography import x509

from tests.testbed.ca import Ca
from tests.testbed.kube import unique


class Mesh:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.name = unique("mesh")
        self.roots_name, self.crl_name = f"{self.name}-roots", f"{self.name}-crl"
        self.system = cluster.create_namespace()
        self.state = f"secret://{self.system}/citadel-state"
        self.env = {
            "CITADEL_ISTIO_NAMESPACE": self.system,
            "CITADEL_NAMESPACE_SELECTOR": f"mesh={self.name}",
            "PILOT_CA_CERT_CONFIGMAP": self.roots_name,
            "PILOT_CRL_CONFIGMAP": self.crl_name,
        }

    def ca(self, *flags, env=None, kubeconfig=None, wait=True):
        kubeconfig, env = kubeconfig or self.cluster.kubeconfig(), self.env | (env or {})
        return Ca(self.folder, "--publish", *flags, state=self.state, kubeconfig=kubeconfig, env=env, wait=wait)

    def add_namespace(self):
        return self.cluster.create_namespace(labels={"mesh": self.name})

    def add_closed_namespace(self):
        """Adds one in which the API server refuses to create any ConfigMap, as its quota has no room."""
        namespace, limit = self.cluster.create_namespace(), {"count/configmaps": "0"}
        quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
        self.cluster.request("POST", quotas, {"metadata": {"name": "full"}, "spec": {"hard": limit}})
        self.cluster.request("PATCH", f"{quotas}/full/status", {"status": {"hard": limit, "used": limit}})
        self.cluster.request("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": {"mesh": self.name}}})
        return namespace

    def add_revision(self, revision):
        service = {
            "metadata": {"name": f"istiod-{revision}", "labels": {"app": "istiod"}},
            "spec": {"clusterIP": "None", "ports": [{"port": 15012}]},
        }
        self.cluster.request("POST", f"/api/v1/namespaces/{self.system}/services", service)

    def path(self, namespace, name=None):
        return f"/api/v1/namespaces/{namespace}/configmaps/{name or self.roots_name}"

    def roots(self, namespace):
        """The certificates that pods there are given, or None without a ConfigMap."""
        found = self.cluster.get(self.path(namespace))
        return found and certificates(found["data"]["root-cert.pem"].encode())

    def set_roots(self, namespace, pem, **more):
        self.cluster.request("PATCH", self.path(namespace), {"data": {"root-cert.pem": pem.decode()}, **more})

    def crl(self, namespace):
        found = self.cluster.get(self.path(namespace, self.crl_name))
        return found and found["data"]["ca-crl.pem"].encode()

    @property
    def istiod_tls_path(self):
        return f"/api/v1/namespaces/{self.system}/secrets/istiod-tls"

    def istiod_tls(self):
        return self.cluster.secret(self.system, "istiod-tls")


def certificates(pem):
    return x509.load_pem_x509_certificates(pem) if pem else []


def istio_pod(name, container, env, *, app=None, account="default", audience="istio-ca"):
    """What Citadel reads of the pods that Istio's charts and injector make."""
    token = {"serviceAccountToken": {"audience": audience, "path": "istio-token"}}
    variables = [{"name": key, "value": value} for key, value in env.items()]
    return {
        "metadata": {"name": name, "labels": {"app": app or name}},
        "spec": {
            "serviceAccountName": account,
            "nodeName": "node-1",
            "containers": [{"name": container, "image": "istio", "env": variables}],
            "volumes": [{"name": "istio-token", "projected": {"sources": [token]}}],
        },
    }


def add_pod(cluster, namespace, pod):
    cluster.create_account(namespace, pod["spec"]["serviceAccountName"])
    cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
