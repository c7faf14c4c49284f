"""`citadel root csr` and `root rotate --signed`, with `openssl ca` as the corporate root."""

import json
import shutil
from contextlib import ExitStack

import pytest
from cryptography import x509

from tests.testbed.agent import Agent
from tests.testbed.authorities import make_ca, openssl, openssl_accepts, pem, sign_request
from tests.testbed.ca import Ca, leaf_of
from tests.testbed.envoy import MutualTls, Traffic
from tests.testbed.guide import blocks, follow
from tests.testbed.process import citadel, wait_for
from tests.testbed.softhsm import SoftHsm

CONFIG = """
[ca]
default_ca = corporate
[corporate]
database = index.txt
serial = serial
new_certs_dir = .
certificate = root.pem
private_key = root.key
default_md = sha256
default_days = 365
policy = anything
copy_extensions = copy
[anything]
organizationName = optional
commonName = supplied
"""


class OpensslCa:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.root = folder, folder / "root.pem"
        for name, text in {"ca.cnf": CONFIG, "index.txt": "", "serial": "1000\n"}.items():
            (folder / name).write_text(text)
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "root.key"
        usage, subject = "keyUsage=critical,keyCertSign,cRLSign", f"/O=Example/CN={folder.name}"
        openssl("req", "-x509", *key, "-days", 3650, "-subj", subject, "-addext", usage, "-out", "root.pem", cwd=folder)

    def sign(self, csr):
        """The file that `openssl ca` writes, with its text before the PEM."""
        (self.folder / "request").write_text(csr)
        openssl("ca", "-config", "ca.cnf", "-batch", "-in", "request", "-out", "signed.pem", cwd=self.folder)
        return self.folder / "signed.pem"


@pytest.fixture
def corporate(tmp_path):
    return OpensslCa(tmp_path / "corporate")


def renew(ca, corporate, *flags, **options):
    signed = corporate.sign(ca.run("root", "csr", **options).stdout)
    return ca.run("root", "rotate", "--signed", signed, "--yes", *flags, **options)


