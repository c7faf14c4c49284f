"""The example of docs/guides/federation.md: two Citadels, an agent of each, and real Envoy between them."""

import json
import re
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from tests.testbed.authorities import OutsideCa, pem
from tests.testbed.envoy import MutualTls, Traffic
from tests.testbed.guide import Reader
from tests.testbed.partner import save_leaf
from tests.testbed.process import wait_for

WEB, API = "spiffe://shop.example/ns/store/sa/web", "spiffe://bank.example/ns/payments/sa/api"
QUICK = {
    "DEFAULT_WORKLOAD_CERT_TTL": "8s",
    "SECRET_TTL": "8s",
    "CITADEL_ROTATION_MARGIN": "2s",
    "CITADEL_BUNDLE_REFRESH_HINT": "1s",
}


@pytest.fixture
def reader():
    with Reader("guides/federation.md", QUICK) as reader:
        yield reader


def shape(text):
    return re.sub(r"\d{4}-\S+ \(.*\)", "TIME", text)


def test_two_meshes_talk_through_rotations_of_both_roots_and_neither_can_sign_for_the_other(reader, go_partner):
    folder, names = reader.folder, ("shop", "bank")
    reader.start("1. Serve each bundle", "serving")
    reader.run("2. Exchange the first bundles")
    reader.run("3. Add each as the other's partner")
    wait_for(lambda: all(reader.state(name).federation.partners[0].refreshed for name in names), "the first polls")
    check = "4. Check the first poll"
    assert shape(reader.run(check)) == shape(reader.blocks(check, "text")[0])
    reader.run("5. Start an agent in each mesh")
    reader.start("5. Start an agent in each mesh", "renewed")
    to_bank, to_shop = (
        reader.enter_context(MutualTls(folder, folder / client, folder / server))
        for client, server in (("web.sock", "api.sock"), ("api.sock", "web.sock"))
    )
    old = {name: reader.state(name).newest.config.authority.root for name in names}

    def has_left_its_root(name, other):
        state, seen = reader.state(name), reader.state(other).federation.partners[0].bundle.roots
        return len(state.rotation.epochs) == 1 and seen == state.newest.config.bundle and old[name] not in seen

    with Traffic(to_bank.ready(), 0.1) as outward, Traffic(to_shop.ready(), 0.1) as inward:
        wait_for(lambda: (outward.successes and inward.successes) or outward.failures, "the first handshakes")
        reader.run("6. Rotate the roots")
        wait_for(lambda: has_left_its_root(*names) and has_left_its_root(*names[::-1]), "both rotations", 120, 0.2)
    assert (outward.failures, inward.failures) == ([], [])
    assert (outward.identities, inward.identities) == ({(WEB, API)}, {(API, WEB)})
    assert to_bank.counter("update_rejected") == 0
    last = to_bank.connect()
    assert {last.client.issuer, last.server.issuer}.isdisjoint(root.subject for root in old.values())

    # The partner's real key signs both. Only the domain that they name differs.
    bank = reader.state("bank")
    signer = OutsideCa(bank.newest.config.authority.signer, load_pem_private_key(bank.signing_key.encode(), None))
    leaves = save_leaf(folder / "own.pem", signer, API), save_leaf(folder / "forged.pem", signer, WEB)
    assert [to_shop.admits(leaf) for leaf in leaves] == [True, False]

    def go(*args):
        env = {"SPIFFE_ENDPOINT_SOCKET": f"unix://{folder}/web.sock"}
        return subprocess.check_output([go_partner, *args], env=env, text=True, timeout=60)

    assert go("verify", *leaves).split() == [API, "refused"]
    flat = x509.load_pem_x509_certificates((folder / "shop/root-cert.pem").read_bytes())
    assert flat == [reader.state("shop").newest.config.authority.root]

    # A partner that was away for the whole rotation can still verify the endpoint.
    (folder / "old.pem").write_bytes(pem(old["bank"]))
    url, endpoint = f"https://127.0.0.1:{reader.ports['9443']}/", "spiffe://bank.example/citadel/bundle-endpoint"
    assert len(json.loads(go("fetch", "bank.example", url, folder / "old.pem", endpoint))["keys"]) == 1

    end = "7. End the partnership"
    assert reader.run(end) == reader.blocks(end, "text")[0]
    wait_for(lambda: not to_shop.admits(leaves[0]) and not to_bank.connects(), "the partner to be refused")
    assert go("verify", leaves[0]).split() == ["refused"]
