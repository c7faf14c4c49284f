"""The stored form of the trust state. Every format version that was ever released must open here.

The first release reads only format 1, and drops the fields that it does not know. So a new field whose loss does no
harm stays in format 1. One that safety depends on moves the state to format 2 while it is set, which stops those
readers. From format 2 on, a reader refuses what it does not understand.
"""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from dataclasses import fields as fields_of
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple, TypeVar, get_args

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.errors import CitadelError
from citadel.pki.authority import Authority
from citadel.pki.certificates import UNREADABLE, certificates_pem
from citadel.pki.crl import crls_pem
from citadel.pki.keys import KeyType
from citadel.pki.paths import Certificates
from citadel.pki.pem import BadFile, parse_certificates, parse_crls
from citadel.pki.spiffe import InvalidIdentity, check_trust_domain
from citadel.trust.state import (
    JOIN_KEY_BYTES,
    Denial,
    Epoch,
    Event,
    KeyRequest,
    Lookup,
    Offer,
    Policy,
    Renewal,
    Revocations,
    RevokedLeaf,
    SigningConfig,
    State,
    Target,
    Unstarted,
    Urgency,
)

FORMAT = 2
"""The latest format that this release reads."""
MAX_BYTES = 16 << 20
_ROOM = (1024 - 256 - 64) * 1024  # a Secret, less a full deny list and the history
_CRL_ENTRY_BYTES, _EMPTY_CRL_BYTES = 55, 2048
REPLACING = (
    "keep the replicas running, copy it and delete it, and a replica writes its own back; "
    "only if none does, use `citadel root restore`"
)
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class DamagedState(CitadelError):
    """A stored state cannot be used, and must not be overwritten."""


class _Optional(NamedTuple):
    """A field of the state that is stored only when it is set."""

    decode: Callable[[Any], Any]
    format: int = 1
    """The earliest format in which it is safe."""
    encode: Callable[[Any], object] = lambda value: value


def format_of(state: State) -> int:
    """The earliest format that holds the state safely."""
    is_corporate = any(target and target.corporate for target in (state.wanted, state.previous))
    return max([2 if is_corporate else 1, *(field.format for name, field in _OPTIONAL.items() if getattr(state, name))])


def encode(state: State | Unstarted) -> bytes:
    document = _encode_state(state) if isinstance(state, State) else _encode_unstarted(state)
    return json.dumps(document, indent=1, default=datetime.isoformat).encode() + b"\n"


def _encode_state(state: State) -> dict[str, object]:
    policy = state.policy
    return {
        "format": format_of(state),
        "id": state.id,
        "generation": state.generation,
        "policy": {
            "trust_domain": policy.trust_domain,
            "lifetime_seconds": policy.lifetime.total_seconds(),
            "margin_seconds": policy.margin.total_seconds(),
            "hold": policy.hold,
            "publishing": policy.publishing,
            "root_lifetime_seconds": policy.root_lifetime.total_seconds(),
            "key_type": policy.key_type,
            "key_store": policy.key_store,
            **_if_set(aliases=policy.aliases, node_proxies=policy.node_proxies, server_names=policy.server_names),
            **_if_set(upstream=policy.upstream),
            **_if_set(publish_revocations=policy.publish_revocations, crl_file=policy.crl_file),
        },
        "wanted": _encode_target(state.wanted),
        "previous": _maybe(_encode_target, state.previous),
        "epochs": [_encode_epoch(epoch) for epoch in state.epochs],
        "keys": dict(state.keys),
        "join_key": base64.b64encode(state.join_key).decode(),
        "extra_roots": _pem(state.extra_roots),
        "bridges": _pem(state.bridges),
        "crls": crls_pem(state.crls).decode(),
        "barred": state.barred,
        "split_until": state.split_until,
        "seen": state.seen,
        "offer": _maybe(asdict, state.offer),
        "publication_problem": state.publication_problem,
        "denials": [asdict(denial) for denial in state.denials],
        "history": [asdict(event) for event in state.history],
        **_encode_optional(state, _OPTIONAL),
    }


