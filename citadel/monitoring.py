"""`/ready`, `/healthz` and `/metrics`, served from threads so that they answer however busy the event loop is."""

import asyncio
import io
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from citadel.addresses import Address
from citadel.crowd import crowded_out
from citadel.errors import CitadelError

# A busy loop still comes round many times a second. One that has not for this long has failed every call in progress.
STUCK_SECONDS = 10
_BEAT_SECONDS = 1
MAX_CONNECTIONS, MAX_REQUEST_BYTES, REQUEST_SECONDS = 32, 16 * 1024, 5


class _Heartbeat:
    """Shows other threads whether the running event loop still turns."""

    def __init__(self) -> None:
        self._beat()

    def _beat(self) -> None:
        self._last = time.monotonic()
        self._next = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def stuck(self) -> str | None:
        silence = time.monotonic() - self._last
        return f"the event loop has been stuck for {silence:.0f} s" if silence > STUCK_SECONDS else None

    def close(self) -> None:
        self._next.cancel()


class _Server(ThreadingTCPServer):
    """A thread for each connection. A new one always gets in, at the cost of the address that has most."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: Address, handler: type[BaseHTTPRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._open: dict[socket.socket, str] = {}
        self._changing = threading.Lock()
        # A dropped connection's thread may still be making its page.
        self._threads_left = threading.Semaphore(2 * MAX_CONNECTIONS)
        super().__init__((address.host, address.port), handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changing:
            self._open[request] = client_address[0]
            for dropped in crowded_out(((each, peer, 1) for each, peer in self._open.items()), MAX_CONNECTIONS):
                del self._open[dropped]
                with suppress(OSError):
                    dropped.shutdown(socket.SHUT_RDWR)
        self._threads_left.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._changing:
            self._open.pop(request, None)
        super().shutdown_request(request)
        self._threads_left.release()


def _read_request(connection: socket.socket) -> bytes:
    """Returns a request's line and headers, or nothing if they are too long. The library's limits are for each line."""
    deadline, head = time.monotonic() + REQUEST_SECONDS, b""
    while b"\n\r\n" not in head and b"\n\n" not in head:
        connection.settimeout(max(deadline - time.monotonic(), 0))
        if len(head) >= MAX_REQUEST_BYTES or not (more := connection.recv(MAX_REQUEST_BYTES - len(head))):
            return b""
        head += more
    connection.settimeout(REQUEST_SECONDS)
    return head


@contextmanager
def serve_monitoring(
    address: Address, registry: CollectorRegistry, unready: Callable[[], str | None]
) -> Iterator[Address]:
    """Yields the bound address. `unready` returns why the process is not ready, or None. It runs in another thread."""

    def page(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(registry)
        if path not in ("/ready", "/healthz"):
            return HTTPStatus.NOT_FOUND, b"try /ready, /healthz or /metrics\n"
        if reason := heartbeat.stuck() or (path == "/ready" and unready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n".encode()
        return HTTPStatus.OK, b"ok\n"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, body = page(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(OSError), self.rfile:
                self.rfile = io.BytesIO(_read_request(self.connection))
                super().handle()

        def log_message(self, *args: object) -> None:
            """Probes are not worth a log line."""

    try:
        server = _Server(address, Handler)
    except OSError as error:
        raise CitadelError(f"cannot listen on {address}: {error.strerror}; choose another --monitoring") from error
    with server, closing(_Heartbeat()) as heartbeat:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield Address(address.host, server.server_address[1])
        finally:
            server.shutdown()
