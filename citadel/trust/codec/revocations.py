"""The stored form of what Citadel has revoked."""

from dataclasses import asdict
from dataclasses import fields as fields_of
from datetime import UTC, datetime, timedelta
from math import ceil
from typing import Any

from citadel.pki.crl import crls_pem
from citadel.pki.pem import parse_crls
from citadel.trust.codec.values import (
    Inconsistent,
    as_text,
    as_time,
    each_of,
    maybe,
    typed,
)
from citadel.trust.state import (
    Revocations,
    RevokedLeaf,
    RevokedName,
)


def encode_revocations(record: Revocations) -> dict[str, object]:
    plain = {field.name: getattr(record, field.name) for field in fields_of(record)}
    return plain | {
        # A line for each leaf takes half the room of an object.
        "leaves": [
            f"{leaf.serial:x} {leaf.signer} {leaf.revoked.timestamp():.0f} {ceil(leaf.expires.timestamp())}"
            for leaf in record.leaves
        ],
        "lookups": [asdict(lookup) for lookup in record.lookups],
        "crls": crls_pem(record.crls).decode(),
    }


def decode_revocations(record: Any) -> Revocations:
    return Revocations(
        judged=as_time(record["judged"]),
        leaves=each_of(_decode_revoked_leaf, record["leaves"]),
        lookups=each_of(_decode_lookup, record["lookups"]),
        crls=parse_crls(record["crls"].encode()),
        sole_issuer=each_of(as_text, record["sole_issuer"]),
        withdrawn=typed(bool, record["withdrawn"]),
        announced=as_text(record["announced"]),
        settles=maybe(as_time, record["settles"]),
        unpublished=typed(bool, record["unpublished"]),
        overflowed=typed(bool, record["overflowed"]),
        problem=as_text(record["problem"]),
    )


def _decode_revoked_leaf(line: Any) -> RevokedLeaf:
    serial, signer, *times = as_text(line).split(" ")
    revoked, expires = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=int(each)) for each in times)
    if not 0 < int(serial, 16) < 1 << 159:
        raise Inconsistent("a revoked serial is out of range")
    return RevokedLeaf(int(serial, 16), signer, revoked, expires)


def _decode_lookup(lookup: Any) -> RevokedName:
    if lookup["kind"] not in ("identity", "namespace", "node"):
        raise Inconsistent("a revocation is of an unknown kind")
    return RevokedName(lookup["kind"], as_text(lookup["value"]), as_time(lookup["began"]), as_time(lookup["expires"]))
