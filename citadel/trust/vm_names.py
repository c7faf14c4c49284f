"""The DNS names that `citadel token --dns-name` has given out. Storing them keeps each name to one identity."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.pki.names import allowed_hosts
from citadel.pki.templates import Template
from citadel.trust.codec import check_room
from citadel.trust.state import State

MAX_VM_NAMES = 1000


def with_vm_names(state: State, owner: str, names: Sequence[str], now: datetime) -> State:
    """Gives the names to `owner`, which is NAMESPACE/ACCOUNT."""
    config = state.newest.config
    for name in names:
        if not allowed_hosts([name], (*config.chain, *config.own_roots)):
            raise CitadelError(f"the signer's name constraints forbid {name}: choose a name that they permit")
        if (holder := state.vm_names.get(name, owner)) != owner:
            raise CitadelError(f"{name} is given to {holder}: first take it back with `citadel names remove`")
        for template in state.policy.name_templates:
            if Template(template).could_give(name):
                raise CitadelError(f"the template {template!r} could give {name} to a workload: choose another name")
    given = {**state.vm_names, **dict.fromkeys(names, owner)}
    if given == state.vm_names:
        return state
    if len(given) > MAX_VM_NAMES:
        raise CitadelError(f"at most {MAX_VM_NAMES} names can be given to VMs: remove some with `citadel names remove`")
    return check_room(replace(state, vm_names=given).noting(now, f"{owner} may be named {', '.join(names)}"))


def without_vm_name(state: State, name: str, now: datetime) -> State:
    if name not in state.vm_names:
        raise CitadelError(f"{name} is not given to a VM: see `citadel names list`")
    kept = {other: owner for other, owner in state.vm_names.items() if other != name}
    return replace(state, vm_names=kept).noting(now, f"{state.vm_names[name]} is no longer named {name}")
