"""`citadel history`."""

import asyncio
import sys
from datetime import datetime
from typing import Annotated

from citadel.cli.declared import with_flags
from citadel.cli.lists import print_csv, print_table
from citadel.cli.options import ListOutput, ListOutputOption, parse_past
from citadel.cli.state_options import LedgerQueryOptions, StateOptions
from citadel.cli.terminal import print_json
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.ledger.actions import recorded_actions
from citadel.trust.actions import action_fields, count_missing, merged
from citadel.trust.state import Action, ActionKind, State

_FIELDS = ("number", "at", "kind", "what", "actor", "actor_source", "reason")
_SOURCES = {
    "kubernetes": "Kubernetes user",
    "pod": "someone in that pod",
    "login": "local login",
    "replica": "replica",
}


@with_flags
def history(
    where: StateOptions,
    ledger: LedgerQueryOptions,
    since: Annotated[
        datetime | None, Flag("CITADEL_HISTORY_SINCE", "Only from this time, or this long ago.", "TIME", parse_past)
    ] = None,
    kind: Annotated[ActionKind | None, Flag("CITADEL_HISTORY_KIND", "Only actions of this kind.", "KIND")] = None,
    output: ListOutputOption = ListOutput.TEXT,
) -> None:
    """Show who changed what, when and why, oldest first."""
    known = _all_known(asyncio.run(where.load()), where, ledger)
    actions = [each for each in known if kind in (None, each.kind) and (since is None or each.at >= since)]
    if output is ListOutput.JSON:
        print_json([*map(action_fields, actions)])
    elif output is ListOutput.CSV:
        print_csv(_FIELDS, map(action_fields, actions))
    elif not print_table(("when", "kind", "who", "what", "why"), map(_cells, actions)):
        print("Nothing matches." if known else "No action is recorded.")


def _all_known(state: State, where: StateOptions, ledger: LedgerQueryOptions) -> list[Action]:
    actions, cause = (
        merged(state.journal.history),
        "the trust state keeps only the latest, and no ledger here has the rest",
    )
    try:
        with ledger.open_if_kept(where.state) as database:
            actions = merged(actions, recorded_actions(database, state.id) if database else ())
    except CitadelError as error:
        cause = str(error)
    if missing := count_missing(actions):
        fix = 'see the "action" lines of the audit log'
        print(f"warning: earlier actions are missing ({missing}): {cause}; {fix}", file=sys.stderr)
    return actions


def _cells(action: Action) -> tuple[object, ...]:
    author = action.author
    who = f"{author.actor} ({_SOURCES.get(author.source, author.source)})"
    return action.at, action.kind, who, action.what, author.reason
