"""The sandbox leads nowhere, changes nothing of the machine's, and leaves nothing behind."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.machine import REPOSITORY
from tests.testbed.process import wait_for

_OWNER = """
import pathlib, signal, sys
from tests.cluster.sandbox import open_sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
with open_sandbox(pathlib.Path(sys.argv[1])) as sandbox:
    sandbox.start("sleep", "600")
    sandbox.run("mkdir", "/sys/fs/cgroup/memory/pod")
    print(sandbox.pid, sandbox.scratch, flush=True)
    sys.stdin.readline()
    raise RuntimeError("a test has failed")
"""


@pytest.mark.parametrize("ending", ["failure", "SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_is_left_however_the_run_ends(ending, tmp_path):
    command = [sys.executable, "-c", _OWNER, tmp_path]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        pid, scratch = owner.stdout.readline().split()
        made = [Path(path) for path in (f"/proc/{pid}", scratch, *Path(scratch, "cgroups").read_text().split())]
        assert all(path.exists() for path in made)
        if ending != "failure":
            owner.send_signal(signal.Signals[ending])
            owner.wait(60)
    wait_for(lambda: not any(path.exists() for path in made), "the sandbox to go")
    assert scratch not in Path("/proc/self/mounts").read_text()


def test_the_node_has_routes_only_to_itself_its_services_and_its_pods(sandbox):
    routes = json.loads(sandbox.run("ip", "-json", "route"))
    assert {route["dst"] for route in routes} - {"10.244.0.0/24"} == {"10.200.0.0/24", "10.96.0.0/24"}


def test_the_kernel_settings_that_a_kubelet_wants_are_not_the_machines(sandbox):
    def file_system(name):
        return sandbox.run("findmnt", "--noheadings", "--output=FSTYPE,VFS-OPTIONS", "--target", f"/proc/sys/{name}")

    for name in ("vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops"):
        assert file_system(name).split()[0] == "tmpfs"
    for name in ("vm/swappiness", "kernel/pid_max", "fs/file-max"):
        assert file_system(name).split()[1].startswith("ro,")


def test_a_machine_that_lacks_programs_is_told_which(tmp_path):
    check = [sys.executable, REPOSITORY / "tests/cluster/machine.py"]
    result = subprocess.run(check, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert {"- ip: install iproute2", "- micromamba or conda, to download Kubernetes"} <= set(result.stderr.split("\n"))
