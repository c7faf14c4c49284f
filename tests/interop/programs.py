"""What Istio's three programs have in common."""

import os
from pathlib import Path

import pytest

from tests.interop.network import CITADEL_NAME, ISTIOD_NAME
from tests.testbed.process import metric

ISTIOD = f"{ISTIOD_NAME}:15012"
CITADEL = f"{CITADEL_NAME}:15012"


def needs(*programs):
    """Marks a test as one that skips unless each program's variable is set."""
    unset = [program.variable for program in programs if not os.environ.get(program.variable)]
    return pytest.mark.skipif(bool(unset), reason=f"set {' and '.join(unset)}: see docs/reference/compatibility.md")


class Program:
    """The container of a pod. Starting it again replaces the running process, as a rollout would."""

    variable = None

    def __init__(self, mesh, pod):
        self.mesh, self.pod = mesh, pod
        self.process = None
        mesh.callback(self.stop)

    def stop(self):
        if self.process:
            self.process.stop()

    def _sample(self, port, path, name, **labels):
        """Zero if it is absent: Istio's counters appear when they first rise."""
        page = self.pod.host.get(port, path)
        assert page, f"{self.pod.name} serves no metrics"
        # Given the TYPE lines, the parser would add `_total` to the names of counters.
        lines = [line for line in page.splitlines(keepends=True) if line.startswith(name)]
        return metric("".join(lines), name, **labels) or 0

    def _launch(self, arguments, env, prefix=()):
        self.stop()
        self.mesh.kubelet.sync()
        pod, program = self.pod, Path(os.environ[self.variable]).resolve()
        env = {"POD_NAME": pod.name, "POD_NAMESPACE": pod.namespace, "INSTANCE_IP": pod.host.address, **env}
        command = [*prefix, program, *arguments]
        self.process = pod.host.start(command, self.mesh.logs / f"{pod.name}.log", pod.folder, env)
