"""Makes the first state, from a generated root or from CA files. An existing mesh never gets a new root unasked."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.pki.certificates import name_of, same_authority
from citadel.pki.keys import KeyRef
from citadel.pki.material import Material
from citadel.pki.paths import Certificates, InvalidPath, check_dates, signer_path
from citadel.pki.pem import read_certificates
from citadel.trust.admission import check_first_state, check_material
from citadel.trust.needs import Signed
from citadel.trust.planner import describe
from citadel.trust.requests import signed_material, with_origin
from citadel.trust.revocation.supplied import with_crls
from citadel.trust.state import (
    Access,
    Epoch,
    Inputs,
    JoinKey,
    Rotation,
    SharedSettings,
    SigningConfig,
    State,
    Target,
    Unstarted,
)
from citadel.trust.targets import generated_target

Published = Mapping[str, bytes]
"""The root bundles that clients have been given, by place."""


class ExistingMesh(CitadelError):
    """A first state or a restored one would split the mesh that is running."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}: {fix}")
        self.cause = cause


def check_no_mesh(published: Published) -> None:
    for location in published:
        raise ExistingMesh(
            f"there is no trust state, but {location} shows that a mesh exists, and a new root would split it",
            "use `citadel root restore`, or give `citadel serve` its CA with --cacerts, or --new-root to start over",
        )


def generated_state(
    policy: SharedSettings, root: Signed, extra_roots: Certificates, join_key: JoinKey, now: datetime
) -> State:
    return _first_state(policy, *generated_target(root), extra_roots, (), join_key, now)


def adopted_state(
    policy: SharedSettings,
    material: Material,
    extra_roots: Certificates,
    join_key: JoinKey,
    published: Published,
    now: datetime,
    trusted: Certificates = (),
) -> State:
    """Returns a first state for CA files. Roots that are published or already `trusted` may have faults."""
    authority = material.authority
    if not (authority.is_root and now >= authority.expiry):  # the planner renews that one with its own key
        check_dates(authority.path, now)
    trusted += tuple(root for location, data in published.items() for root in read_certificates(location, data))
    check_material(material, policy, trusted)
    state = _first_state(policy, Target(authority), material.key, extra_roots, trusted, join_key, now)
    check_matches(
        state, published, "supply the CA that the mesh uses, with any other roots as --extra-roots; or pass --new-root"
    )
    state = state.with_epoch(replace(state.newest, held=True))
    state = state.having(replace(state.inputs, applied_digests=(material.digest, authority.digest)))
    return with_crls(state, material.crls, now)


def requested_state(
    policy: SharedSettings,
    unstarted: Unstarted,
    extra_roots: Certificates,
    join_key: JoinKey,
    published: Published,
    now: datetime,
) -> State:
    """Returns a first state for the certificate that came back for a request. It is judged as CA files are."""
    material = signed_material(unstarted)
    state = adopted_state(policy, material, extra_roots, join_key, published, now)
    # No other CA has this key, so there is something to hold only if a mesh was there before.
    state = state.with_epoch(replace(state.newest, held=bool(published)))
    return state.having(
        replace(state.rotation, target=with_origin(state.target, unstarted.renewal.job, now)),
        replace(state.inputs, applied_digests=()),
    )


def check_matches(state: State, published: Published, fix: str) -> None:
    """Refuses a state whose signer clients do not trust, or that lacks a root which they have been given."""
    config = state.newest.config
    for location, data in published.items():
        theirs = read_certificates(location, data)
        try:
            signer_path(config.authority.signer, config.chain, theirs, state.policy.trust_domain, None)
        except InvalidPath:
            raise ExistingMesh(
                f"{location} does not hold {name_of(config.authority.root)}, so the mesh would refuse what it signs",
                fix,
            ) from None
        for root in theirs:
            if not any(same_authority(root, ours) for ours in config.bundle):
                raise ExistingMesh(f"{location} also holds {name_of(root)}, which the mesh would stop trusting", fix)


def _first_state(
    policy: SharedSettings,
    target: Target,
    key: KeyRef,
    extra_roots: Certificates,
    trusted: Certificates,
    join_key: JoinKey,
    now: datetime,
) -> State:
    config = SigningConfig(target.authority, extra_roots=extra_roots)
    state = State(
        id=hashlib.sha256(join_key).hexdigest()[:16],
        generation=1,
        policy=policy,
        written=now,
        rotation=Rotation(target, (Epoch(1, config, opened=now, horizon=now),), {target.authority.key_id: key}),
        access=Access(join_key),
        inputs=Inputs(extra_roots),
    )
    check_first_state(state, trusted, now)
    return state.noting(now, f"{'Generated' if target.generated else 'Adopted'}: {describe(state.newest)}")
