"""The stored form of partners and of JWT keys."""

from dataclasses import fields as fields_of
from datetime import timedelta
from functools import partial
from typing import Any, get_args

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from citadel.pki.bundles import bundle_json, bundle_of
from citadel.pki.keys import KeyType, check_key
from citadel.pki.spiffe import check_trust_domain
from citadel.trust.codec.values import (
    Inconsistent,
    as_certificates,
    as_text,
    as_time,
    maybe,
    pem_of,
    typed,
)
from citadel.trust.state import (
    BundleMark,
    JwtKey,
    JwtPolicy,
    Partner,
)


def encode_partner(partner: Partner) -> dict[str, object]:
    plain = {field.name: getattr(partner, field.name) for field in fields_of(partner)}
    return plain | {"bundle": maybe(bundle_json, partner.bundle), "web_roots": pem_of(partner.web_roots)}


def decode_partner(partner: Any) -> Partner:
    return Partner(
        domain=check_trust_domain(partner["domain"]),
        bundle=maybe(partial(bundle_of, "a partner's bundle"), partner["bundle"]),
        url=as_text(partner["url"]),
        endpoint_id=as_text(partner["endpoint_id"]),
        web_roots=as_certificates(partner["web_roots"]),
        polled=maybe(as_time, partner["polled"]),
        refreshed=maybe(as_time, partner["refreshed"]),
        problem=as_text(partner["problem"]),
    )


def decode_bundle_mark(mark: Any) -> BundleMark:
    return BundleMark(as_text(mark["digest"]), typed(int, mark["generation"]))


def encode_jwt_key(key: JwtKey) -> dict[str, object]:
    plain = {field.name: getattr(key, field.name) for field in fields_of(key)}
    return plain | {"public_key": key.public_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()}


def decode_jwt_key(key: Any) -> JwtKey:
    public_key = check_key(load_pem_public_key(as_text(key["public_key"]).encode()))
    dates = (as_time(key[name]) for name in ("signs_from", "signs_until", "expires"))
    return JwtKey(as_text(key["key"]), public_key, *dates)


def encode_jwt_policy(policy: JwtPolicy) -> dict[str, object]:
    return {
        "issuer": policy.issuer,
        "lifetime_seconds": policy.lifetime.total_seconds(),
        "key_type": policy.key_type,
        "key_lifetime_seconds": policy.key_lifetime.total_seconds(),
    }


def decode_jwt_policy(policy: Any) -> JwtPolicy:
    if policy["key_type"] not in get_args(KeyType):
        raise Inconsistent("its JWT key type is wrong")
    return JwtPolicy(
        issuer=as_text(policy["issuer"]),
        lifetime=timedelta(seconds=policy["lifetime_seconds"]),
        key_type=policy["key_type"],
        key_lifetime=timedelta(seconds=policy["key_lifetime_seconds"]),
    )
