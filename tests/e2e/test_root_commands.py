"""`citadel root`, `check` and `dev`, as an operator uses them."""

import json
import shlex
import subprocess

import grpc
import pytest
from cryptography import x509

from tests.testbed.authorities import YEAR, make_ca, openssl, openssl_accepts, pem, private_pem
from tests.testbed.ca import Ca, leaf_of, refusal_of
from tests.testbed.process import CITADEL, Process, citadel, free_port, wait_for

QUICK = {"DEFAULT_WORKLOAD_CERT_TTL": "4s", "CITADEL_ROTATION_MARGIN": "1s"}


@pytest.fixture
def ca(tmp_path):
    with Ca(tmp_path) as running:
        yield running


def roots_of(data):
    return x509.load_pem_x509_certificates(data if isinstance(data, bytes) else data.encode())


def test_nothing_changes_without_a_yes_and_status_then_shows_the_way(ca):
    before = ca.status()
    assert (before["phase"], before["to_come"], before["can_abort"]) == ("steady", [], False)
    assert ca.run("root", "bundle").stdout.encode() == ca.bundle()
    assert "with a cross-certificate" in ca.run("root", "rotate", "--dry-run").stdout
    assert "pass --yes" in ca.run("root", "rotate", check=False).stderr
    assert "cancelled" in ca.run("root", "rotate", stdin="n\n", check=False).stderr
    assert ca.status()["wanted"] == before["wanted"]

    ca.run("root", "rotate", "--key-type", "RSA-2048", stdin="y\n")
    wait_for(lambda: ca.metric("citadel_rotation_phase", phase="overlapping"), "the new root to sign")
    status = ca.status()
    (waiting,), (step,) = status["waiting_for"], status["to_come"]
    assert (status["signer"]["key"], waiting["obstacle"], waiting["until"]) == ("RSA-2048", "leaves", step["at"])
    assert sorted(each["role"] for each in status["certificates"]) == ["cross", "root", "root"]
    assert f"may still use certificates from epoch 1, until {step['at']}" in ca.run("root", "status").stdout
    assert "rotation is under way" in ca.run("root", "export", "--to", ca.folder / "out", "--yes", check=False).stderr

    assert "Done" in ca.run("root", "abort", "--yes", "--wait").stdout
    assert ca.status()["signer"] == before["signer"]


def test_wait_follows_a_rotation_to_its_end_and_a_client_with_the_first_root_still_connects(tmp_path):
    with Ca(tmp_path, env=QUICK) as ca:
        token, old = ca.token(), ca.first_bundle
        output = ca.run("root", "rotate", "--yes", "--wait").stdout
        assert "Waiting: workloads may still use certificates from epoch 1" in output
        wait_for(lambda: ca.metric("citadel_epoch") == 3, "the last epoch")
        new = ca.bundle()
        assert len(roots_of(new)) == 1
        assert new != old
        assert [ca.sign(token, roots=roots)[1:] for roots in (old, new)] == [[new.decode()]] * 2


def test_same_key_renews_the_root_in_one_step(ca):
    (old,) = roots_of(ca.bundle())
    ca.run("root", "rotate", "--same-key", "--yes", "--wait")
    (new,) = roots_of(ca.run("root", "bundle").stdout)
    assert (new != old, new.subject, new.public_key()) == (True, old.subject, old.public_key())


def test_an_emergency_tells_the_truth_first_and_ends_the_old_root_and_join_tokens(ca):
    token, old = ca.token(), ca.first_bundle
    output = ca.run("root", "rotate", "--emergency", "--yes").stdout
    for truth in (
        "the mesh is split",
        "istiod, ztunnel, gateways, workloads",
        "VMs must join again",
        "stolen intermediate",
    ):
        assert truth in output
    wait_for(lambda: ca.metric("citadel_epoch") == 2, "the new epoch")
    new, fresh = ca.bundle(), ca.token()

    def signs():
        try:
            return ca.sign(fresh, roots=new)
        except grpc.RpcError:
            return None

    assert wait_for(signs, "the CA's TLS under the new root")[1:] == [new.decode()]
    assert refusal_of(lambda: ca.sign(token, roots=new)).code().name == "UNAUTHENTICATED"
    assert refusal_of(lambda: ca.sign(fresh, roots=old)).code().name == "UNAVAILABLE"


