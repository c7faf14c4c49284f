"""What a running process has used, from Linux's /proc, and a limit on that."""

import os
import re
import signal
import threading
import time
from contextlib import contextmanager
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


@contextmanager
def held_to(cores, pid):
    """Stops a process whenever it has used its share of CPU, as a container's limit does, and needs no cgroup."""
    done = threading.Event()

    def hold():
        allowed, last = cpu_seconds(pid), time.monotonic()
        while not done.wait(0.01):
            used, now = cpu_seconds(pid), time.monotonic()
            # Time that it leaves unused is not saved up for more than a tenth of a second.
            allowed, last = min(allowed + cores * (now - last), used + cores / 10), now
            if used > allowed:
                os.kill(pid, signal.SIGSTOP)
                time.sleep((used - allowed) / cores + 0.05)
                os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
