"""Restores a backup of the trust state, and exports its signer for another CA."""

from typing import TYPE_CHECKING

from citadel.errors import CitadelError
from citadel.pki.material import istio_layout
from citadel.store.base import Files, Store
from citadel.store.locations import Location, RootNames, published_roots
from citadel.trust.adoption import check_matches
from citadel.trust.codec import REPLACING, DamagedState
from citadel.trust.recovery import restored_state
from citadel.trust.revocation.supplied import crls_in_force
from citadel.trust.state import Restore, State

if TYPE_CHECKING:
    from citadel.kube.client import Api


async def prepare_restore(
    backup: State, restore: Restore, location: Location, api: "Api | None", names: RootNames, *, force: bool
) -> State:
    """Returns the state to write. Unless forced, it must match the mesh's roots."""
    published = {} if force else await published_roots(location, api, names)
    state = restored_state(backup, published, restore)
    check_matches(state, published, "use a newer backup, or pass --force")
    return state


async def check_vacant(store: Store) -> None:
    try:
        present = (await store.read()).document is not None
    except DamagedState:
        present = True
    if present:
        raise CitadelError(f"there is a state at {store}, which is never overwritten. To replace it, {REPLACING}")


async def export_signer(state: State, files: Files) -> None:
    """Writes the signer and its key in Istio's layout. Store `hold_for_export` first, as another CA can then sign."""
    config = state.newest.config
    key = state.rotation.keys[config.authority.key_id]
    await files.create(istio_layout(config.authority, config.bundle, key, crls_in_force(state)))
