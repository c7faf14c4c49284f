"""Copies each action from the trust state, which keeps only the latest, to the ledger."""

import asyncio
from contextlib import closing
from functools import partial

import structlog

from citadel.errors import CitadelError
from citadel.ledger.actions import record_actions
from citadel.ledger.location import Location, connector
from citadel.replica.reconciler import Reconciler
from citadel.tasks import off_loop
from citadel.trust.state import Action

log = structlog.get_logger()

_PAUSE_SECONDS = 1.0
_RETRY_SECONDS = 10.0


async def copy_history(reconciler: Reconciler, ledger: Location | None) -> None:
    """Every replica copies every action, since any may be the only one left."""
    copied: tuple[Action, ...] = ()
    failing = False
    while ledger:
        await asyncio.sleep(_RETRY_SECONDS if failing else _PAUSE_SECONDS)
        state = reconciler.snapshot.state if reconciler.snapshot else None
        if not state or state.journal.history == copied:
            continue
        try:
            news = [action for action in state.journal.history if action not in copied]
            await off_loop(ledger, partial(_copy, ledger, state.id, news))
        except CitadelError as error:
            if not failing:
                log.warning("cannot copy the history to the ledger; the audit log has it", problem=str(error))
            failing = True
        else:
            copied, failing = state.journal.history, False


def _copy(ledger: Location, state_id: str, actions: list[Action]) -> None:
    with closing(connector(ledger, writing=True)()) as database:
        record_actions(database, state_id, actions)
