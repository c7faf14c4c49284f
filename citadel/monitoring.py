"""`/ready`, `/healthz` and `/metrics`, served from threads so that they answer however busy the event loop is."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from citadel.addresses import Address
from citadel.errors import CitadelError

# A busy loop still comes round many times a second. One that has not for this long has failed every call in progress.
STUCK_SECONDS = 10
_BEAT_SECONDS = 1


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
        timeout = 5

        def do_GET(self) -> None:
            status, body = page(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *args: object) -> None:
            """Probes are not worth a log line."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

    try:
        server = Server((address.host, address.port), Handler)
    except OSError as error:
        raise CitadelError(f"cannot listen on {address}: {error.strerror}; choose another --monitoring") from error
    with server, closing(_Heartbeat()) as heartbeat:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield Address(address.host, server.server_address[1])
        finally:
            server.shutdown()
