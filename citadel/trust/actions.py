"""The record of who changed what. The state keeps the latest actions, and replicas copy each to longer records."""

import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from citadel.trust.state import Action, ActionKind, Author, State

MAX_ACTIONS = 50
_MAX_TEXT = 400
_MAX_BYTES = 24 << 10  # The record shares a Secret with the horizon, which must always have room to be written.


def with_action(state: State, kind: ActionKind, what: str, author: Author, now: datetime) -> State:
    author = replace(author, actor=_one_line(author.actor))
    number = max((action.number for action in state.actions), default=0) + 1
    return replace(state, actions=_latest([*state.actions, Action(number, now, kind, _one_line(what), author)]))


def with_change_recorded(before: State | None, after: State, kind: ActionKind, author: Author, now: datetime) -> State:
    """Records a change in the words of the notes that it left in the timeline."""
    known = before.history if before else after.history[:-1]
    notes = [event.text for event in after.history if event not in known]
    return with_action(after, kind, ". ".join(notes) or "The trust state was changed", author, now)


def with_lost_actions(state: State, other: State) -> State:
    return replace(state, actions=_latest(merged(state.actions, other.actions)))


def merged(*records: Iterable[Action]) -> list[Action]:
    """Returns each action once, oldest first."""
    return sorted({action for record in records for action in record}, key=lambda action: (action.at, action.number))


def count_missing(actions: Iterable[Action]) -> int:
    """Counts the actions that were numbered, and are not among these."""
    numbers = {action.number for action in actions}
    return max(numbers, default=0) - len(numbers)


def _latest(actions: list[Action]) -> tuple[Action, ...]:
    actions = actions[-MAX_ACTIONS:]
    while sum(len(json.dumps([each.what, each.author.actor, each.author.reason])) for each in actions) > _MAX_BYTES:
        del actions[0]
    return tuple(actions)


def _one_line(text: str) -> str:
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."
