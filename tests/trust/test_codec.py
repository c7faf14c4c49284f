"""The stored state: every released format opens whole, and nothing damaged does."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from hypothesis import given
from hypothesis import strategies as st

from citadel.report import status
from citadel.trust import codec
from citadel.trust.codec import FORMAT, DamagedState, decode, encode
from citadel.trust.own_bundle import own_bundle
from citadel.trust.partners import profile_of
from citadel.trust.state import Renewal
from tests.trust.world import DAY

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = (FIXTURES / "state-1.json").read_bytes()


def test_every_format_that_can_be_written_has_a_fixture():
    formats = {json.loads(path.read_bytes())["format"] for path in FIXTURES.glob("state-*.json")}
    assert formats == set(range(1, max(field.format for field in codec._OPTIONAL.values()) + 1))


def test_format_1_opens_whole():
    """Never regenerate the fixture: it stands for what users have stored. Its keys have never been used elsewhere."""
    state = decode(FORMAT_1, "fixture")
    assert json.loads(encode(state)) == json.loads(FORMAT_1)
    assert [(epoch.number, epoch.held, epoch.published) for epoch in state.epochs] == [
        (2, False, False),
        (3, True, True),
        (4, False, False),
    ]
    assert state.wanted.authority.signer.subject.rfc4514_string() == "CN=mesh CA,O=Example"
    assert [denial.kind for denial in state.denials] == ["identity", "namespace", "node"]
    assert (len(state.keys), len(state.bridges), len(state.crls), len(state.extra_roots)) == (2, 1, 2, 1)


def test_a_replica_carries_on_the_rotation_stored_in_format_1(world):
    world.document, world.now = FORMAT_1, datetime(2030, 1, 2, 1, tzinfo=UTC)
    world.start()
    assert world.issue().leaf.issuer.rfc4514_string() == "CN=mesh CA,O=Example"
    world.wait(2 * DAY)
    assert [blocker.obstacle for blocker in status.blockers(world.state, world.now)] == ["hold"]


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(DamagedState, match="from a later Citadel: upgrade"):
        decode(json.dumps(json.loads(FORMAT_1) | {"format": FORMAT + 1}).encode(), "here")


@given(st.integers(0, len(FORMAT_1) - 2))
def test_a_state_cut_short_anywhere_is_damaged_and_its_keys_are_not_quoted(length):
    with pytest.raises(DamagedState) as caught:
        decode(FORMAT_1[:length], "here")
    assert "PRIVATE" not in str(caught.value)


@given(st.data())
def test_any_changed_field_gives_a_message_or_a_state_that_can_be_stored(data):
    document = parent = json.loads(FORMAT_1)
    while True:
        name = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[name], dict | list) and parent[name] and data.draw(st.booleans())):
            break
        parent = parent[name]
    parent[name] = data.draw(st.sampled_from([None, True, -1, 1e400, "", "x", "2030-01-01", [], {}, [None], [[]]]))
    with suppress(DamagedState):
        state = decode(json.dumps(document).encode(), "here")
        assert decode(encode(state), "again") == state


def test_only_a_field_that_safety_depends_on_moves_the_state_to_format_2_and_only_while_it_is_set():
    plain = decode(FORMAT_1, "fixture")
    harmless, pending = replace(plain, retired=("a key",)), replace(plain, renewal=Renewal("vault:pki", "now"))
    assert [json.loads(encode(state))["format"] for state in (harmless, pending, plain)] == [1, 2, 1]
    assert decode(encode(pending), "here") == pending
    assert status.format_warning(plain, harmless) == []
    assert "replicas of an earlier release will stop" in status.format_warning(plain, pending)[0]


@pytest.mark.parametrize("where", [[], ["policy"], ["wanted"], ["epochs", 1], ["denials", 0]], ids=str)
def test_an_unknown_field_is_dropped_from_format_1_and_refused_from_format_2_on(where):
    document = json.loads(FORMAT_1)
    reduce(getitem, where, document)["revoked"] = ["01"]
    assert decode(json.dumps(document).encode(), "here") == decode(FORMAT_1, "fixture")
    with pytest.raises(DamagedState, match="from a later Citadel: upgrade"):
        decode(json.dumps(document | {"format": 2}).encode(), "here")


def test_format_2_opens_whole():
    """An emergency, and then a renewal whose answer waits. Never regenerate the fixture."""
    stored = (FIXTURES / "state-2.json").read_bytes()
    state = decode(stored, "fixture")
    assert json.loads(encode(state)) == json.loads(stored)
    assert (state.wanted.corporate, state.wanted.upstream, state.policy.upstream) == (True, *2 * ["exec:corporation"])
    assert (state.request.signed.key_id, state.renewal.failures, len(state.stolen)) == (state.request.key_id, 1, 1)


def test_format_2_with_partners_jwt_keys_names_and_ended_tokens_opens_whole():
    """Two servers and the real commands made the fixture. Never regenerate it."""
    stored = (FIXTURES / "state-2-federated.json").read_bytes()
    state = decode(stored, "fixture")
    assert json.loads(encode(state)) == json.loads(stored)
    followed, failing, static = state.partners
    assert [profile_of(partner) for partner in state.partners] == ["https_spiffe", "https_web", "static"]
    assert (followed.domain, followed.refreshed, len(followed.bundle.jwt_keys)) == ("bank.example", followed.polled, 1)
    assert (failing.bundle, failing.problem.endswith("the status is 404")) == (None, True)
    assert followed.bundle.roots == failing.web_roots == static.bundle.roots != state.newest.config.bundle
    (jwt_key,) = state.jwt_keys
    assert load_pem_private_key(jwt_key.key.encode(), None).public_key() == jwt_key.public_key
    assert (state.policy.jwt.issuer, state.vm_names) == ("https://shop.example", {"db.shop.example": "store/db"})
    assert [action.kind for action in state.actions] == [*3 * ["partner"], "name", *3 * ["token"]]
    assert state.actions[-1].author.reason == "sent to the wrong host"
    assert state.ended_tokens == {"6b2fa009-403195dba0eb": "956baf83956c3d5c", "6b2fa009-064087bb6eed": ""}
    # Partners must not see the sequence number move just because Citadel was upgraded.
    assert own_bundle(state).sequence == 2 < state.generation


def test_a_request_from_before_the_first_start_opens_whole():
    stored = (FIXTURES / "unstarted-2.json").read_bytes()
    unstarted = decode(stored, "fixture")
    assert json.loads(encode(unstarted)) == json.loads(stored)
    assert unstarted.request.csr.subject.rfc4514_string() == "CN=Mesh CA,O=Example"
