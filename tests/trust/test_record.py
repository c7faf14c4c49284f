"""The public record holds no secret and can add no trust. Replicas use it to notice a state that went back."""

import base64
import os
from contextlib import suppress
from dataclasses import fields, replace
from datetime import timedelta

import pytest

from citadel.errors import CitadelError
from citadel.pki.crl import is_listed
from citadel.trust import choosing, holds, renewal
from citadel.trust.codec import DamagedState, decode, decode_record, encode, encode_record
from citadel.trust.denials import in_force, with_denial
from citadel.trust.join_tokens import WITHDRAWN
from citadel.trust.recovery import merged, restored_state
from citadel.trust.revocation.entries import MAX_REVOKED, is_withdrawn, withdrawn
from citadel.trust.state import Denial, JoinKey, Restore
from citadel.trust.stolen import secrets_held
from tests.testbed.builders import new_state, with_fields
from tests.trust.revoking import handed_out, revoke
from tests.trust.test_codec import FULL
from tests.trust.test_sections import CLASSES, Run
from tests.trust.world import DAY, Mount


def states_of(seed):
    run, seen = Run(seed), []
    for _ in range(4):
        run.play(15)
        seen += [copy.state for copy in run.copies]
    return run, seen


def record_of(state):
    return decode_record(encode_record(state), "the record", "")


def trusted(state, now):
    """All that makes the CA or its proxies accept someone, as one set."""
    access, federation, rotation = state.access, state.federation, state.rotation
    bundles = [(each.domain, each.bundle) for each in federation.partners if each.bundle]
    return {
        *(("root", root) for epoch in rotation.epochs for root in epoch.config.bundle),
        *(("key", *item) for item in (*rotation.keys.items(), *rotation.moved_keys.items())),
        *(("HSM", key) for key in (*rotation.dropped.values(), *rotation.doomed) if key),
        *(("pin", path) for path in rotation.stolen),
        ("target", state.target, state.policy, state.renewal.job),
        ("join key", bytes(access.join_key)),
        *(("name", name, given.owner) for name, given in access.vm_names.items() if access.gives(name)),
        *(("retry", token, how) for token, how in access.ended_tokens.items() if " " in how),
        *(("partner", each.domain, each.url, each.endpoint_id, each.web_roots) for each in federation.partners),
        *(("partner's key", domain, key) for domain, bundle in bundles for key in (*bundle.roots, *bundle.jwt_keys)),
        *(("JWT key", each.id) for each in federation.jwt_keys),
    }


def refused(state, now):
    return {
        *(("denied", each.kind, each.value) for each in in_force(state.access.denials, now)),
        *(("revoked", leaf.serial) for leaf in state.revocation.leaves if leaf.signer in state.rotation.keys),
        *(("withdrawn", token) for token, how in state.access.ended_tokens.items() if how == WITHDRAWN),
        *(("barred", name) for name in (*state.rotation.barred, *state.rotation.left)),
        *(("held", epoch.number) for epoch in state.rotation.epochs if epoch.held),
        *([("CRLs",)] if state.revocation.own and not is_withdrawn(state) else ()),
    }


