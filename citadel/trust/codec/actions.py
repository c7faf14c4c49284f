"""The stored form of an action. The ledger, the audit log and `citadel history` have the same fields."""

from typing import Any

from citadel.trust.codec.values import as_text, as_time, typed
from citadel.trust.state import Action, Author


def encode_action(action: Action) -> dict[str, Any]:
    return {
        "number": action.number,
        "at": action.at,
        "kind": action.kind,
        "what": action.what,
        "actor": action.author.actor,
        "actor_source": action.author.source,
        "reason": action.author.reason,
    }


def decode_action(action: Any) -> Action:
    """Takes any kind and source, as a later release may have more."""
    kind: Any = as_text(action["kind"])
    source: Any = as_text(action["actor_source"])
    author = Author(as_text(action["actor"]), source, as_text(action["reason"]))
    return Action(typed(int, action["number"]), as_time(action["at"]), kind, as_text(action["what"]), author)
