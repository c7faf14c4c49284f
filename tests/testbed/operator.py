"""Someone who follows the guides on a real API server, with Helm and kubectl. The test is the kubelet."""

import os
import shlex
from pathlib import Path

from tests.testbed.chart import CHART, ChartPod, helm
from tests.testbed.guide import follow, shows
from tests.testbed.kube import unique
from tests.testbed.mesh import certificates
from tests.testbed.process import REPOSITORY, tool, wait_for
from tests.testbed.vault import OFFLINE

IN_THE_POD = "kubectl exec -n istio-system deploy/citadel -- citadel "


class Operator:
    """They have the chart installed, in a namespace that stands for istio-system."""

    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder, self.pod = cluster, namespace, folder, None
        (folder / "charts").symlink_to(REPOSITORY / "charts")
        path = os.pathsep.join([*(str(Path(tool(name)).parent) for name in ("helm", "kubectl")), os.environ["PATH"]])
        self.env = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(cluster.kubeconfig()), **OFFLINE}
        self.values = {"mesh": {"rootConfigMap": unique("roots")}, "publish": {"namespaceSelector": unique("none")}}
        self._exports = []
        helm("install", "citadel", CHART, "-n", namespace, "--kubeconfig", self.env["KUBECONFIG"], values=self.values)

    def roll_out(self):
        self.stop()
        self.pod = ChartPod(self.cluster, self.namespace, self.folder).start()

    def stop(self):
        if self.pod:
            self.pod.process.stop()

    def follow(self, block, shown=""):
        """Returns what the commands print, on one line."""
        printed = " ".join(" ".join(map(self._run, block.replace("\\\n", "").splitlines())).split())
        assert shows(printed, shown), f"{shown}\nis not in\n{printed}"
        return printed

    def _run(self, command):
        if command == f"{IN_THE_POD}doctor":
            return wait_for(self._clean_bill, "doctor to pass")
        if command.startswith(IN_THE_POD):
            return self.pod.run(*shlex.split(command.removeprefix(IN_THE_POD))).stdout
        command = command.replace("istio-system", self.namespace)
        if command.startswith("kubectl delete deployment"):
            self.stop()
            command = command.replace("--cascade=foreground", "")  # No controller would end that wait.
        elif command.startswith("helm rollback"):
            command = command.replace("--wait", "")
        printed = follow("\n".join([*self._exports, command]), self.folder, self.env)
        if command.startswith("export "):
            self._exports.append(command)
        if command.startswith(("helm upgrade", "helm rollback")):
            self.roll_out()
            wait_for(self._has_published, "the new pod to publish")
        return printed

    def _clean_bill(self):
        """For a moment after the signer has changed, istiod-tls is still from the last one."""
        result = self.pod.run("doctor", check=False)
        print(result.stdout, result.stderr)
        return result.returncode == 0 and result.stdout

    def _has_published(self):
        return self.pod.metric("citadel_publish_leader") and self.cluster.secret(self.namespace, "istiod-tls")

    def roots(self):
        return certificates(self.pod.bundle())
