"""`citadel history`."""

import sys
from datetime import datetime
from functools import partial
from typing import Annotated

from citadel.cli.declared import with_flags
from citadel.cli.lists import print_csv, print_table
from citadel.cli.options import ListOutput, ListOutputOption, parse_past
from citadel.cli.state_options import LedgerQueryOptions, StateOptions
from citadel.cli.terminal import print_json
from citadel.flags import Flag
from citadel.ledger.actions import all_actions
from citadel.trust.actions import action_fields
from citadel.trust.state import Action, ActionKind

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
    known, problem = all_actions(where.look_at_state(), partial(ledger.open_if_kept, where.state))
    if problem:
        print(f"warning: {problem}", file=sys.stderr)
    actions = [each for each in known if kind in (None, each.kind) and (since is None or each.at >= since)]
    if output is ListOutput.JSON:
        print_json([*map(action_fields, actions)])
    elif output is ListOutput.CSV:
        print_csv(_FIELDS, map(action_fields, actions))
    elif not print_table(("when", "kind", "who", "what", "why"), map(_cells, actions)):
        print("Nothing matches." if known else "No action is recorded.")


def _cells(action: Action) -> tuple[object, ...]:
    author = action.author
    who = f"{author.actor} ({_SOURCES.get(author.source, author.source)})"
    return action.at, action.kind, who, action.what, author.reason
