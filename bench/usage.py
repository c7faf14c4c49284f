"""What a running process has used, from Linux's /proc."""

import os
import re
from pathlib import Path


def cpu_seconds(pid):
    """User and system time, of all its threads."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def heap_mib(pid):
    """Without the libraries' pages: a busy kernel evicts those, which would hide a leak."""
    return _status_mib(pid, "RssAnon")


def peak_mib(pid):
    return _status_mib(pid, "VmHWM")


def _status_mib(pid, name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