def forged(backup, others, random):
    """Each field of each section comes from any state of any mesh."""
    sections = (
        kind(**{each.name: getattr(getattr(random.choice(others), name), each.name) for each in fields(kind)})
        for name, kind in CLASSES.items()
    )
    return replace(backup.having(*sections), emergencies=random.choice([0, backup.emergencies]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_record_holds_no_secret_and_however_forged_it_adds_no_trust(seed):
    (run, states), restores = states_of(seed), 0
    others = [*states, *states_of(seed + 100)[1], FULL]
    for state in others:
        text, keys = encode_record(state).decode(), (key for _, key in secrets_held(state) if not key.in_hsm)
        secrets = [base64.b64encode(state.access.join_key).decode(), *(key.split("\n")[1] for key in keys if key)]
        assert [secret in text for secret in (*secrets, "PRIVATE KEY")] == [False] * (len(secrets) + 1)
        assert all(secret in encode(state).decode() for secret in secrets)
    for _ in range(100):
        backup, now = run.random.choice(states), run.time
        with suppress(CitadelError):
            state = restored_state(backup, {}, Restore(now, forged(backup, others, run.random)))
            plain = restored_state(backup, {}, Restore(now))
            assert trusted(state, now) <= trusted(plain, now)
            assert refused(state, now) >= refused(plain, now)
            restores += 1
    assert restores > 20


def test_a_record_is_no_backup():
    with pytest.raises(DamagedState, match="is a public record, which holds no key"):
        decode(encode_record(FULL), "it")
    assert record_of(FULL).access.denials == FULL.access.denials


@pytest.fixture
def world(world):
    world.keeps_record = True
    return world


def deny(world):
    world.change(lambda state, now: with_denial(state, Denial("namespace", "shop", "", now), now))


def denied(world):
    return [denial.value for denial in world.state.access.denials]


@pytest.mark.parametrize("source", ["generated", "upstream", "cacerts"])
@pytest.mark.parametrize("damage", [b"", b"}"])
def test_a_replica_that_finds_only_the_record_stays_unready_and_says_that_a_state_was_lost(world, source, damage):
    origin = {"cacerts": Mount(world.intermediate("mesh").files())} if source == "cacerts" else {}
    if source == "upstream":
        world.add_upstream()
    world.start(**origin)
    world.settle()
    deny(world)
    world.document, world.record.data = None, world.record.data + damage
    replica = world.start(at=0, **origin)
    world.settle()
    assert (world.document, "was lost" in replica.unready()) == (None, True)
    world.start(at=0, new_root=True, **origin)
    world.settle()
    assert (world.replicas[0].unready(), denied(world)) == (None, [])


def test_a_fresh_start_inherits_the_barred_keys(world):
    stolen = Mount(world.ca("stolen").files())
    world.start(cacerts=stolen)
    world.rotate(emergency=True)
    barred, world.document = world.state.rotation.barred, None
    assert "given up in the emergency" in world.start(at=0, cacerts=stolen, new_root=True).unready()
    world.start(at=0, new_root=True)
    assert world.state.rotation.barred == barred


@pytest.mark.parametrize("how", ["written back", "copied back"])
def test_an_earlier_copy_takes_later_denials_from_the_record_and_cannot_undo_an_emergency(world, how):
    def comes_back_after(change):
        earlier = world.document
        change()
        world.document, world.version = None if how == "written back" else earlier, world.version + 1
        replica = world.replicas[0] if how == "written back" else world.start(at=0)
        world.wait(timedelta(seconds=1))
        return replica

    world.start()
    comes_back_after(lambda: deny(world))
    assert denied(world) == ["shop"]
    world.change(holds.release_all)
    world.sync()
    replica = comes_back_after(lambda: world.rotate(emergency=True))
    assert "given up in the emergency" in replica.problem
    assert decode_record(world.record.data, "", "").emergencies == 1


def test_a_damaged_record_stops_no_signing_and_no_emergency(world):
    world.add_upstream()
    world.start()
    world.settle()
    world.keeps_record, world.record.data = False, b"{"
    world.start(at=0)
    old = world.issue().leaf.issuer
    world.change(lambda state, now: choosing.ask_upstream(state, now, emergency_join_key=JoinKey(os.urandom(32))))
    world.settle()
    assert world.issue().leaf.issuer != old


@pytest.mark.parametrize("forgery", ["a full list", "a withdrawal", "a lost signer"])
def test_no_record_lifts_a_revocation_when_a_replica_starts(world, forgery):
    world.start()
    revoke(world, stolen := world.issue())
    state = world.state
    (real,), other = state.revocation.leaves, new_state(state.policy, world.now)
    many = tuple(replace(real, serial=number + 1, revoked=real.revoked - DAY) for number in range(MAX_REVOKED))
    record = {
        "a full list": with_fields(state, leaves=many),
        "a withdrawal": withdrawn(state, world.now),
        "a lost signer": state.having(other.rotation),
    }[forgery]
    world.record.data = encode_record(replace(record, generation=state.generation + 1))
    world.start(at=0)
    assert world.state.generation > state.generation + 9
    assert any(is_listed(crl, stolen.leaf.serial_number) for crl in handed_out(world).crls)


def test_a_restore_does_not_bring_back_a_join_key_that_an_earlier_restore_replaced(world):
    world.start()
    backup = world.state
    first = restored_state(backup, {}, Restore(world.now, None, JoinKey(os.urandom(32))))
    second = restored_state(backup, {}, Restore(world.now, record_of(first), key := JoinKey(os.urandom(32))))
    assert merged(second, first, world.now).access.join_key == key


def test_an_emergency_after_a_restore_names_the_intermediates_that_the_backup_never_knew(world):
    world.add_upstream()
    world.start()
    world.settle()
    backup = world.state
    world.change(renewal.ask)
    world.settle()
    world.state = restored_state(backup, {}, Restore(world.now, record_of(world.state)))
    world.rotate(emergency=True)
    assert {path[0] for path in world.state.rotation.stolen} == {*world.corporation.signed[:2]}


def test_a_fresh_start_does_not_go_back_under_the_root_that_an_emergency_left(world):
    world.add_upstream()
    world.start()
    world.settle()
    world.rotate(emergency=True)
    world.document = None
    replica = world.start(at=0, new_root=True)
    world.settle()
    assert "its root was left in an emergency" in replica.unready()
