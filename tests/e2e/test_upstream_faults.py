"""A running CA, an upstream that answers badly or late, and what `status` and `doctor` say of it."""

import base64
import json
from contextlib import contextmanager
from datetime import timedelta

import pytest
from cryptography import x509

from citadel.durations import utc_now
from citadel.pki.paths import issued_by
from citadel.trust.codec import decode
from tests.testbed.authorities import cross_certificate, make_ca, pem
from tests.testbed.ca import Ca, leaf_of
from tests.testbed.process import citadel, wait_for
from tests.testbed.site import Site

ELSEWHERE = x509.NameConstraints([x509.UniformResourceIdentifier("other.example")], None)


class UnderVault:
    """A replica whose state is a folder, and the mount that it asks with a token."""

    def __init__(self, vault, folder):
        self.vault, self.mount = vault, vault.mount_pki()
        self.token = vault.token(f"{self.mount}/root/sign-intermediate")
        (folder / "token").write_text(self.token)
        self.flags = ["--upstream", f"vault:{self.mount}", "--vault-token-file", folder / "token"]
        self.ca = Ca(folder, *self.flags, "--upstream-timeout", "3s", "--log-level", "debug", env=vault.env)
        self.root = make_ca("Corporate root")
        vault.import_issuer(self.mount, self.root)

    def stored(self):
        return (self.ca.state / "state.json").read_bytes()

    def state(self):
        return decode(self.stored(), "test")

    @contextmanager
    def issuing_as(self, authority):
        self.vault.import_issuer(self.mount, authority)
        yield

    def doctor(self):
        result = self.ca.run(
            "doctor", *self.flags, "--upstream-timeout", "2s", "-o", "json", env=self.vault.env, check=False
        )
        (check,) = json.loads(result.stdout)["checks"]
        assert result.returncode == (check["verdict"] == "failed")
        return f"{check['verdict']}: {check['detail']}"


def test_each_bad_answer_gets_a_clear_error_and_the_present_signer_goes_on(vault, tmp_path):
    under = UnderVault(vault, tmp_path)
    faults = {
        "within one leaf lifetime (24h)": under.issuing_as(make_ca("Ending", under.root, life=timedelta(hours=5))),
        "which is not among the roots": under.issuing_as(make_ca("Imported", make_ca("Offline"))),
        "leads to the root 'CN=Stranger": under.issuing_as(make_ca("Stranger")),
        "name constraints": under.issuing_as(make_ca("Constrained", under.root, more=[ELSEWHERE])),
        "unseal Vault": vault.sealed(),
        "no answer in 3s": vault.hung(),
    }
    with under.ca as ca:
        before, token = under.state().target, ca.token()
        assert ca.metric("citadel_upstream_renewal_timestamp_seconds") == before.renews_at.timestamp()
        for words, fault in faults.items():
            with fault:
                ca.run("root", "rotate", "--yes")
                ca.process.wait_until(lambda words=words: words in under.state().renewal.job.problem, words, timeout=30)
                assert issued_by(leaf_of(ca.sign(token)), before.authority.signer)
                assert under.token.encode() not in under.stored()
        (warning,) = ca.status()["warnings"]
        assert ("the signer has 719h" in warning, "no answer in 3s" in warning) == (True, True)
        wait_for(lambda: ca.metric("citadel_upstream_failures") >= len(faults), "each failure to be counted")
        assert utc_now().timestamp() - ca.metric("citadel_upstream_last_failure_timestamp_seconds") < 60
        assert ca.metric("citadel_upstream_renewal_timestamp_seconds") <= utc_now().timestamp()
        assert under.state().target == before

        vault.import_issuer(under.mount, make_ca("Mended", under.root))
        ca.run("root", "rotate", "--yes")
        wait_for(lambda: under.state().target != before, "a good answer")
    assert under.token not in ca.process.output()


