"""The stored form of the trust state. Every format version that was ever released must open here.

The first release reads only format 1, and drops the fields that it does not know. So a new field whose loss does no
harm stays in format 1. One that safety depends on moves the state to format 2 while it is set, which stops those
readers. From format 2 on, a reader refuses what it does not understand.
"""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_args

from citadel.errors import CitadelError
from citadel.pki.bundles import BadBundle
from citadel.pki.certificates import UNREADABLE, certificates_pem
from citadel.pki.crl import crls_pem
from citadel.pki.keys import KeyType, UnsupportedKey
from citadel.pki.pem import BadFile, parse_certificates, parse_crls
from citadel.pki.spiffe import InvalidIdentity, check_trust_domain
from citadel.trust.codec.actions import decode_action, encode_action
from citadel.trust.codec.federation import (
    decode_bundle_mark,
    decode_jwt_key,
    decode_jwt_policy,
    decode_partner,
    encode_jwt_key,
    encode_jwt_policy,
    encode_partner,
)
from citadel.trust.codec.revocations import decode_revocations, encode_revocations
from citadel.trust.codec.signers import (
    decode_epoch,
    decode_renewal,
    decode_request,
    decode_target,
    encode_epoch,
    encode_request,
    encode_target,
)
from citadel.trust.codec.values import (
    Inconsistent,
    as_certificates,
    as_text,
    as_time,
    each_of,
    if_set,
    maybe,
    pem_of,
    typed,
)
from citadel.trust.state import (
    JOIN_KEY_BYTES,
    JOIN_TOKEN_ID,
    Denial,
    Event,
    Offer,
    SharedSettings,
    State,
    Unstarted,
)

FORMAT = 2
"""The latest format that this release reads."""
MAX_BYTES = 16 << 20
_ROOM = (1024 - 256 - 64) * 1024  # a Secret, less a full deny list, the timeline and the actions
_CRL_ENTRY_BYTES, _EMPTY_CRL_BYTES = 55, 2048
_DAMAGE = (
    *UNREADABLE,
    AttributeError,
    OverflowError,
    RecursionError,
    BadBundle,
    BadFile,
    InvalidIdentity,
    UnsupportedKey,
)
REPLACING = (
    "keep the replicas running, copy it and delete it, and a replica writes its own back; "
    "only if none does, use `citadel root restore`"
)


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


def encode_for_storage(state: State | Unstarted) -> bytes:
    """Reads the bytes back first, since a stored state that cannot be read stops every replica and every command."""
    data = encode(state)
    try:
        decode(data[:MAX_BYTES], "the result", "report this")
    except DamagedState as error:
        raise CitadelError(f"nothing was stored, as it could not have been read back: {error}") from None
    return data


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
            **if_set(aliases=policy.aliases, node_proxies=policy.node_proxies, server_names=policy.server_names),
            **if_set(upstream=policy.upstream),
            **if_set(publish_revocations=policy.publish_revocations, crl_file=policy.crl_file),
            **if_set(refresh_hint_seconds=maybe(timedelta.total_seconds, policy.refresh_hint)),
            **if_set(jwt=maybe(encode_jwt_policy, policy.jwt), name_templates=policy.name_templates),
        },
        "wanted": encode_target(state.wanted),
        "previous": maybe(encode_target, state.previous),
        "epochs": [encode_epoch(epoch) for epoch in state.epochs],
        "keys": dict(state.keys),
        "join_key": base64.b64encode(state.join_key).decode(),
        "extra_roots": pem_of(state.extra_roots),
        "bridges": pem_of(state.bridges),
        "crls": crls_pem(state.crls).decode(),
        "barred": state.barred,
        "split_until": state.split_until,
        "seen": state.seen,
        "offer": maybe(asdict, state.offer),
        "publication_problem": state.publication_problem,
        "denials": [asdict(denial) for denial in state.denials],
        "history": [asdict(event) for event in state.history],
        **_encode_optional(state, _OPTIONAL),
    }


@lru_cache(maxsize=1)  # a replica reads the same bytes many times
def decode(data: bytes, location: str, fix: str = REPLACING) -> State | Unstarted:
    try:
        document = json.loads(data)
        if typed(int, document["format"]) > FORMAT:
            raise DamagedState(f"{location} is in format {document['format']}, from a later Citadel: upgrade this one")
        state = _decode_unstarted(document) if "unstarted" in document else _checked(_decode_state(document))
        if document["format"] > 1 and _has_more(document, json.loads(encode(state))):
            raise DamagedState(f"{location} has a field from a later Citadel: upgrade this one")
        return state
    except _DAMAGE as error:
        # Only messages known to quote nothing from the document are passed on: it holds keys.
        cause = f"{error} is missing" if isinstance(error, KeyError) else type(error).__name__
        cause = str(error) if isinstance(error, Inconsistent | json.JSONDecodeError) else cause
        raise DamagedState(f"{location} is not a whole trust state ({cause}), and is left as it is: {fix}") from None


def check_room(state: State) -> State:
    """Refuses a state that would outgrow its Secret in the steps to come, since it could not then raise its horizon."""
    roots = (
        *state.wanted.authority.path,
        *state.wanted.authority.roots,
        *state.newest.config.bundle,
        *state.extra_roots,
    )
    bare = replace(state, denials=(), actions=(), revocations=state.revocations and replace(state.revocations, crls=()))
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


