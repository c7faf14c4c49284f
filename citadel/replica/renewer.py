"""One replica's part in asking the upstream for an intermediate. The reconciler takes up what this stores."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import structlog

from citadel.ca.signer import keep_key, make_request
from citadel.durations import format_duration, utc_now
from citadel.errors import CitadelError, unexpected
from citadel.pki.keys import check_key
from citadel.replica.inputs import load_certificates
from citadel.replica.reconciler import Reconciler
from citadel.store.base import Store, update_document
from citadel.tasks import off_loop
from citadel.trust import renewal, requests
from citadel.trust.state import SharedSettings, State, Unstarted
from citadel.upstream.base import Order, Rejected, Undecided, Unreadable, Upstream
from citadel.upstream.settings import UpstreamSettings

log = structlog.get_logger()
_LOOK_SECONDS = 0.5
_TIME_TO_STORE = timedelta(seconds=15)
_Step = Callable[[Any], State | Unstarted]
"""Takes a `Document`, and returns the same kind."""


class _NotOurs(Exception):
    """Another replica has the job, or an operator has changed it."""


class Renewer:
    """Claims a renewal that is due, stores a key for it, asks, and stores the outcome."""

    def __init__(
        self,
        store: Store,
        reconciler: Reconciler,
        upstream: Upstream,
        settings: UpstreamSettings,
        policy: SharedSettings,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._store, self._reconciler, self._upstream = store, reconciler, upstream
        self._settings, self._policy, self._clock = settings, policy, clock
        self._term = settings.timeout + _TIME_TO_STORE
        self._started = clock()
        self._problem = ""

    async def run(self) -> None:
        while True:
            await self.look()
            await asyncio.sleep(_LOOK_SECONDS)

    async def look(self) -> None:
        """Makes one attempt, if the reconciler's copy shows that one is due."""
        seen = self._reconciler.document
        if seen is None or not self._may_claim(seen):
            return
        try:
            with suppress(_NotOurs):
                await self._attempt()
            self._problem = ""
        except CitadelError as error:
            if str(error) != self._problem:
                log.error("cannot store the renewal", problem=str(error))
            self._problem = str(error)

    def _may_claim(self, document: State | Unstarted) -> bool:
        now = self._clock()
        paused = renewal.must_pause(document, self._started, now)
        return not paused and renewal.may_claim(document, self._settings.name, self._term, now)

    async def _attempt(self) -> None:
        until = self._clock() + self._term
        document = await self._update(self._may_claim, lambda latest: renewal.claimed(latest, until, self._clock()))

        def is_ours(latest: State | Unstarted) -> bool:
            return latest.renewal.job is not None and latest.renewal.job.claimed_until == until

        assert document.renewal.job
        # The key is made after the claim, so that replicas which race leave no spare ones in an HSM.
        try:
            async with asyncio.timeout(self._settings.timeout.total_seconds()):
                outcome = await self._ask(
                    document if document.renewal.request else await self._with_key(document, is_ours)
                )
        except Undecided as waiting:
            outcome = partial(renewal.undecided, text=str(waiting), policy=self._policy)
        except Unreadable as error:
            outcome = partial(renewal.refused, problem=str(error), policy=self._policy)
        except _NotOurs:
            raise
        except Exception as error:
            final = isinstance(error, Rejected)
            outcome = partial(renewal.failed, problem=self._describe(error), policy=self._policy, final=final)
        stored = await self._update(is_ours, lambda latest: outcome(latest, now=self._clock()))
        if stored.renewal.job and stored.renewal.job.failures > document.renewal.job.failures:
            log.error("asking the upstream failed", upstream=self._settings.name, problem=stored.renewal.job.problem)

    async def _with_key(self, document: State | Unstarted, is_ours: Callable[[Any], bool]) -> State | Unstarted:
        need = requests.request_need(document, self._policy, self._clock())
        request = await asyncio.to_thread(make_request, replace(need, ca_extensions=self._upstream.takes_ca_extensions))
        return await self._update(is_ours, lambda latest: requests.with_request(latest, request, self._clock()))

    async def _ask(self, document: State | Unstarted) -> Callable[..., State | Unstarted]:
        request, path = requests.pending(document), self._settings.roots
        await asyncio.to_thread(keep_key, request.key, check_key(request.csr.public_key()))
        # The pins are read first, so that a mistake in them costs no signature.
        pinned = await off_loop(path, partial(load_certificates, path)) if path else ()
        renewal.check_worth_asking(document, pinned, self._policy, self._clock())
        assert document.renewal.job
        order = Order(renewal.order_name(document), request.csr, self._settings.lifetime)
        answer = document.renewal.job.answer or await self._upstream.sign(order)
        return partial(renewal.answered, answer=answer, pinned=pinned, policy=self._policy)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, CitadelError):
            return str(error)
        if isinstance(error, TimeoutError):
            return f"no answer in {format_duration(self._settings.timeout)}: check it, or raise --upstream-timeout"
        return f"{unexpected(error)}: report this as a fault in Citadel"

    async def _update(self, may: Callable[[Any], bool], step: _Step) -> State | Unstarted:
        def change(latest: State | Unstarted | None) -> State | Unstarted:
            if latest is None or not may(latest):
                raise _NotOurs
            return step(latest)

        return await update_document(self._store, change, self._clock)
