"""Each part of docs/guides/root-rotation.md, and the runbook's emergency, against a running replica."""

import shutil

from tests.testbed.authorities import make_ca, pem, private_pem
from tests.testbed.ca import Ca, leaf_of, refusal_of
from tests.testbed.guide import blocks, follow, steps
from tests.testbed.process import wait_for

PAGE = "guides/root-rotation.md"
FOLLOWED = (
    "A planned rotation",
    "Going back",
    "To CA files of your own",
    "Clusters that share a root",
    "Backup and restore",
)


def take(ca, step):
    block, shown = step
    follow(block, ca.folder, {"CITADEL_STATE": str(ca.state)}, shown)


def take_all(ca, heading, page=PAGE):
    assert page != PAGE or heading in FOLLOWED
    for step in steps(page, heading):
        take(ca, step)
        wait_for(lambda: ca.status()["phase"] != "pending", "a replica to take the step")


def test_the_page_has_no_other_commands():
    assert [block for heading in FOLLOWED for block in blocks(PAGE, heading)] == blocks(PAGE, "Rotating the root")


def test_a_planned_rotation_going_back_and_an_emergency(tmp_path):
    with Ca(tmp_path) as ca:
        token, first = ca.token(), ca.bundle()

        def issuer():
            return leaf_of(ca.sign(token)).issuer

        old = issuer()
        take_all(ca, "A planned rotation")
        assert issuer() != old
        take_all(ca, "Going back")
        assert (issuer(), ca.bundle()) == (old, first)
        take_all(ca, "A signing key, the trust state or a backup is stolen", "runbook.md")
        wait_for(lambda: ca.metric("citadel_epoch") == 4, "the replica to read the emergency")
        roots = (tmp_path / "root-cert.pem").read_bytes()
        assert first not in roots
        assert "authenticate" in refusal_of(lambda: ca.sign(token, roots=roots)).details()
        assert ca.sign(ca.token(), roots=roots)


def two_roots(folder):
    """Returns the files that the mesh starts with, and the new signer."""
    old, new = make_ca("Old root"), make_ca("New root")
    for name, root in {"old-root": old, "new-root": new}.items():
        (folder / f"{name}.pem").write_bytes(pem(root.certificate))
        (folder / f"{name}.key").write_bytes(private_pem(root.key))
    (signer := make_ca("New signer", new)).save(folder / "cacerts")
    return make_ca("Old signer", old).save(folder / "old-cacerts"), signer


def test_a_cross_certificate_lets_the_new_files_sign_at_once(tmp_path):
    files, signer = two_roots(tmp_path)
    with Ca(tmp_path, "--cacerts", files) as ca:
        take_all(ca, "To CA files of your own")
        assert leaf_of(ca.sign(ca.token())).issuer == signer.certificate.subject


def test_two_rounds_of_releases_finish_the_rotation_of_a_shared_root(tmp_path):
    files, signer = two_roots(tmp_path)
    env = {"DEFAULT_WORKLOAD_CERT_TTL": "2s", "CITADEL_ROTATION_MARGIN": "1s"}
    with Ca(tmp_path, "--cacerts", files, "--hold-rotations", env=env) as ca:
        take_all(ca, "Clusters that share a root")
        wait_for(lambda: ca.metric("citadel_epoch") == 3, "the new signer's turn")
        assert ca.metric("citadel_rotation_waiting", on="hold") == 1
        take(ca, steps(PAGE, "Clusters that share a root")[-1])
        wait_for(lambda: ca.bundle() == pem(signer.path[-1]), "the old root to leave")


def test_a_restore_brings_the_same_root_back(tmp_path):
    back_up, *recover = steps(PAGE, "Backup and restore")
    with Ca(tmp_path) as ca:
        roots = ca.bundle()
        take(ca, back_up)
    shutil.rmtree(ca.state)
    for step in recover:
        take(ca, step)
    with ca:
        assert ca.sign(ca.token(), roots=roots)[-1].encode() == roots
        assert not any(epoch["held"] for epoch in ca.status()["epochs"])
