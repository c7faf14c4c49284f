"""What release 7e35a3e stored still opens, whole.

That release wrote `stored-7e35a3e/` once. Never regenerate it. Its keys and its token were made for these tests and
were never used anywhere else. The certificates and the token last for 90 years or more.
"""

import json
import shutil
from pathlib import Path

import pytest
from cryptography import x509

from tests.testbed.agent import Agent
from tests.testbed.authorities import openssl_accepts
from tests.testbed.ca import Ca, leaf_of, refusal_of
from tests.testbed.process import citadel

STORED = Path(__file__).with_name("stored-7e35a3e")
ROOTS = STORED / "output-certs/root-cert.pem"
TOKEN = (STORED / "join-token").read_text().strip()


def stored_json(name):
    return json.loads((STORED / name).read_text())


def with_fields_of(old, new):
    """Today's rows, less any field that the release's rows did not have."""
    return [{name: row[name] for name in old[0]} for row in new]


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    """A CA that runs on the release's state, of which its backup is a copy, and on its ledger."""
    ca = Ca(tmp_path_factory.mktemp("restored"))
    ca.state.mkdir(mode=0o700)
    shutil.copy(STORED / "backup.json", ca.state / "state.json")
    shutil.copy(STORED / "ledger.sqlite", ca.state)
    with ca:
        yield ca


def test_the_state_signs_under_its_root_for_the_holder_of_the_join_token(ca):
    reply = ca.sign(TOKEN, roots=ROOTS.read_bytes())
    names = leaf_of(reply).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [name.value for name in names] == ["spiffe://cluster.local/ns/shop/sa/web"]
    assert reply[-1] == ROOTS.read_text()
    assert openssl_accepts(reply[0].encode(), ROOTS.read_bytes())


def test_the_backup_is_restored_with_its_root_and_its_deny_list(tmp_path):
    (restored := Ca(tmp_path)).run("root", "restore", "--from", STORED / "backup.json", "--yes")
    assert (restored.bundle(), "banned" in restored.run("deny", "list").stdout) == (ROOTS.read_bytes(), True)


def test_the_state_keeps_its_deny_list(ca):
    denials = stored_json("deny-list.json")
    assert with_fields_of(denials, json.loads(ca.run("deny", "list", "--output", "json").stdout)) == denials
    refusal_of(lambda: ca.sign(ca.token("banned/web")))
    ca.process.wait_until(lambda: "denied" in [line["reason"] for line in ca.events("refused")], "the audit line")


def test_the_ledger_keeps_its_entries_and_takes_new_ones(ca):
    serial = f"{leaf_of(ca.sign(TOKEN)).serial_number:x}"

    def entries_with_the_new_one():
        entries = json.loads(citadel("certs", "--state", ca.state, "--all", "--output", "json").stdout)
        return serial in [entry["serial"] for entry in entries] and entries

    old = stored_json("certs.json")
    entries = ca.process.wait_until(entries_with_the_new_one, "the new entry")
    assert with_fields_of(old, entries[-len(old) :]) == old


def test_an_agent_with_no_token_serves_the_identity_in_the_stored_folder(ca, tmp_path):
    folder = shutil.copytree(STORED / "output-certs", tmp_path / "certs", symlinks=True)
    with Agent(tmp_path, ca.address, ROOTS, None, "--output-certs", folder) as agent:
        served = agent.ready().secret("default").tls_certificate
        assert served.certificate_chain.inline_bytes == (STORED / "output-certs/cert-chain.pem").read_bytes()
        assert served.private_key.inline_bytes == (STORED / "output-certs/key.pem").read_bytes()
        assert agent.roots() == x509.load_pem_x509_certificates(ROOTS.read_bytes())
