"""Polls partners' endpoints. Any replica may, and the first to store a result spares the others."""

import asyncio
import random

import structlog

from citadel.durations import utc_now
from citadel.errors import CitadelError, unexpected
from citadel.pki.bundles import Bundle
from citadel.replica.reconciler import Reconciler
from citadel.trust.partners import find_partner, is_due, with_poll
from citadel.trust.state import Partner

log = structlog.get_logger()
_LOOK_SECONDS = 0.5
_PAUSE_AFTER_NO_WRITE_SECONDS = 30


async def follow_partners(reconciler: Reconciler) -> None:
    """Each partner has a task of its own, so that one which hangs delays no other."""
    polls: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            polls = {domain: task for domain, task in polls.items() if not task.done()}
            if snapshot := reconciler.snapshot:
                for partner in snapshot.state.federation.partners:
                    if partner.domain not in polls and is_due(partner, snapshot.state.policy, utc_now()):
                        polls[partner.domain] = group.create_task(_poll(reconciler, partner))
            await asyncio.sleep(random.uniform(0.5, 1.5) * _LOOK_SECONDS)


async def _poll(reconciler: Reconciler, partner: Partner) -> None:
    result = await _attempt(partner)
    try:
        state = await reconciler.update(lambda state: with_poll(state, partner, result, utc_now()))
    except CitadelError as error:
        log.error("cannot store a partner's bundle", partner=partner.domain, problem=str(error))
        await asyncio.sleep(_PAUSE_AFTER_NO_WRITE_SECONDS)
        return
    if (polled := find_partner(state, partner.domain)) and polled.problem not in ("", partner.problem):
        log.warning("a partner's poll failed; its last bundle stays", partner=partner.domain, problem=polled.problem)


async def _attempt(partner: Partner) -> Bundle | CitadelError:
    """Nothing that a partner sends may end the CA."""
    from citadel.federation.fetch import fetch_bundle  # A mesh with no partner does without the HTTP client.

    try:
        return await fetch_bundle(partner)
    except CitadelError as error:
        return error
    except Exception as error:
        log.error("unexpected failure", partner=partner.domain, exc_info=error)
        return CitadelError(f"{unexpected(error)}: report the logged traceback")
