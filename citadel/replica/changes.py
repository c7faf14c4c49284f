"""Audits what is new in each state that a replica reads."""

import structlog

from citadel.ca.audit import about_certificate, audit_signature
from citadel.durations import format_time
from citadel.logs import audit_logger
from citadel.pki.certificates import name_of
from citadel.trust.actions import action_fields
from citadel.trust.extra_roots import extra_root_problems
from citadel.trust.revocation.entries import revoked_leaves
from citadel.trust.state import State

_audit = audit_logger()
log = structlog.get_logger()


def audit_changes(before: State | None, state: State) -> None:
    """Records what is new in a state that a replica has read, which includes what commands signed elsewhere."""
    known = before.journal.timeline if before else state.journal.timeline[:-1]
    for event in state.journal.timeline:
        if event not in known:
            _audit.info("trust", step=event.text, state=state.id, generation=state.generation)
    # A replica that starts copies them all, as none may have been running when they were stored.
    for action in state.journal.history:
        if not before or action not in before.journal.history:
            _audit.info("action", **action_fields(action) | {"at": format_time(action.at)}, state=state.id)
    _audit_revocations(before, state)
    wanted = state.target.authority
    if before and before.target.authority != wanted:
        audit_signature("wanted", wanted.signer, wanted.key_id, **about_certificate(wanted.signer))
    known_problems = extra_root_problems(before) if before else []
    for problem in extra_root_problems(state):
        if problem not in known_problems:
            log.warning("extra roots", problem=problem)
    if before and (
        dropped := [name_of(root) for root in before.inputs.extra_roots if root not in state.inputs.extra_roots]
    ):
        log.warning("extra roots are no longer trusted", roots=dropped)


def _audit_revocations(before: State | None, state: State) -> None:
    """Records each entry that is new to this replica, as a line of the history has no room for serials."""
    known = {(leaf.serial, leaf.signer) for leaf in revoked_leaves(before)} if before else set()
    for leaf in revoked_leaves(state):
        if (leaf.serial, leaf.signer) not in known:
            _audit.info("revoked", serial=f"{leaf.serial:x}", not_after=format_time(leaf.expires), signer=leaf.signer)
