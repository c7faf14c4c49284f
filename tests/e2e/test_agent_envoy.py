"""Real Envoy between real agents."""

import time
from contextlib import ExitStack
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.agent.output import write_identity
from citadel.durations import utc_now
from citadel.files import write_file
from citadel.pki.spiffe import SpiffeId
from tests.agent.scripted_ca import Root, ScriptedCa
from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.envoy import MutualTls, Traffic, start_envoy
from tests.testbed.process import CITADEL, REPOSITORY, Process, free_port, http_get, wait_for

MODES = ["sotw", "delta", "ads", "delta-ads"]
WEB_TO_DB = ("spiffe://cluster.local/ns/shop/sa/web", "spiffe://cluster.local/ns/shop/sa/db")


@pytest.fixture
def running():
    with ExitStack() as stack:
        yield stack.enter_context


def test_every_mode_survives_four_rotations_of_both_identities(tmp_path, running):
    ca = running(Ca(tmp_path))
    web = running(Agent.of(ca, "shop/web", "--ttl", "10s", "--grace-ratio", "0.8"))
    db = running(Agent.of(ca, "shop/db", "--ttl", "10s", "--grace-ratio", "0.8", "--rsa-key-size", "2048"))
    meshes = [running(MutualTls(tmp_path, web.ready().socket, db.ready().socket, mode)) for mode in MODES]
    flows = [running(Traffic(mesh)) for mesh in [mesh.ready() for mesh in meshes]]
    wait_for(lambda: all(flow.rotations >= 4 or flow.failures for flow in flows), "four rotations")
    for mode, mesh, flow in zip(MODES, meshes, flows, strict=True):
        assert (flow.failures, flow.identities) == ([], {WEB_TO_DB}), mode
        assert (mesh.counter("update_rejected"), mesh.counter("ssl.session_reused")) == (0, 0), mode
    assert web.metric("citadel_agent_sds_streams") > 0
    assert web.metric("citadel_agent_sds_nacks_total") == 0


def test_no_connection_fails_while_the_ca_is_down_for_all_but_the_end_of_a_life(tmp_path, running):
    began = time.monotonic()
    ca = running(Ca(tmp_path))
    time_to_return = timedelta(seconds=2 + 3 * (time.monotonic() - began))
    ttl = f"{max(20, 3 * time_to_return.seconds)}s"
    tokens = {account: ca.token(account) for account in ("shop/web", "shop/db")}
    web, db = (running(Agent.of(ca, account, "--ttl", ttl, token=token)) for account, token in tokens.items())
    expiries = sorted(agent.ready().chain()[0].not_valid_after_utc for agent in (web, db))
    ca.process.kill()
    # These proxies start during the outage.
    meshes = [running(MutualTls(tmp_path, web.socket, db.socket, mode)) for mode in MODES[:3]]
    flows = [running(Traffic(mesh, interval=0.1)) for mesh in [mesh.ready() for mesh in meshes]]
    wait_for(lambda: utc_now() > expiries[0] - time_to_return, "the end of the certificates' life", timeout=200)
    ca.start()
    wait_for(lambda: utc_now() > expiries[1] + timedelta(seconds=1), "the first certificates to expire")
    assert [(flow.failures, flow.rotations >= 1) for flow in flows] == [([], True)] * 3
    assert all(agent.metric("citadel_agent_renewals_total", result="failure") for agent in (web, db))


@pytest.fixture
def scripted(tmp_path, running):
    """Starts agents under a CA whose key the test holds."""
    ca = ScriptedCa(tmp_path / "root.pem").start()
    ca.agent = lambda account, *flags: running(Agent(tmp_path / account, ca.address, ca.root_file, account, *flags))
    yield ca
    ca.stop()


def test_envoy_enforces_a_crl_with_either_validator(tmp_path, running, scripted):
    crl = tmp_path / "ca-crl.pem"
    web = scripted.agent("shop/web")
    servers = [
        scripted.agent("shop/db", "--crl-file", crl),
        scripted.agent("shop/cache", "--crl-file", crl, "--spiffe-validator"),
    ]
    meshes = [running(MutualTls(tmp_path, web.ready().socket, server.ready().socket)) for server in servers]
    (serial,) = {mesh.ready().connect().client.serial_number for mesh in meshes}
    write_file(crl, scripted.root.crl(serial).public_bytes(Encoding.PEM))
    wait_for(lambda: not any(mesh.connects() for mesh in meshes), "the revoked client to be refused")
    write_file(crl, scripted.root.crl(serial + 1).public_bytes(Encoding.PEM))
    wait_for(lambda: all(mesh.connects() for mesh in meshes), "the client to be accepted again")


