"""A pod that keeps trying something, and the record of how each try went."""

import json
from pathlib import Path

import yaml

from tests.testbed.process import wait_for

HERE = Path(__file__).parent


class Stream:
    """The output of a pod that prints a JSON line for each try, with "error" in those that failed."""

    def __init__(self, cluster, namespace, pod):
        self._cluster, self._pod = cluster, ("-n", namespace, f"pod/{pod}")
        cluster.kubectl("wait", "--for=condition=Ready", "--timeout=120s", *self._pod)

    def results(self):
        lines = self._cluster.kubectl("logs", *self._pod).split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def advance(self, count=20):
        """Waits for `count` more successes, and returns the last."""
        start = len(self.results())

        def enough():
            return [result for result in self.results()[start:] if "error" not in result][count - 1 :]

        try:
            return wait_for(enough, f"{count} more successes", timeout=90, interval=1)[-1]
        except TimeoutError as error:
            raise TimeoutError(f"{error}; the last tries were {self.results()[-3:]}") from None

    def failures(self):
        """Returns every failure so far, having seen that the stream still flows."""
        self.advance()
        results = self.results()
        failed = [result for result in results if "error" in result]
        print(f"{len(failed)} of {len(results)} tries failed")
        return failed


def signing_calls(cluster):
    """Starts caller.py with the image that Citadel runs, in a namespace that has no roots yet."""
    image = cluster.image()
    *others, pod = yaml.safe_load_all((HERE / "manifests/caller.yaml").read_text())
    pod["spec"]["containers"][0] |= {"image": image, "args": [(HERE / "caller.py").read_text()]}
    cluster.kubectl("create", "--filename=-", stdin=yaml.safe_dump_all([*others, pod]))
    stream = Stream(cluster, "callers", "caller")
    stream.advance()
    return stream
