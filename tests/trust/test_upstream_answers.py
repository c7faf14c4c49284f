"""Which of an upstream's answers are taken, and what a refused one costs the corporate CA."""

import os
from dataclasses import replace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.pki.certificates import fingerprint
from citadel.report import status
from citadel.trust import holds, renewal, targets
from citadel.trust.emergency import after_emergency
from citadel.trust.state import JoinKey
from citadel.upstream.command import CommandUpstream
from citadel.upstream.settings import Program
from tests.testbed.authorities import OutsideCa, cross_certificate, openssl_accepts, pem
from tests.trust.world import DAY, HOUR, MINUTE, Mount


def start(world, replicas=1, **settings):
    world.add_upstream(**settings)
    for at in range(replicas):
        world.start(at=at)
    world.settle()
    return world.corporation


def problem(world):
    return world.state.renewal.job.problem if world.state.renewal.job else ""


def ask(world):
    world.change(renewal.ask)
    world.settle()


def ask_in_emergency(world):
    world.change(lambda state, now: after_emergency(state, None, JoinKey(os.urandom(32)), now))
    world.settle()


def wait_for_the_renewal(world):
    world.wait(15 * DAY), world.settle()


def name_another_upstream(world):
    start(world, name="exec:another")


def leave_in_an_emergency(world):
    world.rotate(emergency=True)
    ask(world)


def run_for(world, steps, step=10 * MINUTE):
    for _ in range(steps):
        world.wait(step)
    world.settle()


@pytest.mark.parametrize(
    "occasion", [wait_for_the_renewal, ask, ask_in_emergency, name_another_upstream, leave_in_an_emergency]
)
@pytest.mark.parametrize("name", ["other root", "corporate root"])
def test_without_the_flag_the_present_root_is_the_pin(world, occasion, name):
    corporation = start(world)
    present, corporation.issuer = corporation.issuer.certificate, world.ca(name)
    occasion(world)
    offered = corporation.issuer.certificate
    assert offered not in (*world.state.target.authority.roots, *world.issue().bundle)
    for words in (f"CN={name}", fingerprint(offered), fingerprint(present), "--upstream-roots"):
        assert words in problem(world)


@pytest.mark.parametrize("same_root", [True, False])
def test_a_mesh_under_a_supplied_intermediate_keeps_its_root_when_it_gets_an_upstream(world, same_root):
    root = world.corporation.issuer if same_root else world.ca("the mesh's root")
    world.start(cacerts=Mount(world.ca("supplied", root).files()))
    start(world)
    assert (world.state.target.authority.roots, bool(problem(world))) == ((root.certificate,), not same_root)


def test_the_present_root_is_supplied_where_the_upstream_sends_none(world):
    corporation = start(world)
    corporation.fault = lambda order: corporation.answer(order)[:1]
    ask(world)
    assert world.state.target.authority.path == (corporation.signed[1], corporation.issuer.certificate)


@pytest.mark.parametrize("genuine", [True, False])
def test_a_reissued_root_is_taken_only_if_its_own_key_signed_it(world, genuine):
    corporation = start(world)
    root = corporation.issuer
    reissued = world.ca("corporate root", key=root.key, life=8000 * DAY).certificate
    if not genuine:  # No verifier checks a root's signature, so anyone can write a root with this name and key.
        der = bytearray(reissued.public_bytes(Encoding.DER))
        der[-1] ^= 1
        reissued = x509.load_der_x509_certificate(bytes(der))
    corporation.issuer = OutsideCa(reissued, root.key)
    ask(world)
    assert world.state.target.authority.path == (corporation.signed[1], reissued if genuine else root.certificate)


def test_a_wrong_pin_costs_one_signature_and_the_right_one_none(world):
    corporation = start(world, 3, roots=world.pin(world.ca("wrong")))
    run_for(world, 12)
    assert fingerprint(corporation.issuer.certificate) in problem(world)
    world.pin(corporation.issuer)
    run_for(world, 1)
    assert corporation.signed == [world.state.target.authority.signer]


@pytest.mark.slow
def test_an_answer_that_the_running_mesh_refuses_is_judged_again_when_the_mesh_changes(world):
    world.published = {"the ConfigMap": pem(world.ca("an earlier mesh").certificate)}
    corporation = start(world, 2)
    run_for(world, 6)
    world.published = {}
    run_for(world, 1)
    assert corporation.signed == [world.state.target.authority.signer]


