"""The DNS names that `citadel token --dns-name` has given out. Storing them keeps each name to one identity."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.pki.names import allowed_hosts
from citadel.pki.templates import Template
from citadel.trust import tombstones
from citadel.trust.room import check_room
from citadel.trust.state import State, VmName

MAX_VM_NAMES = 1000


def with_vm_names(state: State, owner: str, names: Sequence[str], now: datetime) -> State:
    """Gives the names to `owner`, which is NAMESPACE/ACCOUNT."""
    config = state.newest.config
    for name in names:
        if not allowed_hosts([name], (*config.chain, *config.own_roots)):
            raise CitadelError(f"the signer's name constraints forbid {name}: choose a name that they permit")
        if (holder := state.access.owner_of(name)) not in (None, owner):
            raise CitadelError(f"{name} is given to {holder}: first take it back with `citadel names remove`")
        for template in state.policy.name_templates:
            if Template(template).could_give(name):
                raise CitadelError(f"the template {template!r} could give {name} to a workload: choose another name")
    access = state.access
    new = [name for name in names if not access.gives(name)]
    if not new:
        return state
    if len({*access.vm_names, *new}) > MAX_VM_NAMES:
        raise CitadelError(f"at most {MAX_VM_NAMES} names can be given to VMs: remove some with `citadel names remove`")
    earlier = {**access.removed_names, **{name: each.given for name, each in access.vm_names.items()}}
    given = {name: VmName(owner, tombstones.after(now, tombstones.reach(earlier, name))) for name in new}
    removed = tombstones.reviving(access.removed_names, *new)
    changed = state.having(replace(access, vm_names={**access.vm_names, **given}, removed_names=removed))
    return check_room(state, changed.noting(now, f"{owner} may be named {', '.join(names)}"))


def without_vm_name(state: State, name: str, now: datetime) -> State:
    kept = dict(state.access.vm_names)
    if (taken := kept.pop(name, None)) is None:
        raise CitadelError(f"{name} is not given to a VM: see `citadel names list`")
    removed = tombstones.removing(state.access.removed_names, name, taken.given, now)
    changed = state.having(replace(state.access, vm_names=kept, removed_names=removed))
    return changed.noting(now, f"{taken.owner} is no longer named {name}")
