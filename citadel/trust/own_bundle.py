"""This trust domain's bundle, as partners get it."""

import hashlib
from dataclasses import replace

from citadel.pki.bundles import Bundle
from citadel.pki.certificates import certificates_pem
from citadel.pki.keys import PublicKey
from citadel.trust.state import DEFAULT_REFRESH_HINT, BundleMark, State


def own_bundle(state: State, *, extra_roots: bool = True) -> Bundle:
    config, mark = state.newest.config, state.federation.bundle_mark
    return Bundle(
        roots=config.bundle if extra_roots else config.own_roots,
        jwt_keys=jwt_keys_of(state),
        # The generation rises with every write, so it serves until a replica has marked the change.
        sequence=mark.generation if mark and mark.digest == _digest(state) else state.generation,
        refresh_hint=state.policy.refresh_hint or DEFAULT_REFRESH_HINT,
    )


def jwt_keys_of(state: State) -> dict[str, PublicKey]:
    return {key.id: key.public_key for key in state.federation.jwt_keys}


def with_bundle_marked(state: State) -> State:
    """Records the write that changes the bundle, so that its sequence number then stands still."""
    if not state.policy.refresh_hint or (
        state.federation.bundle_mark and state.federation.bundle_mark.digest == _digest(state)
    ):
        return state
    return state.having(replace(state.federation, bundle_mark=BundleMark(_digest(state), state.generation + 1)))


def _digest(state: State) -> str:
    rest = " ".join([str(state.policy.refresh_hint), *(key.id for key in state.federation.jwt_keys)])
    return hashlib.sha256(certificates_pem(state.newest.config.bundle) + rest.encode()).hexdigest()[:32]
