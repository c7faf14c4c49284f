"""Replicas that share one state in a cluster."""

import base64
from contextlib import contextmanager, suppress
from http.client import HTTPException

from citadel.pki.certificates import certificates_pem
from citadel.trust.codec import decode
from tests.testbed.authorities import pem
from tests.testbed.ca import Ca
from tests.testbed.kube import RequestError
from tests.testbed.repeating import Repeating


class Site:
    """A namespace with its own state and its own name for the root ConfigMap, so that no other test's mesh is seen."""

    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder = cluster, namespace, folder
        self.secrets = f"/api/v1/namespaces/{namespace}/secrets"
        self.config_map = f"roots-{namespace}"

    def replica(self, *flags, proxy=None, **options):
        flags = ["--root-configmap", self.config_map, "--istio-namespace", self.namespace, *flags]
        kubeconfig = self.cluster.kubeconfig(proxy=proxy)
        return Ca(self.folder, *flags, state=f"secret://{self.namespace}/state", kubeconfig=kubeconfig, **options)

    def secret(self):
        return self.cluster.get(f"{self.secrets}/state")

    def state(self):
        secret = self.secret()
        return secret and decode(base64.b64decode(secret["data"]["state.json"]), "test")

    def put_secret(self, name, files, kind="Opaque"):
        data = {key: base64.b64encode(value).decode() for key, value in files.items()}
        if self.cluster.get(f"{self.secrets}/{name}"):
            self.cluster.request("PATCH", f"{self.secrets}/{name}", {"data": data})
        else:
            self.cluster.request("POST", self.secrets, {"metadata": {"name": name}, "type": kind, "data": data})

    def publish(self, *roots, namespace=None):
        body = {"metadata": {"name": self.config_map}, "data": {"root-cert.pem": pem(*roots).decode()}}
        self.cluster.request("POST", f"/api/v1/namespaces/{namespace or self.namespace}/configmaps", body)

    def token(self, name):
        return self.cluster.pod_token(self.namespace, name, account=name)

    @contextmanager
    def mounted_roots(self):
        """Does the kubelet's part: a file that follows the bundle."""
        path = self.folder / "roots.pem"

        def write():
            path.with_suffix(".new").write_bytes(certificates_pem(self.state().newest.config.bundle))
            path.with_suffix(".new").replace(path)

        def follow():
            with suppress(OSError, HTTPException, RequestError):
                write()

        write()
        with Repeating(follow, 0.5):
            yield path