@lru_cache(maxsize=1)  # a replica reads the same bytes many times
def decode(data: bytes, location: str, fix: str = REPLACING) -> State | Unstarted:
    try:
        document = json.loads(data)
        if _typed(int, document["format"]) > FORMAT:
            raise DamagedState(f"{location} is in format {document['format']}, from a later Citadel: upgrade this one")
        state = _decode_unstarted(document) if "unstarted" in document else _checked(_decode_state(document))
        if document["format"] > 1 and _has_more(document, json.loads(encode(state))):
            raise DamagedState(f"{location} has a field from a later Citadel: upgrade this one")
        return state
    except (*UNREADABLE, AttributeError, OverflowError, RecursionError, BadFile, InvalidIdentity) as error:
        # Only messages known to quote nothing from the document are passed on: it holds keys.
        cause = f"{error} is missing" if isinstance(error, KeyError) else type(error).__name__
        cause = str(error) if isinstance(error, _Inconsistent | json.JSONDecodeError) else cause
        raise DamagedState(f"{location} is not a whole trust state ({cause}), and is left as it is: {fix}") from None


def check_room(state: State) -> State:
    """Refuses a state that would outgrow its Secret in the steps to come, since it could not then raise its horizon."""
    roots = (
        *state.wanted.authority.path,
        *state.wanted.authority.roots,
        *state.newest.config.bundle,
        *state.extra_roots,
    )
    bare = replace(state, denials=(), revocations=state.revocations and replace(state.revocations, crls=()))
    if len(encode(bare)) + _own_crl_bytes(state) + 3 * len(certificates_pem(roots)) > _ROOM:
        raise CitadelError("the trust state would outgrow its limit of 1 MiB: supply fewer roots, or shorter CRLs")
    return state


def _own_crl_bytes(state: State) -> int:
    """The most that Citadel's CRLs will take once they are signed. Each repeats the one supplied for its signer."""
    if not state.revocations:
        return 0
    signers = {each.signer.subject for each in (state.wanted.authority, *(e.config.authority for e in state.epochs))}
    repeated = sum(len(crl) for crl in state.crls if crl.issuer in signers)
    return _CRL_ENTRY_BYTES * (len(state.revocations.leaves) + repeated) + _EMPTY_CRL_BYTES * (len(state.keys) + 1)


