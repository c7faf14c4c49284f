"""A loopback HTTPS proxy that stands in front of a test API server and injects faults.

Each fault takes `method` and `path` to narrow it; `path` is a regular expression searched for in
the path and query. `times` ends a fault after that many requests, and `heal` ends them all.
"""

import contextlib
import http.client
import json
import re
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.testbed.process import free_port

HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "host"}


@dataclass
class Fault:
    kind: str
    value: float = 0
    method: str | None = None
    path: str = ""
    times: int | None = None
    skip: int = 0
    hits: int = 0
    body: dict | None = None
    retry_after: int | None = None
    after: float = 0
    replies: int = 0

    def covers(self, method, path):
        return self.method in (None, method) and re.search(self.path, path) is not None


class FaultProxy:
    """`requests` lists each (method, path) received, and `connections` counts those accepted."""

    def __init__(self, cluster, certificate_and_key=None):
        self.cluster = cluster
        self.port = free_port()
        self.requests = []
        self.connections = 0
        self._faults = []
        self._sockets = set()
        self._server = None
        self._changed = threading.Condition()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = [certificate_and_key] if certificate_and_key else [cluster.certificate_file, cluster.key_file]
        self._tls.load_cert_chain(*files)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.heal()

    @property
    def url(self):
        return f"https://{self.cluster.host}:{self.port}"

    def start(self):
        self._server = _Server(self)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """Refuse new connections and break the open ones, as a stopped API server does."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        self.break_connections()

    def break_connections(self):
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def hang(self, **where):
        """Hold requests, and the output of watches that are already open, until `heal`."""
        return self._add(Fault("hang", **where))

    def hold_reply(self, **where):
        """Let the API server answer, count that in `replies`, and hold the answer until `heal`."""
        return self._add(Fault("hold reply", **where))

    def truncate(self, **where):
        """Close the connection in the middle of the reply's body."""
        return self._add(Fault("truncate", **where))

    def answer(self, body, status=200, **where):
        """Answer with this JSON, `after` some seconds if given; the API server never sees the request."""
        return self._add(Fault("fail", status, body=body, **where))

    def delay(self, seconds, **where):
        return self._add(Fault("delay", seconds, **where))

    def fail(self, status, **where):
        """Answer with this status; the API server never sees the request."""
        return self._add(Fault("fail", status, **where))

    def cut(self, *, applied, **where):
        """Close the connection unanswered, after or before the API server gets the request."""
        return self._add(Fault("cut after" if applied else "cut before", **where))

    def heal(self):
        with self._changed:
            self._faults.clear()
            self._changed.notify_all()

    def count(self, method, path):
        return sum(m == method and bool(re.search(path, p)) for m, p in list(self.requests))

    def _add(self, fault):
        with self._changed:
            self._faults.append(fault)
        return fault

    def _take(self, method, path):
        with self._changed:
            self.requests.append((method, path))
            for fault in self._faults:
                if not fault.covers(method, path) or fault.hits == fault.times:
                    continue
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.hits += 1
                return fault
        return Fault("none")

    def _hold(self, method, path, taken):
        def hung():
            return any(
                f is taken or (f.times is None and not f.skip and f.covers(method, path))
                for f in self._faults
                if f.kind == "hang"
            )

        with self._changed:
            self._changed.wait_for(lambda: not hung())


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, proxy):
        self.proxy = proxy
        super().__init__((proxy.cluster.host, proxy.port), _Handler)

    def finish_request(self, request, client_address):
        proxy = self.proxy
        proxy.connections += 1
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            proxy._tls.wrap_socket(request, server_side=True) as connection,
        ):
            proxy._sockets.add(connection)
            try:
                super().finish_request(connection, client_address)
            finally:
                proxy._sockets.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.closing(self.server.proxy.cluster.connection(timeout=120)) as self.upstream:
            super().handle()

    def log_message(self, *_):
        pass

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy._take(self.command, self.path)
        proxy._hold(self.command, self.path, fault)
        if fault.kind == "fail":
            time.sleep(fault.after)
            self.refuse(fault)
            return
        if fault.kind == "delay":
            time.sleep(fault.value)
        if fault.kind != "cut before":
            headers = {k: v for k, v in self.headers.items() if k.lower() not in HOP_HEADERS}
            self.upstream.request(self.command, self.path, body or None, headers)
            response = self.upstream.getresponse()
        if fault.kind.startswith("cut"):
            self.close_connection = True
            return
        if fault.kind == "hold reply":
            with proxy._changed:
                fault.replies += 1
                proxy._changed.wait_for(lambda: all(each is not fault for each in proxy._faults))
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if fault.kind == "truncate":
            self.wfile.write(b"1\r\n%s\r\n" % response.read(1))
            self.close_connection = True
            return
        while True:
            chunk = response.read1(65536)
            proxy._hold(self.command, self.path, fault)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if not chunk:
                response.close()
                return

    def refuse(self, fault):
        status = int(fault.value)
        body = json.dumps(fault.body or {"kind": "Status", "code": status, "message": "injected fault"}).encode()
        self.send_response(status)
        if fault.retry_after:
            self.send_header("Retry-After", str(fault.retry_after))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay  # noqa: N815 - http.server's names
