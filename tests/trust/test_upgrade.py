"""Who raises the stored format and when, and what a replica makes of a state that an earlier release left mid-way."""

import json
from datetime import UTC, datetime

import pytest

from citadel.errors import CannotSign, CitadelError, Unavailable
from citadel.report import status
from citadel.trust.codec import FORMAT
from citadel.trust.partners import without_partner
from tests.testbed.commands import run_here
from tests.trust.revoking import handed_out, serve_for
from tests.trust.test_codec import STORED
from tests.trust.world import DAY, HOUR

REVOKING_AT = datetime(2030, 1, 4, 0, 32, tzinfo=UTC)


def stored_format(world):
    return json.loads(world.document)["format"]


@pytest.fixture
def revoking(world):
    """Mid-rotation, with a leaf of each signer revoked."""
    world.document, world.now = STORED["state-2-revoking"], REVOKING_AT
    world.policy = world.state.policy
    return world


def test_a_replica_carries_on_the_rotation_stored_in_format_1(world):
    world.document, world.now = STORED["state-1"], datetime(2030, 1, 2, 1, tzinfo=UTC)
    world.start()
    assert world.issue().leaf.issuer.rfc4514_string() == "CN=mesh CA,O=Example"
    world.wait(2 * DAY)
    assert [blocker.obstacle for blocker in status.blockers(world.state, world.now)] == ["hold"]
    assert stored_format(world) == FORMAT


def test_a_replica_carries_on_the_revocation_and_the_rotation_stored_in_format_2(revoking):
    world, listed = revoking, {leaf.serial for leaf in revoking.state.revocation.leaves}
    before = handed_out(world)
    world.start()
    serve_for(world, HOUR)
    assert {entry.serial_number for crl in handed_out(world).crls for entry in crl} == listed
    assert (len(listed), before.until, world.state.rotating) == (2, handed_out(world).until, True)
    for _ in range(3):
        world.wait(DAY)
    assert (world.state.rotating, handed_out(world).crls) == (False, ())


@pytest.mark.parametrize("error", [Unavailable("token_unavailable", "no module"), CannotSign("lint_failed", "a rule")])
def test_a_replica_raises_the_format_only_once_it_could_take_the_older_ones_place(revoking, monkeypatch, error):
    def lost(*args):
        raise error

    world, stored = revoking, revoking.document
    with monkeypatch.context() as patch:
        patch.setattr("citadel.ca.signer._open", lost)
        replica = world.start()
    replica.is_otherwise_ready = lambda: False
    world.settle()
    assert (world.document, "earlier format" in replica.unready()) == (stored, True)

    # An older command removes a partner meanwhile, and leaves no tombstone.
    world.document, world.version = json.dumps(json.loads(stored) | {"partners": []}).encode(), world.version + 1
    replica.is_otherwise_ready = lambda: True
    world.sync()
    assert (stored_format(world), replica.unready(), world.state.federation.partners) == (FORMAT, None, ())


def test_what_an_older_replica_writes_back_undoes_no_later_removal(revoking):
    world, old = revoking, json.loads(revoking.document)
    world.start()
    (partner,) = world.state.federation.partners
    world.change(lambda state, now: without_partner(state, partner.domain, now))
    world.wait(HOUR)
    world.document, world.version = json.dumps(old | {"written": world.now.isoformat()}).encode(), world.version + 1
    world.sync()
    assert (stored_format(world), world.state.federation.partners) == (FORMAT, ())


def test_a_backup_opens_after_a_json_tool_has_written_whole_numbers_without_their_point(revoking):
    stored = revoking.state
    revoking.document = revoking.document.replace(b"86400.0", b"86400")
    assert (revoking.document != STORED["state-2-revoking"], revoking.state) == (True, stored)


def test_a_root_that_has_expired_does_not_keep_the_format_from_being_raised(revoking):
    revoking.now += 4000 * DAY
    revoking.start()
    assert stored_format(revoking) == FORMAT


def test_a_command_reads_an_earlier_format_and_copies_it_but_does_not_change_it(tmp_path, capfd):
    (folder := tmp_path / "state").mkdir()
    (file := folder / "state.json").write_bytes(stored := STORED["state-2-federated"])
    for command in ("deny add --namespace shop --yes", "root rotate --emergency --yes", "root csr"):
        with pytest.raises(CitadelError, match="upgrade the replicas first"):
            run_here(*command.split(), "--state", folder)
    for command in ("root status", "federate list", "token shop/web", f"root backup --to {tmp_path}/backup"):
        assert run_here(*command.split(), "--state", folder) == 0
    assert file.read_bytes() == (tmp_path / "backup").read_bytes() == stored

    capfd.readouterr()
    run_here("root", "restore", "--from", file, "--yes", "--state", tmp_path / "restored")
    assert f"stored in format {FORMAT}" in capfd.readouterr().out
    assert json.loads((tmp_path / "restored/state.json").read_bytes())["format"] == FORMAT