def signer_in(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def test_the_guide_starts_a_new_mesh(tmp_path):
    printed = "".join(follow(block, tmp_path) for block in blocks("guides/corporate-root.md", "By hand"))
    assert blocks("guides/corporate-root.md", "By hand", "text")[0] in printed
    with Ca(tmp_path) as ca:
        reply = ca.sign(ca.token())
    assert leaf_of(reply).issuer.rfc4514_string() == "CN=Mesh CA 1,O=Example"
    assert openssl_accepts("".join(reply[:-1]).encode(), (tmp_path / "root.pem").read_bytes())


def test_no_handshake_fails_through_five_renewals_and_a_change_of_root(tmp_path, corporate):
    flags = "--default-ttl", "8s", "--rotation-margin", "1s"
    with ExitStack() as stack:
        ca = stack.enter_context(Ca(tmp_path, *flags))
        stack.enter_context(Ca(tmp_path, *flags))
        agents = [
            stack.enter_context(Agent.of(ca, name, "--ttl", "8s", "--grace-ratio", "0.8")) for name in ("a/web", "a/db")
        ]
        mesh = stack.enter_context(MutualTls(tmp_path, *(agent.ready().socket for agent in agents)))
        traffic = stack.enter_context(Traffic(mesh.ready()))
        second = OpensslCa(tmp_path / "second")
        for number, issuer in enumerate([*6 * [corporate], second]):
            # A certificate under a root that the mesh already has needs no --roots.
            renew(ca, issuer, *(["--roots", issuer.root] if number in (0, 6) else []))
            subject = signer_in(issuer.folder / "signed.pem").subject
            wait_for(lambda subject=subject: mesh.connect().client.issuer == subject, "a leaf of the new signer")
        wait_for(lambda: all(agent.roots() == [signer_in(second.root)] for agent in agents), "the old roots to leave")
    assert (traffic.failures, traffic.rotations >= 5) == ([], True)
    assert len((corporate.folder / "index.txt").read_text().splitlines()) == 6


def test_a_first_request_waits_through_restarts_and_backups_and_no_root_is_generated(tmp_path, corporate):
    ca = Ca(tmp_path, "--trust-domain", "corp.example", wait=False)
    csr = ca.run("root", "csr").stdout
    with ca:
        ca.process.wait_until(lambda: "waits to be signed" in ca.get("/ready")[1], "the reason")
    status = ca.status()
    assert (status["phase"], status["request"]["signed"]) == ("unstarted", False)
    assert "has not started" in ca.run("root", "bundle", check=False).stderr
    backup = ca.run("root", "backup").stdout
    assert "never overwritten" in ca.run("root", "restore", "--yes", stdin=backup, check=False).stderr
    (ca.state / "state.json").unlink()
    ca.run("root", "restore", "--yes", stdin=backup)
    assert ca.run("root", "csr").stdout == csr
    with ca:
        renew(ca, corporate, "--roots", corporate.root)
        ca.wait_ready()
        assert ca.bundle() == corporate.root.read_bytes()
        status = ca.status()
        assert (status["trust_domain"], status["request"]) == ("corp.example", None)


def test_a_first_signer_in_a_secret_must_be_under_the_roots_that_the_mesh_has(tmp_path, cluster, corporate):
    namespace, istiod = cluster.create_namespace(), make_ca("istiod")
    roots = {"metadata": {"name": namespace}, "data": {"root-cert.pem": pem(istiod.certificate).decode()}}
    cluster.request("POST", f"/api/v1/namespaces/{namespace}/configmaps", roots)
    env = {"CITADEL_ISTIO_NAMESPACE": namespace, "PILOT_CA_CERT_CONFIGMAP": namespace}
    state, cacerts = f"secret://{namespace}/state", istiod.save(tmp_path / "cacerts")
    ca = Ca(tmp_path, "--cacerts", cacerts, state=state, kubeconfig=cluster.kubeconfig(), env=env)
    rotate = "root", "rotate", "--signed", corporate.sign(ca.run("root", "csr").stdout), "--roots", corporate.root
    assert "with the mesh's present CA" in ca.run(*rotate, "--yes", env=env, check=False).stderr
    with ca:
        ca.run(*rotate, "--yes")
        wait_for(lambda: ca.status()["phase"] == "overlapping", "a safe rotation")


def test_the_key_is_made_in_the_hsm_and_its_successor_too(tmp_path, corporate):
    hsm = SoftHsm(tmp_path / "hsm")
    ca = Ca(tmp_path, env=hsm.env)
    ca.run("root", "csr", "--key-store", hsm.uri(), env=hsm.env)
    renew(ca, corporate, "--roots", corporate.root, env=hsm.env)
    with ca:
        renew(ca, corporate, "--wait", env=hsm.env)
        subject = signer_in(corporate.folder / "signed.pem").subject
        wait_for(lambda: leaf_of(ca.sign(ca.token())).issuer == subject, "the second signer")
    assert list(hsm.private_keys().values()) == [True, True]
    assert "PRIVATE KEY" not in (ca.state / "state.json").read_text()


@pytest.fixture(scope="module")
def generated_state(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("generated")) as ca:
        return ca.state


@pytest.fixture
def stopped(generated_state, tmp_path):
    """A CA on a generated root, whose replica has stopped."""
    return Ca(tmp_path, state=shutil.copytree(generated_state, tmp_path / "state"))


def test_a_request_is_kept_until_it_is_replaced_or_withdrawn(stopped, corporate):
    first = stopped.run("root", "csr", "--subject", "CN=One, O=Example")
    assert stopped.run("root", "csr").stdout == first.stdout
    assert "Pending: the request for 'CN=One,O=Example'" in stopped.run("root", "status").stdout
    assert "pass --new-key" in stopped.run("root", "csr", "--subject", "CN=Two", check=False).stderr
    stopped.run("root", "csr", "--subject", "CN=Two", "--new-key")
    rotate = "root", "rotate", "--signed", corporate.sign(first.stdout), "--roots", corporate.root, "--yes"
    refusal = stopped.run(*rotate, check=False).stderr
    assert "signed.pem holds no certificate for the pending key: 'CN=One,O=Example' is for key" in refusal
    assert "the request for 'CN=Two'" in refusal
    stopped.run("root", "csr", "--withdraw", "--yes")
    assert "no request is pending" in stopped.run(*rotate, check=False).stderr


def test_a_certificate_given_twice_is_not_said_to_have_lost_its_key(stopped, corporate):
    renew(stopped, corporate, "--roots", corporate.root)
    again = stopped.run("root", "rotate", "--signed", corporate.folder / "signed.pem", "--yes", check=False)
    assert "is the chosen signer already" in again.stderr


def test_a_corporate_root_is_left_only_by_an_explicit_flag(stopped, corporate, tmp_path):
    renew(stopped, corporate, "--roots", corporate.root)
    stopped.run("root", "rotate", "--to", make_ca("files", make_ca("other root")).save(tmp_path / "files"), "--yes")
    wanted = stopped.status()["wanted"]
    for flags in ([], ["--emergency"], ["--key-type", "P-384"]):
        refusal = stopped.run("root", "rotate", "--yes", *flags, check=False).stderr
        assert ("citadel root csr" in refusal, "--self-signed" in refusal) == (True, True)
    assert stopped.status()["wanted"] == wanted
    assert "This leaves the root" in stopped.run("root", "rotate", "--self-signed", "--yes").stdout
    assert stopped.status()["wanted"] != wanted


def test_an_emergency_prints_the_serial_to_revoke_and_status_repeats_it(stopped, corporate):
    renew(stopped, corporate, "--roots", corporate.root)
    printed = renew(stopped, corporate, "--roots", corporate.root, "--emergency").stdout
    assert "have 'CN=corporate,O=Example' revoke serial 10:00" in printed
    assert [each["serial"] for each in stopped.status()["stolen"]] == ["10:00"]


def test_an_emergency_that_leaves_an_upstream_says_that_replicas_will_stay_away(stopped):
    rotate = "root", "rotate", "--emergency", "--self-signed", "--dry-run"
    assert "move back" not in stopped.run(*rotate).stdout
    with Ca(stopped.folder, "--upstream", "exec:false") as ca:
        assert "exec:false is not asked again" in ca.run(*rotate).stdout


def test_an_emergency_beside_a_revocation_says_that_workloads_are_refused_until_they_renew(tmp_path, corporate):
    ca = Ca(tmp_path)
    renew(ca, corporate, "--roots", corporate.root)
    with ca:
        ca.run("revoke", "--serial", "ab", "--sole-issuer", "--yes")
        rotate = "root", "rotate", "--emergency", "--yes", "--signed", corporate.sign(ca.run("root", "csr").stdout)
        printed = ca.run(*rotate, "--dry-run").stdout
        assert ("REFUSE every workload" in printed, "no connection breaks" in printed) == (True, False)
        ca.run("revoke", "--withdraw", "--yes")
        assert "no connection breaks" in ca.run(*rotate).stdout
        assert "since the emergency will be REFUSED" in ca.run("revoke", "--resume", "--sole-issuer", "--yes").stdout


def as_pkcs7(path, data):
    path.write_bytes(data)
    return openssl("crl2pkcs7", "-nocrl", "-certfile", path, "-outform", "DER")


FORMS = {
    "root first": lambda path, chain: pem(*reversed(chain)),
    "shuffled, with repeats": lambda path, chain: pem(chain[1], chain[0], chain[2], chain[0]),
    "from Windows": lambda path, chain: pem(*chain).decode().replace("\n", "\r\n").encode("utf-16"),
    "PKCS#7": lambda path, chain: as_pkcs7(path, pem(*chain)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_chain_may_come_in_any_order_and_form(tmp_path, form):
    state, signed = tmp_path / "state", tmp_path / "signed"
    csr = x509.load_pem_x509_csr(citadel("root", "csr", "--state", state).stdout.encode())
    chain = sign_request(csr, make_ca("issuing CA", make_ca("root")))
    signed.write_bytes(FORMS[form](signed, chain))
    citadel("root", "rotate", "--state", state, "--signed", signed, "--yes")
    stored = json.loads((state / "state.json").read_text())["unstarted"]["renewal"]["request"]["signed"]
    assert (stored["path"], stored["roots"]) == (pem(*chain).decode(), pem(chain[-1]).decode())
