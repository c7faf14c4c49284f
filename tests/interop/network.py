"""A private network of Linux namespaces. Nothing in it has a route to anywhere else."""

import ctypes
import itertools
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.testbed.process import Process

HUB_ADDRESS = "10.77.0.1"
ISTIOD_ADDRESS = "10.77.0.2"
CITADEL_ADDRESSES = ("10.77.0.3", "10.77.0.4")
CITADEL_NAME = "citadel.istio-system.svc"
ISTIOD_NAME = "istiod.istio-system.svc"

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)
_OWN_NAMES = 'mount --bind "$0/hosts" /etc/hosts && mount --bind "$0/resolv.conf" /etc/resolv.conf && exec "$@"'


@dataclass(frozen=True)
class Host:
    """One namespace with one address: the network of a pod."""

    namespace: str
    address: str
    resolver_folder: Path

    @property
    def path(self):
        return Path("/run/netns", self.namespace)

    @contextmanager
    def entered(self):
        """Moves the calling thread in. Sockets, threads and processes that it makes there stay there."""
        with Path("/proc/thread-self/ns/net").open() as outside, self.path.open() as inside:
            _set_namespace(inside)
            try:
                yield
            finally:
                _set_namespace(outside)

    def socket(self):
        with self.entered():
            return socket.socket()

    def get(self, port, path):
        """The page at a loopback port, or "" unless the status is 200."""
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        try:
            with self.entered():
                connection.request("GET", path)
            reply = connection.getresponse()
            return (reply.read().decode() or "ok") if reply.status == 200 else ""
        except (OSError, HTTPException):
            return ""
        finally:
            connection.close()

    def start(self, command, log, folder, env):
        """The program inherits no variable, and resolves only this network's names."""
        # Without CLOUD_PLATFORM, pilot-agent probes the metadata addresses of three clouds.
        env = {**env, "PATH": os.environ["PATH"], "HOME": folder, "RESOLV_MULTI": "on", "CLOUD_PLATFORM": "none"}
        inside = ["ip", "netns", "exec", self.namespace, "unshare", "--mount"]
        inside += ["sh", "-c", _OWN_NAMES, self.resolver_folder]
        return Process([*inside, "env", "-i", *(f"{k}={v}" for k, v in env.items()), *command], log, cwd=folder)


class Network(ExitStack):
    """Hosts on one bridge. Inside the `with` block, the test itself runs on the bridge's host, at HUB_ADDRESS."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._prefix = f"citadel-{secrets.token_hex(3)}"
        self._addresses = (f"10.77.0.{number}" for number in itertools.count(10))
        names = {"127.0.0.1": "localhost", ISTIOD_ADDRESS: ISTIOD_NAME} | dict.fromkeys(CITADEL_ADDRESSES, CITADEL_NAME)
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for address, name in names.items()))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    def __enter__(self):
        try:
            self._hub = self._new_host(HUB_ADDRESS)
            _ip(self._hub, "link add name hub type bridge")
            # A bridge otherwise takes its lowest port's address, which would change as hosts are added.
            _ip(self._hub, "link set dev hub address 02:00:00:00:00:01 up")
            for address in HUB_ADDRESS, *CITADEL_ADDRESSES:
                _ip(self._hub, f"address add {address}/24 dev hub")
            self.enter_context(self._hub.entered())
        except BaseException:
            self.close()
            raise
        return self

    def add_host(self, address=None):
        host = self._new_host(address or next(self._addresses))
        port = f"port{host.address.rpartition('.')[2]}"
        _ip(self._hub, f"link add name {port} type veth peer name eth0 netns {host.namespace}")
        _ip(self._hub, f"link set dev {port} master hub up")
        _ip(host, f"address add {host.address}/24 dev eth0")
        _ip(host, "link set dev eth0 up")
        return host

    def _new_host(self, address):
        host = Host(f"{self._prefix}-{address}", address, self._folder)
        subprocess.run(["ip", "netns", "add", host.namespace], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        _ip(host, "link set dev lo up")
        return host


def _ip(host, command):
    subprocess.run(["ip", "-n", host.namespace, *command.split()], check=True)


def _set_namespace(file):
    if _LIBC.setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
