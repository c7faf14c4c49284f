"""`citadel serve` with more to do than it has CPU for."""

import signal
import socket
import ssl
from collections import Counter

import grpc
import pytest

from citadel._proto.ca_pb2 import IstioCertificateRequest
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key
from tests.testbed.ca import METHOD, Ca, sign

Status = grpc.StatusCode


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("ca"), "--max-calls", "4") as running:
        yield running


def test_a_backlog_of_calls_that_need_only_cpu_counts_against_the_limit(ca):
    token, request = ca.token(), IstioCertificateRequest(csr=make_csr(generate_key())).SerializeToString()
    with ca.channel() as channel:
        sign(channel, token)
        call, metadata = channel.unary_unary(METHOD), [("authorization", f"Bearer {token}")]
        ca.process.popen.send_signal(signal.SIGSTOP)
        try:
            calls = [call.future(request, metadata=metadata, timeout=60) for _ in range(300)]
        finally:
            ca.process.popen.send_signal(signal.SIGCONT)
        statuses = Counter(each.code() for each in calls)
        assert set(statuses) == {Status.OK, Status.RESOURCE_EXHAUSTED}
        assert ca.metric("citadel_refusals_total", reason="too_many_calls") == statuses[Status.RESOURCE_EXHAUSTED]
        assert len(sign(channel, token)) == 2


def test_a_connection_with_no_call_is_closed(ca):
    settings, goaway = 4, 7
    context = ssl.create_default_context(cadata=ca.bundle().decode())
    context.set_alpn_protocols(["h2"])
    host, port = ca.address.split(":")
    with (
        context.wrap_socket(socket.create_connection((host, port), 30), server_hostname=host) as connection,
        connection.makefile("rb") as frames,
    ):
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, settings, 0, 0, 0, 0, 0]))
        kind = None
        while kind != goaway:
            header = frames.read(9)
            kind, payload = header[3], frames.read(int.from_bytes(header[:3]))
    assert b"idle" in payload
