"""Just enough HTTP/2 to do what no gRPC client will: stay silent, or send a call's headers and nothing more."""

import socket
import ssl
from contextlib import ExitStack

from tests.testbed.ca import METHOD

DATA, HEADERS, SETTINGS, GOAWAY = 0, 1, 4, 7
_END_STREAM, _END_HEADERS, _ACK = 1, 4, 1


class Http2(ExitStack):
    """One connection to a `Ca`."""

    def __init__(self, ca):
        super().__init__()
        context = ssl.create_default_context(cadata=ca.first_bundle.decode())
        context.set_alpn_protocols(["h2"])
        host, port = ca.address.split(":")
        plain = socket.create_connection((host, port), 30)
        self._socket = self.enter_context(context.wrap_socket(plain, server_hostname=host))
        self._frames = self.enter_context(self._socket.makefile("rb"))
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(SETTINGS, 0, 0, b"")
        self.next(SETTINGS)
        self._send(SETTINGS, _ACK, 0, b"")

    def call(self, stream, token, message):
        """With `message=None`, only the headers are sent."""
        headers = {":method": "POST", ":scheme": "https", ":path": METHOD, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers", "authorization": f"Bearer {token}"}
        block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())
        self._send(HEADERS, _END_HEADERS, stream, block)
        if message is not None:
            self._send(DATA, _END_STREAM, stream, b"\0" + len(message).to_bytes(4) + message)

    def next(self, kind):
        """Returns the payload of the next frame of this kind."""
        while True:
            header = self._frames.read(9)
            assert header, "the connection was closed"
            payload = self._frames.read(int.from_bytes(header[:3]))
            if header[3] == kind:
                return payload

    def _send(self, kind, flags, stream, payload):
        self._socket.sendall(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)


def _literal(text):
    """An HPACK string of under 255 bytes."""
    size = len(text)
    return (bytes([size]) if size < 127 else bytes([127, size - 127])) + text.encode()
