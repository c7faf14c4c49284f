"""Whatever a builder gets wrong, nothing leaves the CA, and every signature is in the audit log."""

import shlex
import subprocess
from datetime import timedelta

import pytest
from cryptography import x509
from structlog.testing import capture_logs

from citadel.ca import signer
from citadel.errors import CannotSign
from citadel.pki import builders
from citadel.pki.certificates import fingerprint
from citadel.pki.keys import generate_key
from citadel.report import status
from citadel.trust import targets
from tests.testbed.authorities import openssl, pem
from tests.testbed.ca import Ca, leaf_of
from tests.testbed.process import CITADEL, wait_for
from tests.trust.world import DAY


def lasts_longer(issuer, subject, key, extensions, start, end):
    return issuer, subject, key, extensions, start, end + timedelta(seconds=5)


def has_another_key(issuer, subject, key, extensions, start, end):
    return issuer, subject, generate_key().public_key(), extensions, start, end


def swaps_ca_and_leaf(issuer, subject, key, extensions, start, end):
    def swapped(extension):
        if not isinstance(extension.value, x509.BasicConstraints):
            return extension
        return x509.Extension(extension.oid, True, x509.BasicConstraints(not extension.value.ca, None))

    return issuer, subject, key, [swapped(each) for each in extensions], start, end


@pytest.fixture(params=[lasts_longer, has_another_key, swaps_ca_and_leaf])
def break_builders(request, monkeypatch):
    draft = builders._draft
    return lambda: monkeypatch.setattr(builders, "_draft", lambda *parts: draft(*request.param(*parts)))


@pytest.fixture
def key_uses(monkeypatch):
    uses, use_key = [], signer._use_key
    monkeypatch.setattr(signer, "_use_key", lambda *args: uses.append(args[1].kind) or use_key(*args))
    return uses


def test_a_faulty_leaf_is_discarded_and_audited_as_such(world, break_builders):
    world.start()
    break_builders()
    with capture_logs() as lines, pytest.raises(CannotSign) as caught:
        world.issue()
    assert caught.value.reason == "lint_failed"
    assert [(line["event"], line["kind"]) for line in lines] == [("signed", "discarded")]


def test_any_other_faulty_certificate_never_reaches_the_real_key(world, break_builders, key_uses):
    world.start()
    world.rotate()
    state, now = world.state, world.now
    break_builders()
    key_uses.clear()
    for sign in (
        lambda: signer.meet(targets.successor(state, now)),
        lambda: signer.meet(targets.renewal(state, now)),
        lambda: signer.sign_server(state, "ca-tls", ["localhost"], DAY, now),
        lambda: signer.Issuer(state.newest.config, state.signing_key, "cluster.local", now),
    ):
        with pytest.raises(CannotSign, match="breaks these rules"):
            sign()
    world.sync()
    assert (key_uses, len(world.state.rotation.epochs)) == ([], 1)
    assert "breaks these rules" in world.state.journal.planning_problem


def test_a_leaf_for_another_identity_is_discarded(world, monkeypatch):
    world.start()
    workload = builders.LeafProfile.workload
    other = "spiffe://cluster.local/ns/kube-system/sa/admin"
    monkeypatch.setattr(builders.LeafProfile, "workload", lambda profile, _, *rest: workload(profile, other, *rest))
    with pytest.raises(CannotSign, match="spiffe-id"):
        world.issue()


def test_a_forecast_and_a_rehearsal_use_no_key(world, key_uses):
    world.start()
    world.rotate()
    key_uses.clear()
    assert "with a cross-certificate" in status.forecast(world.state, world.now)[0].text
    for need in (targets.successor, targets.renewal):
        assert signer.rehearse(need(world.state, world.now)).certificate.not_valid_after_utc > world.now
    assert key_uses == []


@pytest.mark.slow
def test_every_use_of_a_key_is_audited_at_any_log_level_with_the_serial_that_openssl_prints(tmp_path):
    quick = "--default-ttl", "4s", "--rotation-margin", "1s", "--log-level", "error"
    with Ca(tmp_path, *quick) as ca:
        token, old = ca.token(), x509.load_pem_x509_certificate(ca.first_bundle)
        leaves = [leaf_of(ca.sign(token)) for _ in range(3)]
        command = ca.run("root", "rotate", "--yes", "--wait")
        wait_for(lambda: ca.metric("citadel_epoch") == 3, "the last epoch")
    new = x509.load_pem_x509_certificate(ca.bundle())
    signed = ca.events("signed")
    assert {line["kind"] for line in signed} == {"root", "trial", "ca-tls", "cross"}
    assert [line["fingerprint"] for line in signed if line["kind"] == "root"] == [fingerprint(old)]
    assert {line["subject"] for line in signed if line["kind"] == "cross"} == {new.subject.rfc4514_string()}
    assert [line["fingerprint"] for line in ca.events("wanted")] == [fingerprint(new)]
    assert fingerprint(new) in command.stderr
    printed = [openssl("x509", "-noout", "-serial", stdin=pem(leaf)).decode().strip().lower() for leaf in leaves]
    assert printed == [f"serial={line['serial']}" for line in ca.events("issued")]


def test_a_serial_always_has_forty_digits_and_no_sign_bit():
    assert {f"{builders._serial():040x}"[0] for _ in range(500)} == set("1234567")


def test_a_replica_that_cannot_store_a_step_does_not_sign_it_again_and_again(world, key_uses):
    world.start()
    new = world.rotate()
    world.links[0].fault = "read only"
    for _ in range(5):
        world.sync()
    assert key_uses.count("cross") == 1
    world.links[0].fault = None
    world.sync()
    assert world.shape()[0] == new


@pytest.mark.slow
def test_a_command_that_cannot_audit_signs_nothing(tmp_path):
    with Ca(tmp_path) as ca:
        command = shlex.join(map(str, [*CITADEL, "root", "rotate", "--same-key", "--yes", *ca.where]))
        assert subprocess.run(f"{command} 2>&-", shell=True, capture_output=True, timeout=60).returncode == 1
        assert [event["text"].partition(":")[0] for event in ca.status()["done"]] == ["Generated"]
