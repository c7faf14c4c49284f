"""The benchmark's load generator counts only replies that are right."""

import json
import subprocess
from dataclasses import replace

import pytest

from bench.contenders import Server, floor
from bench.generator import LoadFailed, build_generator, generate
from bench.population import workload
from tests.testbed.authorities import make_ca, pem
from tests.testbed.ca import Ca
from tests.testbed.kube import ec_key
from tests.testbed.process import REPOSITORY, tool

WEB = "spiffe://cluster.local/ns/demo/sa/web"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    program = build_generator(folder)

    def run(server, shape, asked, token=""):
        callers = {"sidecars": [{"token": token, **asked}] * 20, "ztunnels": [{"token": token, "workloads": [asked]}]}
        (folder / "callers.json").write_text(json.dumps(callers))
        return generate(program, server, folder / "callers.json", shape, 20, "-timeout=60s")

    return run


@pytest.fixture(scope="module")
def gullible(tmp_path_factory):
    with floor(make_ca("root").save(tmp_path_factory.mktemp("floor") / "cacerts")) as server:
        yield server


@pytest.mark.parametrize("shape", ["sidecars", "ztunnels", "storm", "flood", "loud"])
def test_right_replies_are_counted(load, gullible, shape):
    result = load(gullible, shape, workload(WEB, ec_key()))
    assert (result["issued"], result["failed"], result["errors"]) == (20, 0, {})


def test_a_flood_is_timed_until_its_last_reply(load, gullible):
    result = load(gullible, "flood", workload(WEB, ec_key()))
    assert 0 < result["offered_for"] < result["seconds"]


def test_each_check_of_a_reply_can_fail(load):
    done = subprocess.run([tool("go"), "test", "."], cwd=REPOSITORY / "bench/load", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_leaf_for_another_identity_ends_the_run(load, gullible):
    with pytest.raises(LoadFailed, match=f"wrong reply for {WEB}: the leaf names .*/sa/webmaster"):
        load(gullible, "sidecars", workload(f"{WEB}master", ec_key()) | {"identity": WEB})


def test_a_reply_with_another_root_ends_the_run(load, tmp_path):
    root = make_ca("root")
    impostor = root.save(tmp_path / "cacerts", **{"root-cert.pem": pem(make_ca("root").certificate)})
    with floor(impostor) as server, pytest.raises(LoadFailed, match="what follows the leaf is not the root"):
        load(replace(server, root_file=impostor / "ca-cert.pem"), "ztunnels", workload(WEB, ec_key()))


def test_citadels_replies_pass_and_its_refusals_are_counted_as_failures(load, tmp_path):
    with Ca(tmp_path) as ca:
        server, asked = Server(ca.address, ca.process.popen.pid, ca.state / "root-cert.pem"), workload(WEB, ec_key())
        assert load(server, "storm", asked, ca.token())["issued"] == 20
        result = load(server, "sidecars", asked, "not-a-token")
    assert (result["issued"], result["failed"], result["errors"]) == (0, 20, {"Unauthenticated": 20})


def test_load_goes_only_to_loopback(load, gullible):
    with pytest.raises(LoadFailed, match="is not a loopback IP:PORT"):
        load(replace(gullible, address=gullible.address.replace("127.0.0.1", "localhost")), "storm", {"csr": None})
