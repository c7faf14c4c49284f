"""What the cluster needs of this machine. As a program, it names what is lacking before anything is downloaded."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
DOWNLOADS = REPOSITORY / ".cluster"
RELEASE = "22a3823"
_PROGRAMS = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "ip": "iproute2",
    "git": "git",
    "wget": "wget",
    "go": "Go 1.26 or later",
}
_FREE_GIB = 8


def lacking():
    """Returns a sentence for each thing that is missing."""
    if sys.platform != "linux" or platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
        return ["Debian 12, whose packages it unpacks and runs"]
    found = [f"{name}: install {package}" for name, package in _PROGRAMS.items() if not shutil.which(name)]
    if not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        found.append("micromamba or conda, to download Kubernetes")
    if os.geteuid() != 0:
        found.append("root, to make namespaces and run containers")
    elif not _succeeds("unshare", "--net", "--mount", "--pid", "--cgroup", "--fork", "--mount-proc", "true"):
        found.append("the right to make namespaces: a container must be privileged")
    elif not os.access("/sys/fs/cgroup/memory/cgroup.procs", os.W_OK):
        found.append("cgroup v1, writable in /sys/fs/cgroup: it does not support v2")
    if not _succeeds("git", "-C", REPOSITORY, "cat-file", "-e", RELEASE):
        found.append(f"the release's commit, {RELEASE}: run `git fetch --unshallow`")
    if shutil.disk_usage(REPOSITORY).free < _FREE_GIB << 30:
        found.append(f"{_FREE_GIB} GiB of free disk")
    return found


def complaint(found):
    return "\n- ".join(["The cluster tests cannot run here. They need:", *found])


def _succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


if __name__ == "__main__":
    sys.exit(complaint(found) if (found := lacking()) else 0)
