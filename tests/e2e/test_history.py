"""`citadel history`, and the copies that replicas make of it."""

import csv
import getpass
import io
import json
import shutil
import socket
from contextlib import closing, suppress

from citadel.durations import utc_now
from citadel.ledger.actions import recorded_actions
from citadel.ledger.database import LedgerError
from citadel.ledger.location import connector, locate, parse_choice
from citadel.store.base import load, update
from citadel.store.folder import FolderStore
from citadel.trust.actions import MAX_ACTIONS, with_action
from citadel.trust.state import Author
from tests.testbed.authorities import make_ca
from tests.testbed.ca import Ca
from tests.testbed.process import citadel, until, wait_for
from tests.testbed.site import Site

REASON = '=HYPERLINK("x"), für [bold]Ünal;+1'


def history(ca, *flags):
    return json.loads(ca.run("history", "--output", "json", *flags).stdout)


def test_each_kind_of_change_says_who_made_it_and_why_in_every_form(tmp_path):
    backup = tmp_path / "backup.json"
    with Ca(tmp_path, env={"SUDO_USER": ""}) as ca:
        commands = {
            "token": ["token", "shop/cart"],
            "denial": ["deny", "add", "--namespace", "shop", "--yes"],
            "export": ["root", "export", "--to", tmp_path / "cacerts", "--yes"],
            "release": ["root", "release", "--all", "--yes"],
            "revocation": ["revoke", "--serial", "ab", "--yes"],
            "rotation": ["root", "rotate", "--yes"],
            "backup": ["root", "backup", "--to", backup],
        }
        token, *_ = [ca.run(*each, "--reason", REASON, env={"SUDO_USER": "alice"}).stdout for each in commands.values()]
        wait_for(lambda: len(ca.events("action")) == len(commands), "the audit lines")
    actions, alice = history(ca), f"alice@{socket.gethostname()}"
    assert [action["kind"] for action in actions] == list(commands)
    assert {(each["actor"], each["actor_source"], each["reason"]) for each in actions} == {(alice, "login", REASON)}
    assert [{name: line[name] for name in actions[0]} for line in ca.events("action")] == actions
    assert "The namespace shop is denied" in actions[1]["what"]
    assert token.strip() not in (ca.state / "state.json").read_text() + ca.process.output()

    [row] = csv.DictReader(io.StringIO(ca.run("history", "--kind", "denial", "--since", "7d", "-o", "csv").stdout))
    assert (row["actor"], row["reason"]) == (alice, "'" + REASON.replace(";", ";'"))
    narrow = ca.run("history", env={"COLUMNS": "80"}).stdout
    # A word that is too long for a line, such as a path, stays whole.
    assert [line for line in narrow.splitlines() if len(line) > 80 and " " in line.strip()] == []
    assert narrow.count(f"why: {REASON}") == len(commands)

    restored = Ca(tmp_path / "elsewhere")
    restored.run("root", "restore", "--from", backup, "--yes", env={"SUDO_USER": ""})
    *before, last = history(restored)
    assert (before, last["kind"], last["actor"].partition("@")[0]) == (actions, "restore", getpass.getuser())


def test_a_rotation_that_a_replica_starts_is_put_down_to_it(tmp_path):
    root = make_ca("Root")
    files = make_ca("First", root).save(tmp_path / "cacerts")
    with Ca(tmp_path, "--cacerts", files) as ca:
        shutil.copytree(make_ca("Second", root).save(tmp_path / "next"), files, dirs_exist_ok=True)
        [line] = wait_for(lambda: ca.events("action"), "the audit line")
    assert (line["kind"], line["actor_source"], "Second" in line["what"]) == ("rotation", "replica", True)


async def test_the_ledger_keeps_what_the_state_has_dropped(tmp_path, ledger_url):
    def many(state):
        for _ in range(MAX_ACTIONS):
            state = with_action(state, "token", "Another", Author("script", "login"), utc_now())
        return state

    def copied(state_id):
        location = locate(parse_choice(ledger_url), tmp_path)
        with suppress(LedgerError), closing(connector(location, writing=False)()) as database:
            return recorded_actions(database, state_id)

    with Ca(tmp_path, "--ledger", ledger_url) as ca:
        ca.run("token", "shop/cart", "--reason", REASON)
        state = await load(store := FolderStore(ca.state))
        await until(lambda: copied(state.id), interval=0.2)
    assert len((await update(store, many)).journal.history) == MAX_ACTIONS
    whole = ca.run("history", "--output", "json", "--ledger", ledger_url)
    assert (json.loads(whole.stdout)[0]["reason"], whole.stderr) == (REASON, "")
    assert "earlier actions are missing (1)" in ca.run("history", "--ledger", "off").stderr


def test_the_api_server_names_the_actor_and_a_reader_still_gets_a_token_and_a_backup(tmp_path, cluster, namespace):
    def run_as(account, verbs, *command):
        cluster.grant(namespace, account, [{"apiGroups": [""], "resources": ["secrets"], "verbs": verbs}])
        return citadel(*command, "--state", ca.state, "--kubeconfig", cluster.kubeconfig(account=(namespace, account)))

    with Site(cluster, namespace, tmp_path).replica("--join-tokens") as ca:
        run_as("on-call", ["get", "patch"], "deny", "add", "--namespace", "shop", "--yes")
        token = run_as("reader", ["get"], "token", "vm/db")
        backup = run_as("reader", ["get"], "root", "backup", "--to", tmp_path / "backup.json")
        assert ca.sign(token.stdout.strip())
    assert all("will not be in `citadel history`" in each.stderr for each in (token, backup))
    [action] = history(ca)
    assert (action["actor"], action["actor_source"]) == (f"system:serviceaccount:{namespace}:on-call", "kubernetes")
    assert json.loads((tmp_path / "backup.json").read_text())