def test_a_backup_restores_whole_but_never_over_a_state_or_against_the_mesh(ca, tmp_path):
    token, roots, backup = ca.token(), ca.bundle(), tmp_path / "backup.json"
    ca.run("root", "backup", "--to", backup)
    assert (backup.stat().st_mode & 0o777, backup.read_text()) == (0o600, (ca.state / "state.json").read_text())
    assert ca.run("root", "backup").stdout == (ca.state / "state.json").read_text()
    assert "only copy of a key" in ca.run("root", "backup", "--to", backup, check=False).stderr
    assert "keep the replicas running" in ca.run("root", "restore", "--from", backup, "--yes", check=False).stderr

    ca.process.stop()
    (ca.state / "state.json").unlink()
    assert "use another backup" in ca.run("root", "restore", "--yes", stdin="{}", check=False).stderr
    (ca.state / "root-cert.pem").write_bytes(roots + pem(make_ca("later").certificate))
    assert "also holds 'CN=later" in ca.run("root", "restore", "--from", backup, "--yes", check=False).stderr
    (ca.state / "root-cert.pem").write_bytes(roots)
    ca.run("root", "restore", "--yes", stdin=backup.read_text())
    assert ca.start().sign(token)[-1].encode() == roots
    assert [epoch["held"] for epoch in ca.status()["epochs"]] == [True]
    ca.run("root", "release", "--yes")
    assert [epoch["held"] for epoch in ca.status()["epochs"]] == [False]


def test_an_export_is_ca_files_that_another_ca_adopts(ca, tmp_path):
    files = tmp_path / "cacerts"
    ca.run("root", "export", "--to", files, "--yes")
    assert sorted(path.name for path in files.iterdir()) == [
        "ca-cert.pem",
        "ca-key.pem",
        "cert-chain.pem",
        "root-cert.pem",
    ]
    assert "already holds CA files" in ca.run("root", "export", "--to", files, "--yes", check=False).stderr
    with Ca(tmp_path / "other", "--cacerts", files) as other:
        assert openssl_accepts(other.sign(other.token())[0].encode(), ca.bundle())


def test_cacerts_are_followed_however_the_files_are_replaced(tmp_path):
    root, mount = make_ca("root"), tmp_path / "mount"
    first, *later = (make_ca(f"signer {number}", root, life=(number + 1) * YEAR) for number in range(4))
    # As the kubelet does it: each name is a link through ..data, which is swapped.
    first.save(mount / "..1")
    (mount / "..data").symlink_to("..1")
    for name in first.files():
        (mount / name).symlink_to(f"..data/{name}")

    def swap_link(signer):
        signer.save(mount / "..2")
        (mount / "..next").symlink_to("..2")
        (mount / "..next").replace(mount / "..data")

    def replace_folder(signer):
        mount.rename(tmp_path / "old")
        signer.save(mount)

    with Ca(tmp_path, "--cacerts", mount) as ca:
        token = ca.token()
        for replace, signer in zip((swap_link, lambda signer: signer.save(mount), replace_folder), later, strict=True):
            replace(signer)
            expiry = signer.certificate.not_valid_after_utc.timestamp()
            wait_for(lambda at=expiry: ca.metric("citadel_server_cert_chain_expiry_timestamp") == at, "the new signer")
            assert leaf_of(ca.sign(token)).issuer == signer.certificate.subject

        (mount / "ca-cert.pem").write_bytes(pem(first.certificate)[:300])
        wait_for(lambda: ca.metric("citadel_input_rejected", input="cacerts"), "the refusal")
        wait_for(lambda: "ca-cert.pem, block 1: its END line is missing" in str(ca.status()["warnings"]), "the warning")
        assert leaf_of(ca.sign(token)).issuer == later[-1].certificate.subject