def test_only_the_spiffe_validator_refuses_another_trust_domain_under_the_same_root(tmp_path, running, scripted):
    pooled, strict = scripted.agent("shop/db"), scripted.agent("shop/cache", "--spiffe-validator")
    pooled.ready(), strict.ready()
    foreign = SpiffeId("other.example", "shop", "web")
    scripted.spoil = lambda elements, key: [
        scripted.root.leaf(key, foreign).public_bytes(Encoding.PEM).decode(),
        elements[-1],
    ]
    web = scripted.agent("shop/web").ready()
    meshes = [running(MutualTls(tmp_path, web.socket, server.socket)) for server in (pooled, strict)]
    assert [bool(mesh.ready().connects()) for mesh in meshes] == [True, False]


def test_envoy_uses_file_secrets_and_reconnects_to_a_restarted_agent(tmp_path, running, scripted):
    files, root = tmp_path / "files", Root()
    first, second = root.identity(), root.identity()
    write_identity(files, first)
    agent = scripted.agent("shop/web", "--secret-folder", files).ready()
    names = (f"file-cert:{files}/cert-chain.pem~{files}/key.pem", f"file-root:{files}/root-cert.pem")
    meshes = [running(MutualTls(tmp_path, agent.socket, agent.socket, mode, names)) for mode in ("sotw", "delta")]
    assert [mesh.ready().connect().client for mesh in meshes] == [first.chain[0]] * 2
    agent.kill()
    write_identity(files, second)
    flags = ["--secret-folder", files]
    running(Agent(agent.folder, scripted.address, scripted.root_file, None, *flags, socket=agent.socket))
    wait_for(lambda: all(mesh.connect().client == second.chain[0] for mesh in meshes), "the new certificate")


def test_the_example_works_beside_citadel_dev(tmp_path, running):
    port, config = free_port(), tmp_path / "envoy.yaml"
    example = (REPOSITORY / "examples/envoy/envoy.yaml").read_text()
    config.write_text(example.replace("10000", str(port)).replace("10443", str(free_port())))
    ports = ["--listen", f"127.0.0.1:{free_port()}", "--monitoring", f"127.0.0.1:{free_port()}"]
    dev = running(Process([*CITADEL, "dev", "--ttl", "5s", *ports], tmp_path / "dev.log", cwd=tmp_path))
    dev.wait_until(lambda: "Citadel is running" in dev.output(), "the welcome")
    envoy = running(start_envoy(config, tmp_path / "envoy.log", cwd=tmp_path))

    def greeting():
        status, text = http_get(f"http://127.0.0.1:{port}")
        return text if status == 200 else None

    first = envoy.wait_until(greeting, "a greeting")
    assert first.startswith("Hello, spiffe://cluster.local/ns/default/sa/dev (serial ")
    envoy.wait_until(lambda: greeting() not in (first, None), "a new serial")


def test_envoy_takes_the_systems_roots_and_verifies_peers_by_them(tmp_path, running):
    ca = running(Ca(tmp_path))
    token, mesh_roots = ca.token("shop/web"), {"SSL_CERT_FILE": str(ca.state / "root-cert.pem")}
    # The first agent serves this machine's own bundle, which does not hold the mesh's root.
    for account, env in ("shop/plain", {"SSL_CERT_FILE": ""}), ("shop/told", mesh_roots):
        agent = running(Agent.of(ca, account, token=token, env=env)).ready()
        assert agent.secret("file-root:system").validation_context.trusted_ca.inline_bytes
        mesh = running(MutualTls(tmp_path, agent.socket, agent.socket, names=("default", "file-root:system"))).ready()
        assert (bool(mesh.connects()), mesh.counter("update_rejected")) == (env is mesh_roots, 0)
        assert all(line.startswith("{") for line in agent.output().splitlines())