def _if_set(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def _has_more(stored: Any, understood: Any) -> bool:
    """Whether a document has a field, at any depth, that would be lost if it were written back."""
    if isinstance(stored, dict):
        return any(name not in understood or _has_more(value, understood[name]) for name, value in stored.items())
    return isinstance(stored, list) and any(map(_has_more, stored, understood))


class _Inconsistent(ValueError):
    pass


def _checked(state: State) -> State:
    numbers = [epoch.number for epoch in state.epochs]
    if not numbers or numbers != sorted(set(numbers)) or state.newest.replaced:
        raise _Inconsistent("its epochs are out of order")
    for authority in (state.wanted.authority, *(epoch.config.authority for epoch in state.epochs)):
        if not authority.path or authority.root not in authority.roots or authority.key_id not in state.keys:
            raise _Inconsistent("a signer lacks its key or its root")
    if len(state.join_key) < JOIN_KEY_BYTES or state.policy.key_type not in get_args(KeyType):
        raise _Inconsistent("its join key or key type is wrong")
    if any(denial.kind not in ("identity", "namespace", "node") for denial in state.denials):
        raise _Inconsistent("a denial is of an unknown kind")
    return state


def _decode_state(document: Any) -> State:
    policy = document["policy"]
    return State(
        id=_text(document["id"]),
        generation=_typed(int, document["generation"]),
        policy=Policy(
            trust_domain=check_trust_domain(policy["trust_domain"]),
            aliases=_each(check_trust_domain, policy.get("aliases", [])),
            lifetime=timedelta(seconds=policy["lifetime_seconds"]),
            margin=timedelta(seconds=policy["margin_seconds"]),
            hold=_typed(bool, policy["hold"]),
            publishing=_typed(bool, policy["publishing"]),
            root_lifetime=timedelta(seconds=policy["root_lifetime_seconds"]),
            key_type=policy["key_type"],
            key_store=_text(policy["key_store"]),
            node_proxies=_typed(bool, policy.get("node_proxies", False)),
            publish_revocations=_typed(bool, policy.get("publish_revocations", False)),
            crl_file=_typed(bool, policy.get("crl_file", False)),
            server_names=_each(_text, policy.get("server_names", [])),
            upstream=_text(policy.get("upstream", "")),
        ),
        wanted=_decode_target(document["wanted"]),
        previous=_maybe(_decode_target, document["previous"]),
        epochs=_each(_decode_epoch, document["epochs"]),
        keys={name: _text(key) for name, key in document["keys"].items()},
        join_key=base64.b64decode(document["join_key"], validate=True),
        extra_roots=_certificates(document["extra_roots"]),
        bridges=_certificates(document["bridges"]),
        crls=parse_crls(document["crls"].encode()),
        barred=_each(_text, document["barred"]),
        split_until=_maybe(_time, document["split_until"]),
        seen=_each(_text, document["seen"]),
        offer=_maybe(lambda offer: Offer(_text(offer["digest"]), _text(offer["problem"])), document["offer"]),
        publication_problem=_text(document["publication_problem"]),
        denials=_each(_decode_denial, document["denials"]),
        history=_each(lambda event: Event(_time(event["at"]), _text(event["text"])), document["history"]),
        **_decode_optional(document),
    )


def _encode_unstarted(unstarted: Unstarted) -> dict[str, object]:
    about = {"trust_domain": unstarted.trust_domain}
    return {"format": 2, "unstarted": about, **_encode_optional(unstarted, ("request", "renewal"))}


def _decode_unstarted(document: Any) -> Unstarted:
    return Unstarted(check_trust_domain(document["unstarted"]["trust_domain"]), **_decode_optional(document))


def _encode_optional(state: State | Unstarted, names: Iterable[str]) -> dict[str, object]:
    return {name: _OPTIONAL[name].encode(value) for name in names if (value := getattr(state, name))}


def _decode_optional(document: Any) -> dict[str, Any]:
    return {name: field.decode(document[name]) for name, field in _OPTIONAL.items() if name in document}


def _encode_request(request: KeyRequest) -> dict[str, object]:
    csr, signed = request.csr.public_bytes(Encoding.PEM).decode(), request.signed
    return {"key": request.key, "csr": csr, "made": request.made, "signed": signed and _encode_signer(signed, None)}


def _decode_request(fields: Any) -> KeyRequest:
    csr = x509.load_pem_x509_csr(_text(fields["csr"]).encode())
    signed = _maybe(lambda signer: _decode_signer(signer)[0], fields["signed"])
    request = KeyRequest(_text(fields["key"]), csr, _time(fields["made"]), signed)
    if not csr.is_signature_valid or (signed and (not signed.path or signed.key_id != request.key_id)):
        raise _Inconsistent("its pending request is damaged")
    return request


def _decode_renewal(fields: Any) -> Renewal:
    if fields["urgency"] not in get_args(Urgency):
        raise _Inconsistent("its renewal is of an unknown kind")
    return Renewal(
        upstream=_text(fields["upstream"]),
        urgency=fields["urgency"],
        claimed_until=_maybe(_time, fields["claimed_until"]),
        retry_at=_maybe(_time, fields["retry_at"]),
        order=_typed(int, fields["order"]),
        undecided=_text(fields["undecided"]),
        failures=_typed(int, fields["failures"]),
        failed_at=_maybe(_time, fields["failed_at"]),
        problem=_text(fields["problem"]),
    )


def _encode_target(target: Target) -> dict[str, object]:
    signer = _encode_signer(target.authority, target.cross)
    origin = _if_set(corporate=target.corporate, upstream=target.upstream, renews_at=target.renews_at)
    return {**signer, "generated": target.generated, "signs_from": target.signs_from, **origin}


def _decode_target(target: Any) -> Target:
    authority, cross = _decode_signer(target)
    return Target(
        authority=authority,
        generated=_typed(bool, target["generated"]),
        cross=cross,
        signs_from=_maybe(_time, target["signs_from"]),
        corporate=_typed(bool, target.get("corporate", False)),
        upstream=_text(target.get("upstream", "")),
        renews_at=_maybe(_time, target.get("renews_at")),
    )


def _encode_epoch(epoch: Epoch) -> dict[str, object]:
    return {
        "number": epoch.number,
        "opened": epoch.opened,
        "horizon": epoch.horizon,
        "replaced": epoch.replaced,
        "held": epoch.held,
        "published": epoch.published,
        **_encode_signer(epoch.config.authority, epoch.config.signed_cross),
        "guests": _pem(epoch.config.guests),
        "extra_roots": _pem(epoch.config.extra_roots),
    }


def _decode_epoch(epoch: Any) -> Epoch:
    return Epoch(
        number=_typed(int, epoch["number"]),
        config=SigningConfig(
            *_decode_signer(epoch), _certificates(epoch["guests"]), _certificates(epoch["extra_roots"])
        ),
        opened=_time(epoch["opened"]),
        horizon=_time(epoch["horizon"]),
        replaced=_maybe(_time, epoch["replaced"]),
        held=_typed(bool, epoch["held"]),
        published=_typed(bool, epoch["published"]),
    )


def _encode_signer(authority: Authority, cross: x509.Certificate | None) -> dict[str, object]:
    return {"path": _pem(authority.path), "roots": _pem(authority.roots), "cross": _pem([cross] if cross else [])}


def _decode_signer(fields: Any) -> tuple[Authority, x509.Certificate | None]:
    authority = Authority(_certificates(fields["path"]), _certificates(fields["roots"]))
    return authority, next(iter(_certificates(fields["cross"])), None)


def _encode_revocations(record: Revocations) -> dict[str, object]:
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


def _decode_revocations(record: Any) -> Revocations:
    return Revocations(
        judged=_time(record["judged"]),
        leaves=_each(_decode_revoked_leaf, record["leaves"]),
        lookups=_each(_decode_lookup, record["lookups"]),
        crls=parse_crls(record["crls"].encode()),
        sole_issuer=_each(_text, record["sole_issuer"]),
        withdrawn=_typed(bool, record["withdrawn"]),
        announced=_text(record["announced"]),
        settles=_maybe(_time, record["settles"]),
        unpublished=_typed(bool, record["unpublished"]),
        overflowed=_typed(bool, record["overflowed"]),
        problem=_text(record["problem"]),
    )


def _decode_revoked_leaf(line: Any) -> RevokedLeaf:
    serial, signer, *times = _text(line).split(" ")
    revoked, expires = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=int(each)) for each in times)
    if not 0 < int(serial, 16) < 1 << 159:
        raise _Inconsistent("a revoked serial is out of range")
    return RevokedLeaf(int(serial, 16), signer, revoked, expires)