def test_pinned_roots_supply_what_vault_lacks_and_refuse_any_other(vault, tmp_path):
    under, offline = UnderVault(vault, tmp_path), make_ca("Offline")
    (tmp_path / "roots.pem").write_bytes(pem(offline.certificate))
    under.ca.flags += ["--upstream-roots", tmp_path / "roots.pem"]
    vault.import_issuer(under.mount, make_ca("Imported", offline))
    with under.ca as ca:
        vault.import_issuer(under.mount, make_ca("Stranger"))
        ca.run("root", "rotate", "--yes")
        assert "--upstream-roots" in wait_for(lambda: under.state().renewal.job.problem, "a refusal")
        assert (ca.bundle(), under.state().target.authority.root) == (pem(offline.certificate), offline.certificate)


def test_a_wrong_pin_costs_vault_one_signature_and_its_cross_signed_root_is_a_quick_rotation(vault, tmp_path):
    under, pins = UnderVault(vault, tmp_path), tmp_path / "roots.pem"
    pins.write_bytes(pem(under.root.certificate))
    under.ca.flags += ["--upstream-roots", pins]
    with under.ca as ca:
        vault.import_issuer(under.mount, new := make_ca("New root"))
        cross = cross_certificate(new, under.root)
        vault.request("POST", f"{under.mount}/issuers/import/cert", {"pem_bundle": pem(cross).decode()})
        pins.write_bytes(pem(make_ca("Mistaken").certificate))
        ca.run("root", "rotate", "--yes")
        wait_for(lambda: under.state().renewal.job.failures >= 2, "the answer to be refused twice")
        pins.write_bytes(pem(under.root.certificate, new.certificate))
        wait_for(lambda: under.state().newest.config.authority.root == new.certificate, "the new root to sign")
    assert under.state().newest.config.chain == (*vault.signed(under.mount)[1:], cross)


def test_doctor_tells_a_sound_vault_from_a_hung_one_before_there_is_a_state_and_has_nothing_signed(vault, tmp_path):
    under = UnderVault(vault, tmp_path)
    assert under.doctor().startswith("ok: logged in")
    with vault.hung():
        assert under.doctor() == f"failed: vault:{under.mount} gave no answer in 2s"
    assert (vault.signed(under.mount), under.ca.state.exists()) == ([], False)


@pytest.fixture
def site(cluster, namespace, tmp_path):
    return Site(cluster, namespace, tmp_path)


def test_a_first_start_outlasts_a_denial_and_a_restart_while_it_waits_for_approval(site, cert_manager):
    flags = ["--upstream", "cert-manager:Issuer/corporate", "--upstream-timeout", "3s"]
    env = {"DEFAULT_WORKLOAD_CERT_TTL": "20s"}  # It sets how often a waiting request is read.
    with site.replica(*flags, env=env, wait=False) as ca:
        (denied,) = wait_for(cert_manager.unanswered, "a request")
        cert_manager.conclude(denied, ("Denied", "True", "Policy"))
        (waiting,) = wait_for(cert_manager.unanswered, "a new request")
        wait_for(lambda: site.state().renewal.job.undecided, "the wait to be stored")
        renewal = ca.status()["renewal"]
        assert ("was denied" in renewal["problem"], "waiting for approval" in renewal["undecided"]) == (True, True)
        report = citadel("doctor", *ca.where, *flags, "--istio-namespace", site.namespace, check=False).stdout
        assert ("there is no Issuer/corporate" in report, "has not started" in report) == (True, True)
        assert ca.get("/ready")[0] == 503
    certificate = cert_manager.sign(waiting)
    with site.replica(*flags, env=env) as ca:
        assert issued_by(leaf_of(ca.sign(site.token("web"))), certificate)
        report = citadel("doctor", *ca.where, "--istio-namespace", site.namespace, check=False).stdout
        assert "the CA asks cert-manager:Issuer/corporate" in report
    assert list(cert_manager.requests()) == [waiting]
    # Some issuers pass on the CSR alone, and cert-manager wants its usages to be exactly those of the spec.
    csr = x509.load_pem_x509_csr(base64.b64decode(cert_manager.requests()[waiting]["spec"]["request"]))
    assert [(each.critical, each.value) for each in csr.extensions] == [
        (True, x509.BasicConstraints(ca=True, path_length=0)),
        (True, x509.KeyUsage(False, False, False, False, False, True, True, False, False)),
    ]
