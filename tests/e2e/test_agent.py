"""Real agents under a real CA: the Workload API, files, VMs, flags and signals."""

import queue
import subprocess
import sys
from datetime import timedelta

import grpc
import pytest
from cryptography import x509

from citadel._proto.discovery_pb2 import DiscoveryRequest, DiscoveryResponse
from citadel.agent.output import read_identity
from citadel.durations import utc_now
from citadel.pki.keys import describe_key
from tests.agent.clients import leaf_in, secrets_in
from tests.testbed.agent import SDS, Agent
from tests.testbed.ca import Ca
from tests.testbed.process import REPOSITORY, Process, citadel, free_port, http_get, tool

WEB = "spiffe://cluster.local/ns/shop/sa/web"
PY_SPIFFE = """
import threading
from spiffe import X509Source

with X509Source() as source:
    def show():
        svid = source.svid
        (root,) = source.get_bundle_for_trust_domain(svid.spiffe_id.trust_domain).x509_authorities
        svid.leaf.verify_directly_issued_by(root)
        assert svid.leaf.public_key() == svid.private_key.public_key()
        print(svid.spiffe_id, svid.leaf.serial_number, flush=True)
    source.subscribe_for_updates(show)
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("ca")) as running:
        yield running


@pytest.fixture(scope="module")
def agent(ca):
    """Renews about once a second. It is set up by Istio's variables."""
    env = {"SECRET_TTL": "10s", "SECRET_GRACE_PERIOD_RATIO": "0.9", "OUTPUT_CERTS": str(ca.folder / "out")}
    with Agent.of(ca, "shop/web", env=env | {"ECC_CURVE": "P384"}) as running:
        yield running.ready()


def go_spiffe(folder):
    go = tool("go", "install it from https://go.dev/dl/")
    subprocess.run([go, "build", "-o", folder / "client", "."], cwd=REPOSITORY / "tests/go-spiffe", check=True)
    return [folder / "client"]


def py_spiffe(folder):
    return [sys.executable, "-c", PY_SPIFFE]


@pytest.mark.parametrize("program", [py_spiffe, go_spiffe])
def test_an_unmodified_spiffe_client_receives_its_identity_and_rotations(agent, tmp_path, program):
    with Process(program(tmp_path), tmp_path / "log", {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}) as client:

        def serials():
            return {int(line.split()[1]) for line in client.output().splitlines() if line.startswith(f"{WEB} ")}

        client.wait_until(lambda: len(serials()) >= 3, "three certificates")
    agent.wait_until(lambda: serials() <= {int(line["serial"], 16) for line in agent.events("renewed")}, "its log")


def test_an_idle_stream_is_sent_each_new_leaf_before_the_last_expires(agent):
    with grpc.insecure_channel(f"unix:{agent.socket}") as channel:
        method = channel.stream_stream(
            f"{SDS}/StreamSecrets", DiscoveryRequest.SerializeToString, DiscoveryResponse.FromString
        )
        requests = queue.SimpleQueue()
        requests.put(DiscoveryRequest(resource_names=["default"]))
        stream = method(iter(requests.get, None), timeout=60)
        try:
            last = leaf_in(secrets_in(next(stream))["default"])
            for _ in range(3):
                leaf = leaf_in(secrets_in(next(stream))["default"])
                assert leaf != last
                assert utc_now() < last.not_valid_after_utc
                last = leaf
        finally:
            requests.put(None)


def test_files_are_renewed_with_no_client_and_each_set_matches(ca, agent):
    seen = set()

    def read():
        identity = read_identity((ca.folder / "out/..data").resolve(), utc_now())
        assert describe_key(identity.key.public_key()) == "P-384"
        seen.add(identity.serial)
        return len(seen) >= 3

    agent.wait_until(read, "three sets of files")


def test_a_new_leaf_is_already_valid_on_a_node_30_seconds_behind_and_sigterm_cleans_up(ca):
    with Agent.of(ca, "shop/late", "--output-certs", ca.folder / "late") as agent:
        agent.ready()
        assert read_identity(ca.folder / "late", utc_now() - timedelta(seconds=30))
        assert 86000 < agent.metric("citadel_agent_cert_expiry_seconds") <= 86400
        assert agent.metric("citadel_agent_renewals_total", result="success") == 1
        assert (agent.stop(), list(agent.socket.parent.iterdir())) == (0, [])
    assert len(agent.events()) == len(agent.output().splitlines())
    assert agent.token_file.read_text() not in agent.output()
    assert "PRIVATE" not in agent.output()


def test_a_refused_agent_is_alive_unready_and_says_why(ca):
    with Agent.of(ca, "shop/stranger", token="not.a.token") as agent:
        agent.wait_until(lambda: agent.events("renewal_failed"), "a refusal")
        status, reason = http_get(f"{agent.url}/ready")
        assert (status, http_get(f"{agent.url}/healthz")[0]) == (503, 200)
        assert "refused this caller" in reason
        assert agent.metric("citadel_agent_cert_expiry_seconds") == 0


def test_a_vm_joins_once_follows_a_root_rotation_and_resumes_after_a_reboot(tmp_path):
    mtls, certs, roots = f"127.0.0.1:{free_port()}", tmp_path / "certs", tmp_path / "first-root.pem"
    flags = ["--mtls-addr", mtls, "--output-certs", certs, "--ttl", "10s", "--grace-ratio", "0.9"]
    with Ca(tmp_path, "--mtls-listen", mtls, "--default-ttl", "10s", "--rotation-margin", "1s") as ca:
        roots.write_bytes(ca.bundle())
        old = x509.load_pem_x509_certificate(ca.bundle())
        with Agent(tmp_path / "vm", ca.address, roots, ca.token("shop/web"), *flags) as vm:
            vm.ready().token_file.unlink()
            ca.run("root", "rotate", "--yes")
            vm.wait_until(lambda: len(vm.roots()) == 2, "the new root")
            ca.run("root", "release", "--yes")
            vm.wait_until(lambda: old not in vm.roots(), "the old root to leave")
            vm.kill()
        assert vm.events("renewal_failed") == []
        with Agent(tmp_path / "vm", ca.address, roots, None, *flags) as vm:
            vm.wait_until(lambda: vm.metric("citadel_agent_renewals_total", result="success"), "a renewal")
            assert [line["identity"] for line in vm.events("resumed")] == [WEB]
            assert vm.roots() == x509.load_pem_x509_certificates(ca.bundle())


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--socket-mode", "rw"], {}, "in octal"),
        (["--on-change", "true"], {}, "give --output-certs"),
        (["--socket", "taken"], {}, "is not a socket"),
        ([], {"SECRET_TTL": "0"}, "under a second"),
        ([], {"SECRET_GRACE_PERIOD_RATIO": "nan"}, "not a ratio"),
        ([], {"ECC_CURVE": "P224"}, "P384"),
    ],
)
def test_a_bad_setting_gets_one_message(ca, tmp_path, monkeypatch, flags, env, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    files = ["--ca-root", tmp_path / "root", "--token-file", tmp_path / "token"]
    env = {"CITADEL_SOCKET": str(tmp_path / "s"), **env}
    result = citadel("agent", "--ca-addr", ca.address, *files, *flags, env=env, check=False, timeout=60)
    assert result.returncode != 0
    assert message in result.stderr
