"""The decisions of `citadel root rotate` and `root csr`: which ways to a signer are open, and what each stores."""

from dataclasses import dataclass, replace
from datetime import datetime

from cryptography import x509

from citadel.errors import CitadelError
from citadel.pki.certificates import name_of
from citadel.pki.keys import KeyType, describe_key
from citadel.trust import renewal, requests, targets
from citadel.trust.adoption import ExistingMesh, Published, requested_state
from citadel.trust.emergency import after_emergency
from citadel.trust.needs import Need, NewRequest
from citadel.trust.state import JoinKey, KeyRequest, NewSigner, SharedSettings, State, Unstarted


@dataclass(frozen=True, slots=True)
class KeyWish:
    """What an operator asks of a new key. Where they name nothing, the CA's own settings count."""

    key_type: KeyType | None = None
    key_store: str | None = None
    subject: x509.Name | None = None


def check_allowed(state: State, source: str | None, *, emergency: bool) -> None:
    """Refuses what would leave a corporate root by accident, or what the replicas would undo.

    `source` is the flag that names the next signer, if one was given.
    """
    if source and not emergency:
        requests.check_no_upstream(state, source)
    if not source and not state.upstream and state.target.corporate:
        raise CitadelError(
            f"this mesh is under {name_of(state.target.authority.root)}, and no replica has --upstream. To renew, "
            f"{requests.BY_HAND}{' --emergency' if emergency else ''}. To leave that root, pass --self-signed"
        )


def own_root_need(state: State, wish: KeyWish, now: datetime, *, same_key: bool) -> Need:
    """Returns what must be signed for a root of Citadel's own."""
    if same_key:
        return replace(targets.renewal(state, now), adds_crl_sign=True)
    need = targets.successor(state, now)
    return replace(need, key_type=wish.key_type or need.key_type, key_store=wish.key_store or need.key_store)


def move_to(state: State, now: datetime, *, new: NewSigner, emergency_join_key: JoinKey | None) -> State:
    if emergency_join_key:
        return after_emergency(state, new, emergency_join_key, now)
    return targets.want(state, new.target, new.key, new.crls, now, "Rotation asked for")


def ask_upstream(state: State, now: datetime, *, emergency_join_key: JoinKey | None, resumes: bool = False) -> State:
    if not (state.policy.upstream if resumes else state.upstream):
        raise CitadelError("no replica asks an upstream: see `citadel root status`, or give the replicas --upstream")
    if emergency_join_key:
        return after_emergency(state, None, emergency_join_key, now)
    return renewal.ask(state, now, resumes=resumes)


def request_need(document: State | Unstarted, wish: KeyWish, trust_domain: str, now: datetime) -> NewRequest:
    need = requests.request_need(document, SharedSettings(trust_domain), now)
    key_type, key_store = wish.key_type or need.key_type, wish.key_store or need.key_store
    return replace(need, key_type=key_type, key_store=key_store, subject=wish.subject)


def check_fits(request: KeyRequest, wish: KeyWish) -> None:
    """Refuses a pending request that is not what was asked for."""
    key_type = describe_key(request.csr.public_key())
    for differs, fact in (
        (wish.subject and wish.subject != request.csr.subject, f"is for {requests.subject_of(request)}"),
        (wish.key_type and wish.key_type != key_type, f"has a {key_type} key"),
        (wish.key_store and not request.key.in_hsm, "has its key in the state"),
    ):
        if differs:
            raise CitadelError(f"the pending request {fact}: pass --new-key to drop it and make another")


def check_first_signer(
    signed: Unstarted, trust_domain: str, join_key: JoinKey, published: Published, now: datetime
) -> None:
    """Refuses an answer that a replica could not start from. The replica judges it again, under its own settings."""
    try:
        requested_state(SharedSettings(trust_domain), signed, (), join_key, published, now)
    except ExistingMesh as error:
        raise CitadelError(
            f"{error.cause}: start `citadel serve` with the mesh's present CA and run this again, which is then a "
            "safe rotation; or pass --force, and give the replicas --extra-roots or --new-root"
        ) from None
