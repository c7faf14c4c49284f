"""What release 22a3823 stored still opens, whole: a state in which a leaf is revoked, its ledger, tokens and files.

That release wrote `stored-22a3823/` once. Never regenerate it. Its keys and tokens were made for these tests and were
never used anywhere else. The certificates and the tokens last for 90 years or more.
"""

import json
import shutil
from pathlib import Path

import pytest
from cryptography import x509

from citadel.trust.codec import FORMAT
from tests.release.test_stored_7e35a3e import with_fields_of
from tests.testbed.agent import Agent
from tests.testbed.authorities import openssl_accepts
from tests.testbed.ca import Ca, leaf_of, refusal_of

STORED = Path(__file__).with_name("stored-22a3823")
ROOTS = STORED / "output-certs/root-cert.pem"


def token(name):
    return (STORED / name).read_text().strip()


def reason_for_refusing(ca, name):
    count = len(ca.events("refused"))
    refusal_of(lambda: ca.sign(token(name)))
    return ca.process.wait_until(lambda: ca.events("refused")[count:], "the audit line")[0]["reason"]


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    """A CA that is started on the release's state folder, as in an upgrade."""
    ca = Ca(tmp_path_factory.mktemp("upgraded"))
    ca.state.mkdir(mode=0o700)
    for name in ("state.json", "ledger.sqlite"):
        shutil.copy(STORED / name, ca.state)
    with ca:
        yield ca


def test_the_state_is_upgraded_and_signs_under_its_root_with_the_vms_name(ca):
    reply = ca.sign(token("join-token"), roots=ROOTS.read_bytes())
    names = leaf_of(reply).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [name.value for name in names] == ["spiffe://cluster.local/ns/shop/sa/web", "web.example.com"]
    assert openssl_accepts(reply[0].encode(), ROOTS.read_bytes())
    assert json.loads((ca.state / "state.json").read_bytes())["format"] == FORMAT


def test_tokens_that_had_ended_stay_ended_and_an_unused_one_works_once(ca):
    assert ca.sign(token("one-time-token"))
    reasons = [reason_for_refusing(ca, name) for name in ("one-time-token", "spent-token", "withdrawn-token")]
    assert reasons == ["join_token_spent", "join_token_spent", "join_token_withdrawn"]


@pytest.mark.parametrize(("command", "name"), [("certs --all", "certs.json"), ("history", "history.json")])
def test_the_ledger_keeps_its_certificates_and_its_history(ca, command, name):
    old = json.loads((STORED / name).read_text())
    new = with_fields_of(old, json.loads(ca.run(*command.split(), "--output", "json").stdout))
    assert [row for row in new if row in old] == old


def test_an_agent_serves_the_stored_identity_and_a_new_one_is_told_of_the_revocation(ca, tmp_path):
    folder = shutil.copytree(STORED / "output-certs", tmp_path / "certs")
    with Agent(tmp_path / "old", ca.address, ROOTS, None, "--output-certs", folder) as agent:
        served = agent.ready().secret("default").tls_certificate
        assert served.certificate_chain.inline_bytes == (STORED / "output-certs/cert-chain.pem").read_bytes()

    revoked = x509.load_pem_x509_certificate((STORED / "revoked.pem").read_bytes())
    with Agent(tmp_path / "new", ca.address, ROOTS, token("join-token")) as agent:
        (crl,) = agent.ready().wait_until(agent.crls, "the CRL")
        assert [entry.serial_number for entry in crl] == [revoked.serial_number]
