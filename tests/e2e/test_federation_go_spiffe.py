"""go-spiffe's federation package as the partner: it reads our endpoint, and we follow those that it serves."""

import base64
import json
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPSConnection

import pytest
from cryptography import x509

from citadel.trust.codec import decode
from citadel.trust.partners import find_partner
from tests.testbed.authorities import make_ca, pem
from tests.testbed.ca import Ca
from tests.testbed.partner import save_leaf
from tests.testbed.process import Process, free_port, wait_for

OURS = "spiffe://shop.example/citadel/bundle-endpoint"
WEB_CA = make_ca("Web")


def shop(folder, *flags):
    port = free_port()
    # Short leaves allow polls a second apart.
    env = {"TRUST_DOMAIN": "shop.example", "DEFAULT_WORKLOAD_CERT_TTL": "10s", "no_proxy": "127.0.0.1"}
    ca = Ca(folder, "--bundle-endpoint", f"127.0.0.1:{port}", *flags, env=env)
    ca.port, ca.url = port, f"https://127.0.0.1:{port}/"
    return ca


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with shop(tmp_path_factory.mktemp("shop"), "--jwt-issuer", "https://shop.example") as ca:
        yield ca


@pytest.fixture
def go_fetch(go_partner, tmp_path):
    """Gives the bundle as go-spiffe understood it, or its error."""

    def fetch(ca, roots, *endpoint_id):
        (tmp_path / "trusted.pem").write_bytes(roots)
        command = [go_partner, "fetch", "shop.example", ca.url, tmp_path / "trusted.pem", *endpoint_id]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return result.stderr if result.returncode else json.loads(result.stdout)

    return fetch


def roots_in(bundle):
    return pem(*(x509.load_der_x509_certificate(base64.b64decode(k["x5c"][0])) for k in bundle["keys"] if "x5c" in k))


def partner(ca, domain):
    return find_partner(decode((ca.state / "state.json").read_bytes(), "state"), domain)


def test_go_spiffe_fetches_our_bundle_by_https_spiffe_and_only_under_our_id_and_roots(ca, go_fetch):
    wait_for(lambda: len(go_fetch(ca, ca.bundle(), OURS)["keys"]) == 2, "the first JWT key")
    bundle = go_fetch(ca, ca.bundle(), OURS)
    assert bundle == json.loads(ca.run("root", "bundle", "--format", "spiffe").stdout)
    assert (roots_in(bundle), bundle["keys"][1]["use"], bundle["spiffe_refresh_hint"]) == (ca.bundle(), "jwt-svid", 300)
    assert "unexpected ID" in go_fetch(ca, ca.bundle(), "spiffe://shop.example/other")
    assert "unknown authority" in go_fetch(ca, pem(WEB_CA.certificate), OURS)


def test_go_spiffe_fetches_our_bundle_by_https_web_through_a_change_of_the_supplied_certificate(tmp_path, go_fetch):
    leaf, later = save_leaf(tmp_path / "web.pem", WEB_CA, "127.0.0.1"), make_ca("Later")
    with shop(tmp_path, "--bundle-endpoint-cert", leaf, "--bundle-endpoint-key", leaf) as ca:
        assert roots_in(go_fetch(ca, pem(WEB_CA.certificate))) == ca.bundle()
        assert "unknown authority" in go_fetch(ca, pem(later.certificate))
        save_leaf(tmp_path / "next.pem", later, "127.0.0.1").replace(leaf)
        wait_for(lambda: "keys" in go_fetch(ca, pem(later.certificate)), "the new certificate")


def test_after_an_emergency_only_the_new_bundle_verifies_our_endpoint(tmp_path, go_fetch):
    with shop(tmp_path) as ca:
        stolen = ca.bundle()
        ca.run("root", "rotate", "--emergency", "--yes")
        wait_for(lambda: "unknown authority" in go_fetch(ca, stolen, OURS), "the endpoint's new certificate")
        assert roots_in(go_fetch(ca, ca.bundle(), OURS)) == ca.bundle() != stolen


@pytest.mark.parametrize("profile", ["spiffe", "web"])
def test_we_follow_go_spiffes_endpoint_through_a_new_root_and_keep_its_bundle_while_it_is_down(
    ca, go_partner, go_fetch, tmp_path, profile
):
    domain, old, new = f"{profile}.example", make_ca("Old"), make_ca("New")
    address, endpoint, roots = f"127.0.0.1:{free_port()}", f"spiffe://{domain}/spire/server", tmp_path / "roots.pem"

    def publish(*authorities):
        (tmp_path / "next.pem").write_bytes(pem(*(each.certificate for each in authorities)))
        (tmp_path / "next.pem").replace(roots)

    def serving(root):
        issuer, name = (root, endpoint) if profile == "spiffe" else (WEB_CA, "127.0.0.1")
        leaf = save_leaf(tmp_path / "leaf.pem", issuer, name)
        return Process([go_partner, "serve", domain, address, roots, leaf, leaf], tmp_path / "go.log")

    def see(*authorities):
        wanted = tuple(each.certificate for each in authorities)
        wait_for(lambda: (p := partner(ca, domain)).refreshed and p.bundle.roots == wanted and not p.problem, "a poll")

    publish(old)
    (tmp_path / "web.pem").write_bytes(pem(WEB_CA.certificate))
    how = {"spiffe": ["--endpoint-id", endpoint, "--bundle", roots], "web": ["--web-roots", tmp_path / "web.pem"]}
    with serving(old):
        ca.run("federate", "add", domain, "--url", f"https://{address}/", *how[profile], "--yes")
        see(old)
        publish(old, new)
        see(old, new)
        good = partner(ca, domain).bundle
        assert (list(good.jwt_keys), good.sequence) == (["from-go"], roots.stat().st_mtime_ns // 10**6)

    wait_for(lambda: ca.metric("citadel_partner_failing", trust_domain=domain), "a failed poll")
    assert partner(ca, domain).bundle == good
    assert f"the partner {domain} has not been refreshed since" in ca.run("root", "status", check=False).stdout

    # Under https_spiffe, only the fetched bundle can verify the endpoint from here on.
    publish(new)
    with serving(new):
        see(new)
    assert ca.sign(ca.token())[-1].encode() == ca.bundle() == roots_in(go_fetch(ca, ca.bundle(), OURS))
    assert len(x509.load_pem_x509_certificates(ca.bundle())) == 1


def test_our_endpoint_only_reads(ca):
    context = ssl.create_default_context(cadata=ca.bundle().decode())

    def status(method="GET", path="/"):
        with closing(HTTPSConnection("127.0.0.1", ca.port, context=context)) as connection:
            try:
                connection.request(method, path)
                return connection.getresponse().status
            except OSError:
                return None

    assert [status(), status("HEAD"), status("POST"), status(path="/metrics")] == [200, 200, 405, 404]
