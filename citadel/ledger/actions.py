"""The ledger's copy of who changed what. It is never pruned.

Its table is optional, since a replica may lack the right to make it.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from citadel.ledger.database import Database, LedgerError
from citadel.ledger.entry import stored_time
from citadel.trust.codec.actions import decode_action, encode_action
from citadel.trust.state import Action

_TABLE = (
    "CREATE TABLE IF NOT EXISTS citadel_actions (state TEXT NOT NULL, acted_at BIGINT NOT NULL, "
    "number BIGINT NOT NULL, action TEXT NOT NULL, PRIMARY KEY (state, acted_at, number))"
)


def record_actions(database: Database, state_id: str, actions: Iterable[Action]) -> None:
    """Adds those that are not there yet. As JSON they are ASCII, which a database of any encoding takes."""
    with suppress(LedgerError), database.exclusively():
        database.execute(_TABLE)
    for action in actions:
        text = json.dumps(encode_action(action), default=datetime.isoformat)
        row = state_id, stored_time(action.at), action.number, text
        database.execute("INSERT INTO citadel_actions VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", row)


def recorded_actions(database: Database, state_id: str) -> list[Action]:
    rows = database.execute("SELECT action FROM citadel_actions WHERE state = ?", [state_id])
    try:
        return [decode_action(json.loads(text)) for (text,) in rows]
    except (ValueError, KeyError, TypeError):
        raise LedgerError(f"a row of citadel_actions in {database} is damaged") from None
