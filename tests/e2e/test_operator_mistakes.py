"""A running CA just after an emergency or a denial, and under an operator's likely mistakes."""

import asyncio
import os
from dataclasses import replace
from urllib.parse import quote

import pytest

from citadel.durations import utc_now
from citadel.store.base import update
from citadel.store.folder import FolderStore
from citadel.trust.emergency import after_emergency
from citadel.trust.state import Denial, JoinKey, NewSigner
from tests.testbed.authorities import make_ca, pem
from tests.testbed.builders import new_target, with_fields
from tests.testbed.ca import Ca, sign
from tests.testbed.gate import served, spiffe
from tests.testbed.process import wait_for
from tests.trust.world import DAY


def change(ca, how):
    """As a command does it, but without the time that a command takes to end."""
    asyncio.run(update(FolderStore(ca.state), lambda state: how(state, utc_now())))


def emergency(state, now):
    return after_emergency(state, NewSigner(*new_target(state, now)), JoinKey(os.urandom(32)), now)


def denial(state, now):
    return with_fields(state, denials=(Denial("namespace", "demo", "stolen", now),))


@pytest.mark.parametrize(("how", "reason"), [(emergency, "join_token_invalid"), (denial, "denied")])
def test_a_request_that_makes_the_replica_read_a_newer_state_is_judged_by_it(tmp_path, how, reason):
    with Ca(tmp_path, "--max-ttl", "90d") as ca, ca.channel() as channel:
        token = ca.token()
        sign(channel, token, ttl=2 * 86400)  # this makes a pass, so the next is a second away
        change(ca, how)
        assert served(ca, token, channel=channel, ttl=80 * 86400) == reason


def test_a_gateway_cannot_renew_a_certificate_from_before_an_emergency(tmp_path):
    with Ca(tmp_path, env={"TRUSTED_GATEWAY_CIDR": "127.0.0.1/32"}) as ca, ca.channel() as channel:
        web = spiffe("demo", "web")
        headers = [("x-forwarded-client-cert", f'Cert="{quote(sign(channel, ca.token())[0])}";URI={web}')]
        assert served(ca, channel=channel, headers=headers) == web
        change(ca, emergency)
        wait_for(lambda: ca.metric("citadel_epoch") == 2, "the emergency to be read")
        assert served(ca, channel=channel, headers=headers) == "certificate_not_current"


def test_a_replica_started_with_another_trust_domain_leaves_the_mesh_alone(tmp_path):
    with Ca(tmp_path) as ca, Ca(tmp_path, "--trust-domain", "typo.example", wait=False) as stray:
        wait_for(lambda: "this trust state serves cluster.local" in stray.get("/ready")[1], "the cause to be shown")
        assert ca.status()["trust_domain"] == "cluster.local"
        assert served(ca, ca.token()) == spiffe("demo", "web")


def test_rotating_to_a_generated_root_says_first_that_it_leaves_a_supplied_one(tmp_path):
    root = make_ca("Corporate root")
    with Ca(tmp_path, "--cacerts", make_ca("Mesh", root).save(tmp_path / "files")) as ca:
        plan = ca.run("root", "rotate", "--dry-run").stdout
        assert plan.startswith("This leaves the root 'CN=Corporate root,O=Example' for a new self-signed one.")
        assert "citadel root rotate --to FILES" in plan
        staying = make_ca("Next", root).save(tmp_path / "next")
        assert "This leaves" not in ca.run("root", "rotate", "--to", staying, "--dry-run").stdout


def test_a_replica_whose_clock_is_behind_the_state_waits_for_the_operator_to_confirm_it(tmp_path):
    with Ca(tmp_path) as ca:
        ca.process.stop()
        change(ca, lambda state, now: replace(state, written=now + 2 * DAY))
        ca.start(wait=False)
        wait_for(lambda: "citadel root confirm-clock" in ca.get("/ready")[1], "the cause to be shown")
        assert "Go on only if that is right" in ca.run("root", "confirm-clock", "--yes").stdout
        ca.wait_ready()
        assert ca.status()["warnings"] == []


def test_the_bundle_for_another_cluster_has_no_extra_roots(tmp_path):
    partner = pem(make_ca("Partner").certificate)
    (tmp_path / "extra.pem").write_bytes(partner)
    with Ca(tmp_path, "--extra-roots", tmp_path / "extra.pem") as ca:
        assert ca.run("root", "bundle", "--own").stdout.encode() + partner == ca.bundle()
