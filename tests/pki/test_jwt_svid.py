import base64
import json
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from citadel.errors import CannotSign, InvalidRequest
from citadel.pki.jwt_lint import JWT_RULES, JwtIntent, lint_jwt
from citadel.pki.jwt_svid import InvalidJwt, check_audiences, claims_for, validate
from citadel.pki.keys import generate_key

NOW, LIFE = datetime(2030, 1, 1, tzinfo=UTC), timedelta(minutes=5)
OURS, THEIRS = generate_key("RSA-2048"), generate_key()
KEYS = {"cluster.local": {"ours": OURS.public_key()}, "partner.example": {"theirs": THEIRS.public_key()}}
WEB = "spiffe://cluster.local/ns/shop/sa/web"
CLAIMS = claims_for(WEB, ["vault"], "https://ca.example", "1", NOW, NOW + LIFE)
INTENT = JwtIntent(
    identity=WEB, audiences=["vault"], issuer="https://ca.example", key_id="ours", now=NOW, latest_end=NOW + LIFE
)


def token(key=OURS, algorithm="RS256", header=None, **changes):
    claims = {name: value for name, value in (CLAIMS | changes).items() if value is not None}
    return jwt.PyJWS().encode(json.dumps(claims).encode(), key, algorithm, {"kid": "ours"} | (header or {}))


def with_claims_of(signed, other):
    return ".".join([signed.split(".")[0], other.split(".")[1], signed.split(".")[2]])


def test_a_token_of_this_domain_or_a_partners_is_valid():
    assert validate(token(), "vault", KEYS, NOW)["sub"] == WEB
    foreign = token(THEIRS, "ES256", {"kid": "theirs"}, sub="spiffe://partner.example/any/shape", aud="vault")
    assert validate(foreign, "vault", KEYS, NOW)["sub"] == "spiffe://partner.example/any/shape"


OUR_PUBLIC_KEY = OURS.public_key().public_bytes(Encoding.DER, PublicFormat.PKCS1)
REFUSED = {
    "another audience": (token(aud=["vaults", "db"]), "not for the audience"),
    "an audience that only contains ours": (token(aud="vault-2"), "not for the audience"),
    "no audience": (token(aud=None), "not for the audience"),
    "expired": (token(exp=int(NOW.timestamp())), "has expired"),
    "no expiry": (token(exp=None), "no expiry"),
    "an endless expiry": (token(exp=float("inf")), "no expiry"),
    "not begun": (token(nbf=int((NOW + LIFE).timestamp())), "not valid yet"),
    "alg none": (token(None, "none"), "not signed"),
    "an HMAC with the public key": (token(base64.b64encode(OUR_PUBLIC_KEY), "HS256"), "not signed"),
    "an unknown key": (token(generate_key(), "ES256"), "not signed"),
    "changed claims": (with_claims_of(token(), token(sub=f"{WEB}2")), "not signed"),
    "our identity from a partner": (token(THEIRS, "ES256", {"kid": "theirs"}), "not signed by a key of cluster.local"),
    "a stranger's domain": (token(sub="spiffe://stranger.example/web"), "trust domain that is trusted"),
    "no SPIFFE ID": (token(sub="system:serviceaccount:shop:web"), "not a SPIFFE ID"),
    "a path that climbs": (token(sub="spiffe://cluster.local/a/../b"), "not a SPIFFE ID"),
    "another type": (token(header={"typ": "at+jwt"}), "typ"),
    "too long": (token(padding="a" * 17000), "over the limit"),
    "no token": ("é.b.c", "compact form"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_token_is_refused_with_its_cause(case):
    text, cause = REFUSED[case]
    with pytest.raises(InvalidJwt, match=cause):
        validate(text, "vault", KEYS, NOW)


@pytest.mark.parametrize("audiences", [[], [""], ["a\n"], ["a" * 513], list("123456789")])
def test_audiences_past_the_limits_are_refused(audiences):
    with pytest.raises(InvalidRequest, match="1 to 8 audiences"):
        check_audiences(audiences)


BROKEN = {
    "algorithm": token(algorithm="PS256"),
    "key-id": token(header={"kid": "other"}),
    "header": token(header={"jku": "https://stranger.example"}),
    "subject": token(sub=f"{WEB}2"),
    "audience": token(aud=["vault", "db"]),
    "dates": token(exp=CLAIMS["exp"] + 1),
    "issuer": token(iss=None),
    "known-claims": token(admin=True),
}


@pytest.mark.parametrize("rule", [name for name, _, _ in JWT_RULES])
def test_each_lint_rule_catches_its_own_fault_alone(rule):
    lint_jwt(token(), INTENT)
    with pytest.raises(CannotSign, match=rf"rules: {rule} \([^,]*\):"):
        lint_jwt(BROKEN[rule], INTENT)
