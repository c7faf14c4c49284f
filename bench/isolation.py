"""A network namespace with nothing in it but loopback."""

import ctypes
import os
import subprocess
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_NAMESPACE = Path("/proc/thread-self/ns/net")
_STARTED_IN = _NAMESPACE.readlink()


def isolate():
    """Moves this process in, and so all that it starts from now on. Call it before there are threads."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)):
        raise SystemExit(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}): run this as root")
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)
    subprocess.run(["ip", "link", "set", "dev", "lo", "up"], check=True)


def is_isolated():
    return _NAMESPACE.readlink() != _STARTED_IN
