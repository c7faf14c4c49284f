import json
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from citadel.pki.bundles import MAX_LISTED_KEYS, BadBundle, Bundle, bundle_bytes, bundle_json, parse_bundle
from citadel.pki.keys import generate_key
from tests.testbed.authorities import make_ca

ROOT = make_ca("partner").certificate
BUNDLE = Bundle((ROOT,), {"one": generate_key("RSA-2048").public_key()}, 7, timedelta(minutes=5))
ROOT_JWK, JWT_JWK = bundle_json(BUNDLE)["keys"]
OTHER_JWK = bundle_json(Bundle(jwt_keys={"one": generate_key().public_key()}))["keys"][0]


def parsed(*keys, **fields):
    return parse_bundle("the bundle", json.dumps({"keys": keys, **fields}))


def test_a_bundle_has_the_standards_form_and_reads_back():
    assert parse_bundle("the bundle", bundle_bytes(BUNDLE)) == BUNDLE
    assert (ROOT_JWK["use"], len(ROOT_JWK["x5c"]), "kid" in ROOT_JWK) == ("x509-svid", 1, False)
    assert (JWT_JWK["use"], JWT_JWK["kid"]) == ("jwt-svid", "one")
    assert bundle_json(BUNDLE).items() >= {"spiffe_sequence": 7, "spiffe_refresh_hint": 300}.items()


def test_a_root_with_an_unusual_key_is_carried_unless_no_reader_would_know_it():
    keys = ed25519.Ed25519PrivateKey.generate(), rsa.generate_private_key(65537, 1024)
    *known, unknown = (
        make_ca("unusual", make_ca("above"), key=key).certificate
        for key in (*keys, ec.generate_private_key(ec.SECP256K1()))
    )
    assert parse_bundle("the bundle", bundle_bytes(Bundle((unknown, *known)))).roots == tuple(known)


def test_unknown_uses_and_key_types_and_further_certificates_are_skipped():
    longer = ROOT_JWK | {"x5c": [*ROOT_JWK["x5c"], "ignored"]}
    assert parsed({"use": "wit-svid"}, {"use": "jwt-svid", "kty": "OKP"}, longer) == Bundle((ROOT,))


def test_a_bundle_with_no_key_is_valid_and_trusts_nothing():
    assert parsed() == Bundle()


@pytest.mark.parametrize(
    ("keys", "fields", "cause"),
    [
        ([ROOT_JWK | {"x5c": []}], {}, "key 1 of the bundle cannot be used"),
        ([ROOT_JWK, ROOT_JWK | {"x5c": ["AAAA"]}], {}, "key 2 of the bundle cannot be used"),
        ([JWT_JWK | {"kid": ""}], {}, "kid"),
        ([JWT_JWK, OTHER_JWK], {}, "names another key too"),
        ([JWT_JWK | {"n": JWT_JWK["n"][:86]}], {}, "key 1"),
        ([OTHER_JWK | {"x": OTHER_JWK["y"]}], {}, "key 1"),
        (["text"], {}, "malformed"),
        ([{}] * (MAX_LISTED_KEYS + 1), {}, "the limit"),
        ([], {"spiffe_sequence": -1}, "not a whole number"),
        ([], {"spiffe_refresh_hint": "300"}, "not a whole number"),
    ],
)
def test_a_damaged_bundle_is_refused_whole(keys, fields, cause):
    with pytest.raises(BadBundle, match=cause):
        parsed(*keys, **fields)


@pytest.mark.parametrize("text", ["<html>", "[]", '{"error": "down"}', "[" * 100_000, b"\xff"], ids=range(5))
def test_a_page_that_is_no_bundle_is_not_taken_for_an_empty_one(text):
    with pytest.raises(BadBundle, match="no SPIFFE bundle"):
        parse_bundle("the bundle", text)
