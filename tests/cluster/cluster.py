"""What the tests ask of a running cluster, through kubectl and Helm."""

import json
from dataclasses import dataclass

from tests.cluster.sandbox import Sandbox
from tests.testbed.process import wait_for

SYSTEM = "istio-system"
CITADEL_PODS = "app.kubernetes.io/name=citadel"
_BUILT_IN = {"default", "kube-node-lease", "kube-public", "kube-system"}


@dataclass(frozen=True)
class Cluster:
    """The cluster in a sandbox."""

    sandbox: Sandbox

    def kubectl(self, *arguments, stdin=""):
        return self.sandbox.run("kubectl", *arguments, stdin=stdin)

    def items(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]

    def names(self, *arguments):
        return {item["metadata"]["name"] for item in self.items(*arguments)}

    def replicas(self):
        """Returns the names of Citadel's pods, with those that are stopping."""
        return self.names("pods", "-n", SYSTEM, "-l", CITADEL_PODS)

    def image(self):
        """Returns the one image that Citadel's pods run."""
        (image,) = {
            pod["spec"]["containers"][0]["image"] for pod in self.items("pods", "-n", SYSTEM, "-l", CITADEL_PODS)
        }
        return image

    def settle(self):
        """Waits until every rollout has finished, and the pods that it replaced have gone."""
        for each in self.items("deployments,daemonsets", "--all-namespaces"):
            namespace, name = each["metadata"]["namespace"], each["metadata"]["name"]
            self.kubectl("rollout", "status", "-n", namespace, f"{each['kind']}/{name}", "--timeout=180s")

        def settled():
            return not any("deletionTimestamp" in pod["metadata"] for pod in self.items("pods", "--all-namespaces"))

        wait_for(settled, "the old pods to go", timeout=120, interval=1)

    def citadel(self, *arguments):
        return self.kubectl("exec", "-n", SYSTEM, "deploy/citadel", "--", "citadel", *arguments)

    def status(self):
        return json.loads(self.citadel("root", "status", "--output=json"))

    def finish_rotation(self):
        """Waits until only one epoch is live, and returns the status."""

        def finished():
            status = self.status()
            return status["phase"] == "steady" and len(status["epochs"]) == 1 and status

        return wait_for(finished, "the rotation to finish", timeout=300, interval=5)

    def describe(self):
        """Returns what helps to explain a failure."""
        script = f"""
            kubectl get pods --all-namespaces --output=wide
            kubectl get events --all-namespaces --field-selector=type=Warning
            for pod in $(kubectl get pods -n {SYSTEM} --output=name); do
                kubectl logs -n {SYSTEM} --prefix --tail=20 $pod
            done
        """
        return self.sandbox.attempt("bash", "-c", script, timeout=60).stdout

    def empty(self):
        """Removes all that a test installed, and all that would show the next one an existing mesh."""
        added = self.names("namespaces") - _BUILT_IN
        # Istio's CNI plugin must still be there to take down the pods that use it.
        if workloads := added - {SYSTEM}:
            self.kubectl("delete", "namespace", *workloads)
        if releases := self.sandbox.run("helm", "list", "-n", SYSTEM, "--short").split():
            self.sandbox.run("helm", "uninstall", "-n", SYSTEM, *releases)
        self.kubectl("delete", "namespace", SYSTEM, "--ignore-not-found")
        self.kubectl("delete", "configmaps", "--all-namespaces", "--field-selector=metadata.name=istio-ca-root-cert")
