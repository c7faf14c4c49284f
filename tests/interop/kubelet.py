"""The part of a kubelet that matters to a CA: running pods' status, tokens, and volumes that follow their objects."""

import base64
import itertools
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.interop.network import Host
from tests.testbed.repeating import Repeating


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    node: str
    host: Host
    folder: Path
    """Stands for the container's root: Istio's programs look for their files under the working folder."""

    @property
    def identity(self):
        return f"spiffe://cluster.local/ns/{self.namespace}/sa/{self.name}"

    @property
    def token_file(self):
        return self.folder / "var/run/secrets/tokens/istio-token"

    @property
    def root_file(self):
        return self.folder / "var/run/secrets/istio/root-cert.pem"

    @property
    def with_secrets(self):
        """Goes before a command, which then sees the pod's /var/run/secrets in a mount namespace of its own."""
        script = 'mount -t tmpfs tmpfs /run && ln -s "$0/var/run/secrets" /run/secrets && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, self.folder]


class Kubelet(Repeating):
    def __init__(self, cluster, network, folder):
        super().__init__(self.sync, 0.5)
        self._cluster, self._network, self._folder = cluster, network, folder
        self._volumes = {}
        self._versions = itertools.count()
        self._lock = threading.Lock()

    def run_pod(self, namespace, name, node="node-a", *, account=None, address=None, ambient=False):
        """Its account has the pod's name unless another is given."""
        cluster, account = self._cluster, account or name
        pod = Pod(namespace, name, node, self._network.add_host(address), self._folder / name)
        cluster.create_node(node)
        token = cluster.pod_token(namespace, name, account=account, node=node)
        pod.token_file.parent.mkdir(parents=True)
        pod.token_file.write_text(token)
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        if ambient:
            cluster.request("PATCH", path, {"metadata": {"annotations": {"ambient.istio.io/redirection": "enabled"}}})
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        status |= {"podIP": pod.host.address, "podIPs": [{"ip": pod.host.address}]}
        cluster.request("PATCH", f"{path}/status", {"status": status})
        return pod

    def mount(self, pod, where, kind, name):
        """Mounts one of the "configmaps" or "secrets". The folder is empty while there is no such object."""
        folder = pod.folder / where
        folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._volumes[folder] = f"/api/v1/namespaces/{pod.namespace}/{kind}/{name}"
        self.sync()

    def sync(self):
        with self._lock:
            contents = {path: self._files(path) for path in set(self._volumes.values())}
            for folder, path in self._volumes.items():
                self._project(folder, contents[path])

    def _files(self, path):
        data = (self._cluster.get(path) or {}).get("data", {})
        return {key: base64.b64decode(text) if "/secrets/" in path else text.encode() for key, text in data.items()}

    def _project(self, folder, files):
        """All files change at once, by a rename of the link `..data`, as in a real volume."""
        present = {file.name: file.read_bytes() for file in folder.glob("..data/*")}
        if files == present:
            return
        version = folder / f"..{next(self._versions)}"
        version.mkdir()
        for name, content in files.items():
            (version / name).write_bytes(content)
        (folder / "..data_tmp").symlink_to(version.name)
        (folder / "..data_tmp").replace(folder / "..data")
        for name in files.keys() - present.keys():
            (folder / name).symlink_to(f"..data/{name}")
        for name in present.keys() - files.keys():
            (folder / name).unlink()
