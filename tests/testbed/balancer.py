"""Stands in for a Kubernetes Service: each new TCP connection goes to a replica that accepts it."""

import itertools
import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.testbed.process import free_port


class Balancer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, addresses):
        self.backends, self.turn = [address.split(":") for address in addresses], itertools.count()
        super().__init__(("127.0.0.1", free_port()), _Relay)
        self.address = "{}:{}".format(*self.server_address)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Relay(BaseRequestHandler):
    def handle(self):
        backends = self.server.backends
        first = next(self.server.turn) % len(backends)
        for address in backends[first:] + backends[:first]:
            try:
                backend = socket.create_connection(address)
            except OSError:
                continue
            other = {backend: self.request, self.request: backend}
            with backend, suppress(OSError):
                while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                    other[source].sendall(data)
            return
