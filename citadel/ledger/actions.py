"""The ledger's copy of who changed what. It is never pruned.

Its table is optional, since a replica may lack the right to make it.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from typing import Any

from citadel.errors import CitadelError
from citadel.ledger.database import Database, LedgerError
from citadel.ledger.entry import stored_time
from citadel.trust.actions import action_fields, count_missing, merged
from citadel.trust.state import Action, Author, State

_TABLE = (
    "CREATE TABLE IF NOT EXISTS citadel_actions (state TEXT NOT NULL, acted_at BIGINT NOT NULL, "
    "number BIGINT NOT NULL, action TEXT NOT NULL, PRIMARY KEY (state, acted_at, number))"
)


def record_actions(database: Database, state_id: str, actions: Iterable[Action]) -> None:
    """Adds those that are not there yet. As JSON they are ASCII, which a database of any encoding takes."""
    with suppress(LedgerError), database.exclusively():
        database.execute(_TABLE)
    for action in actions:
        text = json.dumps(action_fields(action), default=datetime.isoformat)
        row = state_id, stored_time(action.at), action.number, text
        database.execute("INSERT INTO citadel_actions VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", row)


def recorded_actions(database: Database, state_id: str) -> list[Action]:
    rows = database.execute("SELECT action FROM citadel_actions WHERE state = ?", [state_id])
    try:
        return [_action(json.loads(text)) for (text,) in rows]
    except (ValueError, KeyError, TypeError):
        raise LedgerError(f"a row of citadel_actions in {database} is damaged") from None


def all_actions(
    state: State, open_ledger: Callable[[], AbstractContextManager[Database | None]]
) -> tuple[list[Action], str | None]:
    """Joins the state's actions and the ledger's. If some are in neither, it also says why."""
    actions = merged(state.journal.history)
    cause = "the trust state keeps only the latest, and no ledger here has the rest"
    try:
        with open_ledger() as database:
            actions = merged(actions, recorded_actions(database, state.id) if database else ())
    except CitadelError as error:
        cause = str(error)
    if missing := count_missing(actions):
        return actions, f'earlier actions are missing ({missing}): {cause}; see the "action" lines of the audit log'
    return actions, None


def _action(fields: dict[str, Any]) -> Action:
    """Takes any kind and source, as a later release may have written the row."""
    author = Author(str(fields["actor"]), fields["actor_source"], str(fields["reason"]))
    at = datetime.fromisoformat(fields["at"]).astimezone(UTC)
    return Action(int(fields["number"]), at, fields["kind"], str(fields["what"]), author)