@pytest.mark.parametrize("occasion", [ask, lambda world: run_for(world, 8, DAY)])
def test_a_mended_upstream_is_asked_again_on_a_command_and_in_good_time(world, occasion):
    corporation = start(world, 2)
    corporation.fault = lambda order: corporation.answer(order, ca=False)
    ask(world)
    corporation.fault = None
    start(world)
    run_for(world, 3, HOUR)
    assert (len(corporation.signed), "citadel root rotate" in problem(world)) == (2, True)
    world.now += MINUTE
    occasion(world)
    assert [world.state.target.authority.signer] == corporation.signed[2:]


@pytest.mark.slow
def test_an_answer_that_cannot_be_read_is_not_asked_for_again_at_once(world, tmp_path):
    (program := tmp_path / "sign").write_text(
        f"#!/bin/sh\necho >> {tmp_path}/calls\necho -----BEGIN CERTIFICATE-----\n"
    )
    program.chmod(0o755)
    world.corporation.sign = CommandUpstream(Program(str(program))).sign
    start(world, 2)
    run_for(world, 3)
    assert (len((tmp_path / "calls").read_text()), "cut short" in problem(world)) == (1, True)


UNUSABLE_ROOTS = {
    "within one leaf lifetime": {"life": HOUR},
    "path length 0": {"path_length": 0},
    "may not sign other certificates": {"ca": False},
}


@pytest.mark.parametrize("cause", UNUSABLE_ROOTS)
def test_nothing_is_asked_under_roots_that_no_answer_could_use(world, cause):
    world.corporation.issuer = world.ca("corporate root", **UNUSABLE_ROOTS[cause])
    corporation = start(world, roots=world.pin(world.corporation.issuer))
    assert (cause in problem(world), corporation.orders) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("way_out", [lambda world: world.change(holds.release), ask_in_emergency])
def test_nothing_is_asked_while_there_is_no_room_for_an_epoch(world, monkeypatch, way_out):
    monkeypatch.setattr(targets, "MAX_EPOCHS", 2)
    world.policy = replace(world.policy, hold=True)
    corporation = start(world)
    ask(world), ask(world)
    run_for(world, 3)
    assert ("epochs are live" in problem(world), len(corporation.orders)) == (True, 2)
    way_out(world)
    run_for(world, 3, DAY)
    assert [world.state.target.authority.signer] == corporation.signed[2:]


@pytest.mark.slow
@pytest.mark.parametrize("backdated", [True, False])
def test_a_cross_certificate_in_the_answer_lets_the_new_root_sign_at_once(world, backdated):
    old, new = world.corporation.issuer, world.ca("second root")
    corporation = start(world, roots=world.pin(old, new))
    cross, corporation.issuer = cross_certificate(new, old, now=world.now), new
    world.wait(15 * DAY - HOUR)
    before, options = world.issue(), {} if backdated else {"start": world.now + HOUR}
    corporation.fault = lambda order: (*corporation.answer(order, **options), cross, old.certificate)
    world.wait(HOUR)
    world.start(at=0)  # The answer is in the state alone.
    run_for(world, 1)
    after = world.issue()
    assert after.chain == (corporation.signed[1], cross)
    assert openssl_accepts(pem(after.leaf, *after.chain), pem(*before.bundle), world.now)
    run_for(world, 6, DAY / 2)
    assert (world.shape(), status.warnings(world.state, world.now)) == (
        (corporation.signed[1], False, {new.certificate}),
        [],
    )


@pytest.mark.parametrize("flaw", ["a stranger signed it", "its path length is 0", "it is revoked"])
def test_ca_files_take_the_slow_path_past_a_cross_certificate_that_cannot_serve(world, flaw):
    old, new = world.ca("old root"), world.ca("new root")
    world.start(cacerts=Mount(world.ca("first", old).files()))
    issuer = world.ca("stranger") if "stranger" in flaw else old
    cross = cross_certificate(new, issuer, now=world.now, path_length=0 if "path" in flaw else None)
    second, good = world.ca("second", new), cross_certificate(new, old, now=world.now)
    crls = {"ca-crl.pem": old.crl(cross, now=world.now)} if "revoked" in flaw else {}
    world.rotate(second, **{"cert-chain.pem": pem(*second.path, cross)}, **crls)
    assert world.state.target.cross is None
    world.rotate(third := world.ca("third", new), **{"cert-chain.pem": pem(*third.path, cross, good)}, **crls)
    assert world.state.target.cross == good