def _has_more(stored: Any, understood: Any) -> bool:
    """Whether a document has a field, at any depth, that would be lost if it were written back."""
    if isinstance(stored, dict):
        return any(name not in understood or _has_more(value, understood[name]) for name, value in stored.items())
    return isinstance(stored, list) and any(map(_has_more, stored, understood))


def _checked(state: State) -> State:
    numbers = [epoch.number for epoch in state.epochs]
    if not numbers or numbers != sorted(set(numbers)) or state.newest.replaced:
        raise Inconsistent("its epochs are out of order")
    for authority in (state.wanted.authority, *(epoch.config.authority for epoch in state.epochs)):
        if not authority.path or authority.root not in authority.roots or authority.key_id not in state.keys:
            raise Inconsistent("a signer lacks its key or its root")
    if len(state.join_key) < JOIN_KEY_BYTES or state.policy.key_type not in get_args(KeyType):
        raise Inconsistent("its join key or key type is wrong")
    if any(denial.kind not in ("identity", "namespace", "node") for denial in state.denials):
        raise Inconsistent("a denial is of an unknown kind")
    return state


def _decode_state(document: Any) -> State:
    policy = document["policy"]
    return State(
        id=as_text(document["id"]),
        generation=typed(int, document["generation"]),
        policy=SharedSettings(
            trust_domain=check_trust_domain(policy["trust_domain"]),
            aliases=each_of(check_trust_domain, policy.get("aliases", [])),
            lifetime=timedelta(seconds=policy["lifetime_seconds"]),
            margin=timedelta(seconds=policy["margin_seconds"]),
            hold=typed(bool, policy["hold"]),
            publishing=typed(bool, policy["publishing"]),
            root_lifetime=timedelta(seconds=policy["root_lifetime_seconds"]),
            key_type=policy["key_type"],
            key_store=as_text(policy["key_store"]),
            node_proxies=typed(bool, policy.get("node_proxies", False)),
            publish_revocations=typed(bool, policy.get("publish_revocations", False)),
            crl_file=typed(bool, policy.get("crl_file", False)),
            server_names=each_of(as_text, policy.get("server_names", [])),
            upstream=as_text(policy.get("upstream", "")),
            refresh_hint=maybe(lambda seconds: timedelta(seconds=seconds), policy.get("refresh_hint_seconds")),
            jwt=maybe(decode_jwt_policy, policy.get("jwt")),
            name_templates=each_of(as_text, policy.get("name_templates", [])),
        ),
        wanted=decode_target(document["wanted"]),
        previous=maybe(decode_target, document["previous"]),
        epochs=each_of(decode_epoch, document["epochs"]),
        keys={name: as_text(key) for name, key in document["keys"].items()},
        join_key=base64.b64decode(document["join_key"], validate=True),
        extra_roots=as_certificates(document["extra_roots"]),
        bridges=as_certificates(document["bridges"]),
        crls=parse_crls(document["crls"].encode()),
        barred=each_of(as_text, document["barred"]),
        split_until=maybe(as_time, document["split_until"]),
        seen=each_of(as_text, document["seen"]),
        offer=maybe(lambda offer: Offer(as_text(offer["digest"]), as_text(offer["problem"])), document["offer"]),
        publication_problem=as_text(document["publication_problem"]),
        denials=each_of(_decode_denial, document["denials"]),
        history=each_of(lambda event: Event(as_time(event["at"]), as_text(event["text"])), document["history"]),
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


def _decode_denial(denial: Any) -> Denial:
    texts = as_text(denial["value"]), as_text(denial["reason"])
    return Denial(denial["kind"], *texts, as_time(denial["added"]), maybe(as_time, denial["expires"]))


def _decode_ended_tokens(tokens: Any) -> dict[str, str]:
    if not all(map(JOIN_TOKEN_ID.fullmatch, tokens)):
        raise Inconsistent("a join token's ID is malformed")
    return {token: as_text(by) for token, by in tokens.items()}


_OPTIONAL = {
    "crls_judged": _Optional(as_time),
    "written": _Optional(as_time),
    "moved_keys": _Optional(lambda keys: {name: as_text(key) for name, key in keys.items()}),
    "retired": _Optional(partial(each_of, as_text)),
    "extra_roots_empty": _Optional(partial(typed, bool)),
    "planning_problem": _Optional(as_text),
    "request": _Optional(decode_request, 2, encode_request),
    "revocations": _Optional(decode_revocations, 2, encode_revocations),
    "partners": _Optional(partial(each_of, decode_partner), 2, lambda partners: [*map(encode_partner, partners)]),
    "jwt_keys": _Optional(partial(each_of, decode_jwt_key), 2, lambda keys: [*map(encode_jwt_key, keys)]),
    "vm_names": _Optional(lambda names: {name: as_text(owner) for name, owner in names.items()}, 2),
    "actions": _Optional(partial(each_of, decode_action), 1, lambda actions: [*map(encode_action, actions)]),
    "ended_tokens": _Optional(_decode_ended_tokens, 2),
    "restored": _Optional(partial(typed, int)),
    "bundle_mark": _Optional(decode_bundle_mark, 1, asdict),
    "generated": _Optional(partial(each_of, as_text)),
    "renewal": _Optional(decode_renewal, 2, asdict),
    "stolen": _Optional(
        partial(each_of, lambda path: parse_certificates("a path", path.encode())),
        1,
        lambda paths: [*map(pem_of, paths)],
    ),
}