def test_serve_and_check_give_the_same_message_and_take_the_same_passphrase(tmp_path):
    signer = make_ca("signer", make_ca("root"))
    files = signer.save(tmp_path / "files", **{"ca-key.pem": private_pem(signer.key, password=b"s3cret ")})
    checked = citadel("check", files, "--output", "json", check=False)
    message = (
        f"{files}: ca-key.pem, block 1: the key is encrypted; put its passphrase in a file and pass --passphrase-file"
    )
    assert (checked.returncode, json.loads(checked.stdout)) == (1, {"can_sign": False, "problem": message})
    with Ca(tmp_path, "--cacerts", files, wait=False) as ca:
        ca.process.wait_until(lambda: ca.get("/ready") == (503, f"{message}\n"), "the reason")

    (tmp_path / "passphrase").write_bytes(b"\xef\xbb\xbfs3cret \r\n")
    with Ca(tmp_path, "--cacerts", files, "--passphrase-file", tmp_path / "passphrase") as ca:
        assert "can sign" in citadel("check", files, "--passphrase-file", tmp_path / "passphrase").stdout
        other = make_ca("other", make_ca("other root")).save(tmp_path / "other")
        plan = json.loads(ca.run("check", other, "--output", "json").stdout)["plan"]
        assert [step["conditional"] for step in plan] == [False, True, True]
        assert "slow path" in plan[0]["text"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["root", "status"], "there is no trust state at"),
        (["token", "web"], "is not NAMESPACE/ACCOUNT"),
        (["root", "rotate", "--same-key", "--emergency"], "neither --to nor --emergency"),
        (["root", "rotate", "--cross-cert", "x.pem"], "give it with --to"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, args, message):
    result = citadel(*args, "--state", tmp_path / "none", check=False)
    assert (result.returncode, len(result.stderr.splitlines()), message in result.stderr) == (1, 1, True)
    assert not (tmp_path / "none").exists()


def test_dev_prints_an_identity_and_commands_that_work(tmp_path):
    ports = ["--listen", f"127.0.0.1:{free_port()}", "--monitoring", f"127.0.0.1:{free_port()}"]
    with Process([*CITADEL, "dev", *ports], tmp_path / "log", cwd=tmp_path) as dev:
        dev.wait_until(lambda: "examples/envoy" in dev.output(), "the welcome")
        assert "spiffe://cluster.local/ns/default/sa/dev" in dev.output()
        wait_for((tmp_path / ".citadel/certs/cert-chain.pem").exists, "the certificate file")
        commands = dev.output().partition("Try, in another terminal")[2].split("\n\n")[1]
        script = f'set -e; citadel() {{ {shlex.join(CITADEL)} "$@"; }}\n{commands}'
        subprocess.run(["sh", "-c", script], cwd=tmp_path, input=b"y\n", check=True, timeout=120)
        chain = (tmp_path / ".citadel/cart/cert-chain.pem").read_bytes()
        assert openssl_accepts(chain, (tmp_path / ".citadel/state/root-cert.pem").read_bytes())
        assert dev.stop() == 0


@pytest.mark.parametrize(("serial", "complaints"), [(0, 0), (-5, 1)])
def test_a_negative_serial_is_refused_in_one_line_and_zero_passes_in_silence(tmp_path, serial, complaints):
    (tmp_path / "ca-key.pem").write_bytes(private_pem(make_ca("root").key))
    root = openssl("req", "-x509", "-key", "ca-key.pem", "-subj", "/CN=old", "-set_serial", serial, cwd=tmp_path)
    for name in ("ca-cert.pem", "cert-chain.pem", "root-cert.pem"):
        (tmp_path / name).write_bytes(root)
    result = citadel("check", tmp_path, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (complaints, complaints)
    assert result.stderr.count("has a negative serial number") == complaints
