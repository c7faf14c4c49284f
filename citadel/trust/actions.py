"""The record of who changed what. The state keeps the latest actions, and replicas copy each to longer records."""

import json
from collections.abc import Iterable
from dataclasses import astuple, replace
from datetime import datetime
from typing import Any

from citadel.trust.state import Action, ActionKind, Author, State

MAX_ACTIONS = 50
_MAX_TEXT = 400
_MAX_BYTES = 24 << 10  # The record shares a Secret with the horizon, which must always have room to be written.


def with_action(state: State, kind: ActionKind, what: str, author: Author, now: datetime) -> State:
    author = replace(author, actor=_one_line(author.actor))
    number = max((action.number for action in state.journal.history), default=0) + 1
    history = latest([*state.journal.history, Action(number, now, kind, _one_line(what), author)])
    return state.having(replace(state.journal, history=history))


def with_change_recorded(before: State | None, after: State, kind: ActionKind, author: Author, now: datetime) -> State:
    """Records a change in the words of the notes that it left in the timeline."""
    known = before.journal.timeline if before else after.journal.timeline[:-1]
    notes = [event.text for event in after.journal.timeline if event not in known]
    return with_action(after, kind, ". ".join(notes) or "The trust state was changed", author, now)


def merged(*records: Iterable[Action]) -> list[Action]:
    """Returns each action once, oldest first."""
    return sorted({action for record in records for action in record}, key=lambda action: (action.at, action.number))


def count_missing(actions: Iterable[Action]) -> int:
    """Counts the actions that were numbered, and are not among these."""
    numbers = {action.number for action in actions}
    return max(numbers, default=0) - len(numbers)


def latest(actions: Iterable[Action]) -> tuple[Action, ...]:
    """Returns those that the state keeps. Numbers rise whatever the clock does, so they say which are the latest."""
    kept = sorted(set(actions), key=astuple)[-MAX_ACTIONS:]
    while sum(len(json.dumps([each.what, each.author.actor, each.author.reason])) for each in kept) > _MAX_BYTES:
        del kept[0]
    return tuple(kept)


def action_fields(action: Action) -> dict[str, Any]:
    """Returns an action as the ledger, the audit log and `citadel history` have it."""
    author = {"actor": action.author.actor, "actor_source": action.author.source, "reason": action.author.reason}
    return {"number": action.number, "at": action.at, "kind": action.kind, "what": action.what, **author}


def _one_line(text: str) -> str:
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."