def _decode_lookup(lookup: Any) -> Lookup:
    if lookup["kind"] not in ("identity", "namespace", "node"):
        raise _Inconsistent("a revocation is of an unknown kind")
    return Lookup(lookup["kind"], _text(lookup["value"]), _time(lookup["began"]), _time(lookup["expires"]))


def _decode_denial(denial: Any) -> Denial:
    texts = _text(denial["value"]), _text(denial["reason"])
    return Denial(denial["kind"], *texts, _time(denial["added"]), _maybe(_time, denial["expires"]))


def _pem(certificates: Iterable[x509.Certificate]) -> str:
    return certificates_pem(certificates).decode()


def _certificates(text: Any) -> Certificates:
    return parse_certificates("certificates", text.encode()) if _text(text) else ()


def _time(text: Any) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise _Inconsistent("a time has no zone")
    return moment


def _text(value: Any) -> str:
    return _typed(str, value)


def _typed(kind: type[_Out], value: Any) -> _Out:
    if not isinstance(value, kind):
        raise _Inconsistent(f"a {kind.__name__} is of another type")
    return value


def _each(convert: Callable[[Any], _Out], values: Any) -> tuple[_Out, ...]:
    return tuple(map(convert, _typed(list, values)))


def _maybe(convert: Callable[[_In], _Out], value: _In | None) -> _Out | None:
    return None if value is None else convert(value)


_OPTIONAL = {
    "crls_judged": _Optional(_time),
    "written": _Optional(_time),
    "moved_keys": _Optional(lambda keys: {name: _text(key) for name, key in keys.items()}),
    "retired": _Optional(partial(_each, _text)),
    "extra_roots_empty": _Optional(partial(_typed, bool)),
    "planning_problem": _Optional(_text),
    "request": _Optional(_decode_request, 2, _encode_request),
    "revocations": _Optional(_decode_revocations, 2, _encode_revocations),
    "generated": _Optional(partial(_each, _text)),
    "renewal": _Optional(_decode_renewal, 2, asdict),
    "stolen": _Optional(
        partial(_each, lambda path: parse_certificates("a path", path.encode())), 1, lambda paths: [*map(_pem, paths)]
    ),
}
