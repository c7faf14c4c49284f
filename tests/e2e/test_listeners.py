"""The bounds of the HTTP listeners: the monitoring ports and the bundle endpoint."""

import socket
import ssl
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection

import pytest

from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.http2 import still_open
from tests.testbed.process import free_port, http_get, wait_for


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    port = free_port()
    with Ca(tmp_path_factory.mktemp("ca"), "--bundle-endpoint", f"127.0.0.1:{port}") as running:
        running.bundle_port, running.tls = port, ssl.create_default_context(cadata=running.bundle().decode())
        yield running


@pytest.fixture(scope="module")
def monitoring_ports(ca):
    with Agent.of(ca, "shop/web") as agent:
        yield [int(address.rpartition(":")[2]) for address in (ca.monitoring, agent.ready().url)]


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda port, source="127.0.0.2": stack.enter_context(
            socket.create_connection(("127.0.0.1", port), 30, (source, 0))
        )


def drip(connections, data=b"a"):
    """Keeps each connection busy, and returns how many are open."""
    for connection in connections:
        with suppress(OSError):
            connection.send(data)
    return still_open(connections)


def test_a_full_monitoring_port_drops_its_crowd_and_answers_the_probe(monitoring_ports, connect):
    for port in monitoring_ports:
        slow_probe = connect(port, "127.0.0.1")
        crowd = [connect(port) for _ in range(80)]
        wait_for(lambda crowd=crowd: drip(crowd) <= 32, "the excess to be dropped", timeout=4)
        slow_probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert b" 200 " in slow_probe.recv(100)
        assert http_get(f"http://127.0.0.1:{port}/ready")[0] == 200


def test_a_request_that_never_ends_is_dropped_from_a_monitoring_port(monitoring_ports, connect):
    slow = [connect(port) for port in monitoring_ports]
    wait_for(lambda: not drip(slow), "their time to run out", timeout=30)


@pytest.mark.parametrize(("headers", "served"), [(3, True), (90, False)])
def test_each_listener_limits_the_size_of_a_request(ca, monitoring_ports, connect, headers, served):
    lines = b"".join(b"Large-%d: %s\r\n" % (number, b"x" * 4000) for number in range(headers))
    endpoint = ca.tls.wrap_socket(connect(ca.bundle_port), server_hostname="localhost")
    with endpoint:
        for connection, path in [(endpoint, b"/"), *((connect(port), b"/healthz") for port in monitoring_ports)]:
            reply = b""
            with suppress(OSError):
                connection.sendall(b"GET %s HTTP/1.1\r\nHost: localhost\r\n%s\r\n" % (path, lines))
                reply = connection.recv(100)
            assert (b" 200 " in reply) == served


def test_a_full_bundle_endpoint_drops_its_crowd_and_answers_a_partner(ca, connect):
    crowd = [connect(ca.bundle_port, f"127.0.0.{2 + number % 4}") for number in range(260)]
    with closing(HTTPSConnection("127.0.0.1", ca.bundle_port, context=ca.tls, timeout=30)) as partner:
        partner.request("GET", "/")
        assert partner.getresponse().status == 200
    wait_for(lambda: still_open(crowd) <= 128, "the excess to be dropped", timeout=5)
