import json
import re
from datetime import datetime

import pytest

from citadel.durations import format_time, utc_now
from tests.testbed.ca import Ca, leaf_of
from tests.testbed.ledger import Load, certs, entry, filled, serial_of, spiffe
from tests.testbed.process import citadel, wait_for


def written(ca, count):
    wait_for(lambda: ca.metric("citadel_ledger_written_total") >= count, "the ledger to catch up")


def test_default_records_say_who_renewed_between_two_times(tmp_path):
    with Ca(tmp_path) as ca:
        other, token = ca.token("shop/pay"), ca.token("shop/cart")
        ca.sign(other)
        start, reply, end = utc_now(), ca.sign(token), utc_now()
        ca.sign(other)
    # The CA has stopped: the last entries were written on the way out.
    (found,) = certs(ca, "--since", start.isoformat(), "--until", end.isoformat())
    (line,) = [line for line in ca.events("issued") if line["serial"] == serial_of(reply)]
    for record in (found, line):
        assert record["serial"] == serial_of(reply)
        assert record["identity"] == record["caller"] == spiffe("shop/cart")
        assert record["peer"] == "127.0.0.1"
    assert start <= datetime.fromisoformat(line["timestamp"]) <= end
    assert found["expires_at"] == format_time(leaf_of(reply).not_valid_after_utc)
    assert len(certs(ca)) == 3
    signature = token.rpartition(".")[2]
    assert signature not in ca.process.output()
    assert signature.encode() not in (ca.state / "ledger.sqlite").read_bytes()


def test_status_counts_who_has_moved_and_names_who_has_not(tmp_path):
    with Ca(tmp_path) as ca:
        prompt, late = ca.token("shop/cart"), ca.token("shop/pay")
        ca.sign(prompt)
        old = ca.sign(late)
        (old_root,) = re.findall(r"Signer: .* \[(\w+)\]", ca.run("root", "status").stdout)
        ca.run("root", "rotate", "--yes")
        wait_for(lambda: ca.bundle() != ca.first_bundle, "the new root")
        wait_for(lambda: leaf_of(ca.sign(prompt)).issuer != leaf_of(old).issuer, "the new root to sign")
        written(ca, len(ca.events("issued")))

        status, expiry = ca.status(), format_time(leaf_of(old).not_valid_after_utc)
        behind = f"{spiffe('shop/pay')} at 127.0.0.1: epoch 1, until {expiry}"
        assert status["holders"] == {"moved": 1, "total": 2, "behind": [behind]}
        assert status["waiting_for"][0]["until"] > expiry
        assert f"not yet: {behind}" in ca.run("root", "status").stdout
        assert [each["serial"] for each in certs(ca, "--root", old_root, "--namespace", "shop")][-2] == serial_of(old)

        # The old root stays for as long as the horizon says, whatever the ledger says and whether or not it answers.
        blind = json.loads(ca.run("root", "status", "-o", "json", "--ledger", f"sqlite:{tmp_path / 'typo'}").stdout)
        assert (blind["holders"], blind["waiting_for"]) == (None, status["waiting_for"])
        assert "there is no ledger at" in blind["warnings"][0]


def test_two_replicas_lose_no_request_and_no_entry_while_their_database_restarts(tmp_path, postgres):
    env = {"CITADEL_LEDGER": postgres.new_database()}
    with Ca(tmp_path, env=env) as one, Ca(tmp_path, env=env) as other:
        token, replicas = one.token(), (one, other)
        with Load(one, token) as first, Load(other, token) as second:
            for ca in replicas:
                written(ca, 20)
            postgres.stop()
            try:
                for ca in replicas:
                    wait_for(lambda ca=ca: ca.metric("citadel_ledger_up") == 0, "the outage to show")
                    wait_for(lambda ca=ca: ca.metric("citadel_ledger_backlog") > 50, "issuance to go on")
                    assert ca.get("/ready")[0] == 200
                down = one.run("certs", env=env, check=False)
            finally:
                postgres.start()
            for ca in replicas:
                wait_for(lambda ca=ca: ca.metric("citadel_ledger_up") == 1, "the replica to reconnect")
        for ca, load in ((one, first), (other, second)):
            written(ca, len(load.serials))
            assert (load.failures, ca.metric("citadel_ledger_dropped_total")) == ([], 0)
    found = certs(one, "--ledger", env["CITADEL_LEDGER"], "--limit", 10**6)
    assert sorted(each["serial"] for each in found) == sorted(first.serials + second.serials)
    assert (down.returncode, down.stderr.count("\n")) == (1, 1)
    assert "cannot use the ledger postgresql://127.0.0.1" in down.stderr
    assert "hunter2" not in down.stderr + one.process.output()
    assert not (one.state / "ledger.sqlite").exists()


def test_a_ca_whose_ledger_never_opens_issues_and_audits_all_the_same(tmp_path):
    (tmp_path / "damaged").write_text("not a database" * 100)
    with Ca(tmp_path, "--ledger", f"sqlite:{tmp_path / 'damaged'}") as ca:
        serial = serial_of(ca.sign(ca.token()))
        assert (ca.metric("citadel_ledger_up"), ca.metric("citadel_ledger_backlog")) == (0, 1)
    assert [line["serial"] for line in ca.events("issued")] == [serial]
    assert [line["certificates"] for line in ca.events() if "certificates" in line] == [1]


def test_callers_text_reaches_the_terminal_only_as_text(tmp_path):
    hostile = entry(0xABC, caller="istio-system/ztunnel", pod="\x1b[2J[red]\nforged", node="\u202e\x07")
    with filled(f"sqlite:{tmp_path / 'ledger.sqlite'}", hostile, entry(1, life=utc_now() - utc_now())):
        table, narrow = (
            citadel("certs", "--state", tmp_path, env={"COLUMNS": width, "FORCE_COLOR": "1"}).stdout
            for width in ("400", "40")
        )
        report = citadel("certs", "--state", tmp_path, "--output", "json", "--all", "--limit", 1)
    heading, row = table.splitlines()
    assert heading.split() == ["IDENTITY", "POD", "NODE", "SERIAL", "ISSUER", "ISSUED", "EXPIRES", "REVOKED"]
    assert row.split()[:5] == [hostile.identity, "via", r"\x1b[2J[red]\nforged", r"\u202e\x07", "abc"]
    assert (r"\x1b[2J[red]\nforged" in narrow, narrow.replace("\n", "").isprintable()) == (True, True)
    assert len(json.loads(report.stdout)) == 1
    assert "raise --limit" in report.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "there is no ledger at"),
        (["--ledger", "off"], "no ledger is named"),
        (["--ledger", "mysql://citadel:hunter2@localhost"], "names no ledger"),
        (["--since", "1h", "--until", "2h"], "swap them"),
    ],
)
def test_a_mistake_gets_a_message_and_not_an_empty_list(tmp_path, flags, message):
    result = citadel("certs", "--state", tmp_path, *flags, check=False)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "hunter2" not in result.stderr


def test_a_search_before_the_ledger_began_says_which_period_it_cannot_answer_for(tmp_path):
    with filled(f"sqlite:{tmp_path / 'ledger.sqlite'}", entry(1, issued_at=1767225600000)):
        early = citadel("certs", "--state", tmp_path, "--until", "2025-12-31", "--output", "json")
        late = citadel("certs", "--state", tmp_path, "--since", "2026-01-01")
    assert json.loads(early.stdout) == []
    assert "cannot answer for what was issued before 2026-01-01T00:00:00Z" in early.stderr
    assert late.stderr == ""
