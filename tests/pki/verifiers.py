"""Asks real OpenSSL, Go and Envoy what they make of many chains at once."""

import json
import os
import socket
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.testbed.authorities import make_ca, pem, private_pem
from tests.testbed.envoy import start_envoy
from tests.testbed.process import free_port, http_get, tool

_TYPES = "type.googleapis.com/envoy"


@dataclass(frozen=True)
class Peer:
    """What a workload shows and what its verifier holds, all as PEM."""

    chain: bytes
    key: bytes
    roots: bytes
    crls: bytes = b""
    partial_chain: bool = False
    """OpenSSL must be told to stop at an anchor that is not self-signed. Go and Envoy always do."""


def objections(peers, folder):
    """For each peer, the error of each verifier that refuses it."""
    queue = []
    for number, peer in enumerate(peers):
        queue.append(place := folder / str(number))
        place.mkdir()
        for name in ("chain", "key", "roots", "crls"):
            (place / name).write_bytes(getattr(peer, name))
    verdicts = zip(map(_openssl, peers, queue), _go(peers, folder), _envoy(peers, queue, folder), strict=True)
    return [
        {name: error for name, error in zip(("OpenSSL", "Go", "Envoy"), errors, strict=True) if error}
        for errors in verdicts
    ]


def _openssl(peer, place):
    command = [tool("openssl", "install OpenSSL"), "verify", "-auth_level", "1", "-trusted", "roots"]
    command += ["-partial_chain"] * peer.partial_chain + ["-crl_check_all", "-CRLfile", "crls"] * bool(peer.crls)
    for purpose in ("sslclient", "sslserver"):
        arguments = ["-purpose", purpose, "-untrusted", "chain", "chain"]
        result = subprocess.run([*command, *arguments], cwd=place, capture_output=True, timeout=60)
        if result.returncode:
            return result.stderr.decode(errors="replace")[:300]
    return ""


def _go(peers, folder):
    command = [tool("go", "install Go"), "run", Path(__file__).parent / "verify/main.go"]
    questions = json.dumps([{"Chain": peer.chain.decode(), "Roots": peer.roots.decode()} for peer in peers])
    env = {**os.environ, "GOPROXY": "off", "GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}
    result = subprocess.run(command, input=questions, env=env, cwd=folder, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def _envoy(peers, queue, folder):
    """One listener for each peer. They come from a file, so that one whose roots do not load spoils no other."""
    own, admin = make_ca("envoy", ca=False), free_port()
    identity = {
        "certificate_chain": {"inline_string": pem(own.certificate).decode()},
        "private_key": {"inline_string": private_pem(own.key).decode()},
    }
    listeners = [_listener(f"{admin}-{place.name}", peer, identity) for peer, place in zip(peers, queue, strict=True)]
    (folder / "listeners.json").write_text(json.dumps({"resources": listeners}))
    config = {
        "node": {"id": "test", "cluster": "test"},
        "admin": {"address": {"socket_address": {"address": "127.0.0.1", "port_value": admin}}},
        "dynamic_resources": {"lds_config": {"path_config_source": {"path": str(folder / "listeners.json")}}},
    }
    (folder / "envoy.json").write_text(json.dumps(config))
    with start_envoy(folder / "envoy.json", folder / "envoy.log", cwd=folder) as envoy:
        envoy.wait_until(lambda: http_get(f"http://127.0.0.1:{admin}/ready")[0] == 200, "Envoy to be ready")
        return [_handshake(f"{admin}-{place.name}", place) for place in queue]


def _listener(name, peer, identity):
    trust = {"trusted_ca": {"inline_string": peer.roots.decode()}}
    trust |= {"crl": {"inline_string": peer.crls.decode()}} if peer.crls else {}
    tls = {
        "@type": f"{_TYPES}.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "require_client_certificate": True,
        "common_tls_context": {"tls_certificates": [identity], "validation_context": trust},
    }
    echo = {"name": "echo", "typed_config": {"@type": f"{_TYPES}.extensions.filters.network.echo.v3.Echo"}}
    return {
        "@type": f"{_TYPES}.config.listener.v3.Listener",
        "name": name,
        "address": {"pipe": {"path": f"@citadel-test-{name}"}},
        "filter_chains": [{"filters": [echo], "transport_socket": {"name": "tls", "typed_config": tls}}],
    }


def _handshake(name, place):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_ciphers("DEFAULT:@SECLEVEL=0")  # the client shows whatever it is given
    try:
        context.load_cert_chain(place / "chain", place / "key")
        with context.wrap_socket(socket.socket(socket.AF_UNIX)) as connection:
            connection.settimeout(30)
            connection.connect(f"\0citadel-test-{name}")
            connection.sendall(b"?")
            return "" if connection.recv(1) == b"?" else "closed"
    except OSError as error:
        return repr(error)
