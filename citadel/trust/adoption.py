"""Making a state where there is none. No path here gives an existing mesh a new root unasked."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.pki.certificates import name_of, same_authority
from citadel.pki.material import Material
from citadel.pki.paths import Certificates, check_dates
from citadel.pki.pem import read_certificates
from citadel.trust.holds import hold_all
from citadel.trust.planner import describe
from citadel.trust.state import Answer, Epoch, Policy, State, Wish
from citadel.trust.wishes import generate_wish

Published = Mapping[str, bytes]
"""The root bundles that clients have been given, by place."""


class ExistingMesh(CitadelError):
    pass


def generated_state(policy: Policy, extra_roots: Certificates, published: Published, now: datetime) -> State:
    for place in published:
        raise ExistingMesh(
            f"there is no trust state, but {place} shows that a mesh exists, and a new root would split it: use "
            "`citadel root restore`, supply its CA with --cacerts, or pass --new-root to start over"
        )
    return _first_state(policy, *generate_wish(policy, now), extra_roots, now)


def adopted_state(
    policy: Policy, material: Material, extra_roots: Certificates, published: Published, now: datetime
) -> State:
    authority = material.authority
    if not (authority.is_root and now >= authority.expiry):  # the planner renews that one with its own key
        check_dates(authority.path, now)
    state = _first_state(policy, Wish(authority), material.key, extra_roots, now)
    check_matches(state, published, "pass --new-root to start over")
    state = state.with_epoch(replace(state.newest, held=True))
    return replace(state, crls=material.crls or (), seen=(material.digest, authority.digest))


def restored_state(backup: State, now: datetime) -> State:
    # Published objects never go back a generation, and the lost state had gone on by an unknown number of writes.
    generation = max(backup.generation + 1, int(now.timestamp() * 1000))
    return replace(hold_all(backup, now, "Restored from a backup"), generation=generation)


def check_matches(state: State, published: Published, override: str) -> None:
    """Clients must already trust the signer, and must not lose a root that something else may be signing under."""
    answer = state.newest.answer
    for place, data in published.items():
        theirs = read_certificates(place, data)
        vouchers = [answer.authority.root.issuer, *([answer.cross.issuer] if answer.cross else [])]
        anchors = [root for root in answer.bundle if root.subject in vouchers or root == answer.authority.root]
        if not any(same_authority(anchor, root) for anchor in anchors for root in theirs):
            raise ExistingMesh(
                f"{place} does not hold {name_of(answer.authority.root)}, so the mesh would refuse what it signs: "
                f"supply the CA that the mesh uses, or {override}"
            )
        for root in theirs:
            if not any(same_authority(root, ours) for ours in answer.bundle):
                raise ExistingMesh(
                    f"{place} also holds {name_of(root)}, which the mesh would stop trusting: supply the CA that the "
                    f"mesh uses, add that root with --extra-roots, or {override}"
                )


def _first_state(policy: Policy, wish: Wish, key: str, extra_roots: Certificates, now: datetime) -> State:
    answer = Answer(wish.authority, extra_roots=extra_roots)
    state = State(
        id=secrets.token_hex(8),
        generation=1,
        policy=policy,
        wanted=wish,
        epochs=(Epoch(1, answer, opened=now, horizon=now),),
        keys={wish.authority.key_id: key},
        join_key=secrets.token_bytes(32),
        extra_roots=extra_roots,
    )
    return state.noting(now, f"{'Generated' if wish.generated else 'Adopted'}: {describe(answer)}")
