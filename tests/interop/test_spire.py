"""Citadel and SPIRE as partners. Each is given the other's bundle once, and learns all else from its endpoint."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from cryptography import x509
from spiffe import JwtBundle, JwtSvid, TrustDomain, WorkloadApiClient

from tests.interop.network import HUB_ADDRESS, Network
from tests.interop.programs import needs
from tests.interop.spire import DOMAIN, ENDPOINT_ID, Spire
from tests.testbed.agent import Agent
from tests.testbed.authorities import openssl_accepts, pem
from tests.testbed.ca import Ca
from tests.testbed.process import wait_for

pytestmark = [needs(Spire), pytest.mark.timeout(600)]
OURS = "shop.example"
# SPIRE polls no oftener than every 15 seconds. Five of these hints outlast that.
SETTINGS = {
    "TRUST_DOMAIN": OURS,
    "DEFAULT_WORKLOAD_CERT_TTL": "20s",
    "CITADEL_ROTATION_MARGIN": "2s",
    "CITADEL_BUNDLE_ENDPOINT": f"{HUB_ADDRESS}:8443",
    "CITADEL_BUNDLE_REFRESH_HINT": "5s",
    "CITADEL_JWT_ISSUER": "https://shop.example",
    "no_proxy": "*",
}


class Partnership:
    def __init__(self, network, folder):
        self.spire = spire = Spire(network, folder)
        self.ca = ca = network.enter_context(Ca(folder / "citadel", env=SETTINGS))
        self.token = ca.token("store/web")
        (folder / "bank.json").write_text(spire.run("bundle show -format spiffe"))
        (folder / "shop.json").write_text(ca.run("root", "bundle", "--format", "spiffe").stdout)
        endpoint = "--url", spire.url, "--endpoint-id", ENDPOINT_ID
        ca.run("federate", "add", DOMAIN, *endpoint, "--bundle", folder / "bank.json", "--yes")
        spire.run(
            f"federation create -trustDomain {OURS} -bundleEndpointURL https://{HUB_ADDRESS}:8443 "
            f"-bundleEndpointProfile https_spiffe -endpointSpiffeID spiffe://{OURS}/citadel/bundle-endpoint "
            "-trustDomainBundlePath shop.json -trustDomainBundleFormat spiffe"
        )
        agent = Agent(folder / "agent", ca.address, ca.state / "root-cert.pem", self.token, "--ttl", "20s")
        network.enter_context(agent).ready()
        self.workload = network.enter_context(WorkloadApiClient(f"unix://{agent.socket}"))
        wait_for(self.their_roots_here, "the agent to have the partner's roots")

    def their_roots_here(self):
        bundle = self.workload.fetch_x509_bundles().get_bundle_for_trust_domain(TrustDomain(DOMAIN))
        return set(bundle.x509_authorities) if bundle else set()

    def our_roots_there(self):
        return set(x509.load_pem_x509_certificates(self.spire.fetched(OURS)))

    def our_svid(self):
        return "".join(self.ca.sign(self.token, roots=self.ca.bundle())[:-1]).encode()

    def until(self, condition, what):
        """Meanwhile, each side's newest SVID must verify under what the other has fetched."""

        def holds():
            assert openssl_accepts(self.our_svid(), self.spire.fetched(OURS))
            assert openssl_accepts(self.spire.x509_svid(), pem(*self.their_roots_here()))
            return condition()

        wait_for(holds, what, 180, interval=0.5)


@pytest.fixture
def both():
    if os.geteuid():
        pytest.fail(f"this test makes network namespaces: run it as root, or unset {Spire.variable}")
    # The paths of sockets must be short.
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        yield Partnership(network, Path(folder))


def test_each_follows_the_other_through_a_root_change_and_verifies_its_svids(both):
    spire, ca = both.spire, both.ca

    def our_roots():
        return set(x509.load_pem_x509_certificates(ca.bundle()))

    their_old_roots, our_old_roots = spire.roots(), our_roots()
    their_old_svid, our_old_svid = spire.x509_svid(), both.our_svid()

    old = spire.authority("show")["active"]["authority_id"]
    new = spire.authority("prepare")["prepared_authority"]["authority_id"]
    both.until(lambda: len(both.their_roots_here()) == 2, "Citadel to fetch SPIRE's next root")
    spire.authority(f"activate -authorityID {new}")
    spire.authority(f"taint -authorityID {old}")
    both.until(lambda: "Server SVID signed using a tainted" in spire.process.output(), "SPIRE's endpoint to renew")
    spire.authority(f"revoke -authorityID {old}")
    both.until(lambda: both.their_roots_here() == spire.roots(), "Citadel to drop SPIRE's old root")
    assert both.their_roots_here().isdisjoint(their_old_roots)
    assert not openssl_accepts(their_old_svid, pem(*both.their_roots_here()))

    ca.run("root", "rotate", "--yes")
    both.until(lambda: both.our_roots_there().isdisjoint(our_old_roots), "SPIRE to drop Citadel's old root")
    assert both.our_roots_there() == our_roots()
    began = x509.load_pem_x509_certificate(our_old_svid).not_valid_before_utc
    assert not openssl_accepts(our_old_svid, spire.fetched(OURS), began)

    [partner] = json.loads(ca.run("federate", "list", "--output", "json").stdout)
    assert (partner["problem"], "Error updating bundle" in spire.process.output()) == ("", False)
    assert str(both.workload.validate_jwt_svid(spire.jwt_svid("shop"), "shop").spiffe_id) == f"spiffe://{DOMAIN}/api"
    keys = [key | {"use": "sig"} for key in json.loads(spire.fetched(OURS, "spiffe"))["keys"] if "kid" in key]
    fetched = JwtBundle.parse(TrustDomain(OURS), json.dumps({"keys": keys}).encode())
    ours = JwtSvid.parse_and_validate(both.workload.fetch_jwt_svid({"bank"}).token, fetched, {"bank"})
    assert str(ours.spiffe_id) == f"spiffe://{OURS}/ns/store/sa/web"
