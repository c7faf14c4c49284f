"""Writes the objects of one family, without going back to an older generation or fighting another writer."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import structlog

from citadel.kube.client import Api, ApiError
from citadel.publish.objects import Desired, Observed, SyncStatus

log = structlog.get_logger()

# Between batches the objects are surveyed again, so a new namespace never waits behind thousands of writes.
BATCH = 200
_CONCURRENCY = 4
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0
# The first overwrite may be a rotation and the second a slip of the hand. A third so soon would be a fight.
_MAX_OVERWRITES = 2
_QUARREL_SECONDS = 600.0
# How RBAC, a quota, an admission policy or a webhook says no.
_REFUSED = (400, 403, 422)


@dataclass
class Survey:
    """The result of comparing a family's objects with what is desired."""

    due: list[str] = field(default_factory=list)
    """The namespaces to write in now."""
    pending: int = 0
    """The number of objects that are not current yet."""
    conflicts: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why some of the pending ConfigMaps could not be created. No pod can mount old roots there, so nothing waits."""

    @property
    def problems(self) -> list[str]:
        return [*self.conflicts, *self.failures]

    @staticmethod
    def total(surveys: Sequence["Survey"]) -> "Survey":
        """Adds up what several families have pending, and why."""
        return Survey(
            pending=sum(survey.pending for survey in surveys),
            conflicts=[conflict for survey in surveys for conflict in survey.conflicts],
            failures=[failure for survey in surveys for failure in survey.failures],
            refusals=[refusal for survey in surveys for refusal in survey.refusals],
        )


def summary(problems: Sequence[str]) -> str:
    """Returns one of the problems, always the same one, and counts the rest."""
    return f"{min(problems)} (and {len(problems) - 1} more)" if len(problems) > 1 else "".join(problems)


@dataclass(frozen=True, slots=True)
class _Failure:
    text: str
    status: int
    seen: Observed | None
    delay: float
    retry_at: float


@dataclass(slots=True)
class _Overwrites:
    count: int
    at: float
    replaced_version: str
    given_up: bool = False


class Writer:
    """Writes one family's objects, and remembers failures to back off from and objects that others change.

    In a remote cluster it never patches, as Istio's account there may only create and update. Nor does it stamp an
    object that is right already, as several primaries may own that cluster.
    """

    def __init__(self, api: Api, results: Counter[str], istio_namespace: str, *, remote: bool = False) -> None:
        self._api, self._results, self._istio_namespace, self._remote = api, results, istio_namespace, remote
        self._digest = ""
        self._failures: dict[str, _Failure] = {}
        self._overwrites: dict[str, _Overwrites] = {}

    def survey(self, desired: Desired, namespaces: Iterable[str], objects: Mapping[str, Observed]) -> Survey:
        if desired.digest != self._digest:
            self._digest, self._failures, self._overwrites = desired.digest, {}, {}
        found, now, failures = Survey(), time.monotonic(), {}
        for namespace in namespaces:
            key = desired.family.key_in(namespace)
            seen = objects.get(key)
            sync_status = self._sync_status(desired, seen)
            if sync_status is SyncStatus.CURRENT:
                continue
            found.pending += 1
            if conflict := self._conflict(namespace, seen, sync_status, now):
                found.conflicts.append(f"{desired.family.kind} {key} {conflict}")
                continue
            failure = self._failures.get(namespace)
            # An object that has changed since may have been mended, and does not wait its turn.
            if failure and failure.seen == seen:
                failures[namespace] = failure
                # A refusal in istiod's own namespace means that publishing does not work in this cluster at all.
                optional = desired.family.kind == "ConfigMap" and namespace != self._istio_namespace
                refused = optional and seen is None and failure.status in _REFUSED
                (found.refusals if refused else found.failures).append(failure.text)
                if now < failure.retry_at:
                    continue
            found.due.append(namespace)
        self._failures = failures
        # A pod cannot start without its roots, so a new namespace goes before a rotation's backlog.
        found.due.sort(key=lambda namespace: desired.family.key_in(namespace) in objects)
        return found

    async def write(
        self, desired: Desired, survey: Survey, objects: Mapping[str, Observed], wanted: Callable[[], bool]
    ) -> None:
        """Writes one batch. `wanted` is asked before each object, as the state can change while others are written."""
        queue = iter(survey.due[:BATCH])

        async def work() -> None:
            for namespace in queue:
                if not wanted():
                    return
                await self._write(desired, namespace, objects.get(desired.family.key_in(namespace)), wanted)

        await asyncio.gather(*(work() for _ in range(_CONCURRENCY)))

    def _sync_status(self, desired: Desired, seen: Observed | None) -> SyncStatus:
        sync_status = desired.sync_status(seen)
        return SyncStatus.CURRENT if self._remote and sync_status is SyncStatus.UNSTAMPED else sync_status

    def _conflict(self, namespace: str, seen: Observed | None, sync_status: SyncStatus, now: float) -> str | None:
        if sync_status is SyncStatus.AHEAD:
            return "is stamped with a later generation than the state's: if that lasts, delete it"
        before = self._overwrites.get(namespace)
        if seen is None:
            self._overwrites.pop(namespace, None)
        elif before and seen.version != before.replaced_version:
            before.given_up |= before.count >= _MAX_OVERWRITES and now - before.at < _QUARREL_SECONDS
            if before.given_up:
                return "keeps being changed by another writer: stop that writer, then delete it or restart Citadel"
        return None

    async def _write(self, desired: Desired, namespace: str, seen: Observed | None, wanted: Callable[[], bool]) -> None:
        # The object may have changed since the survey.
        sync_status, collection = self._sync_status(desired, seen), desired.family.collection(namespace)
        path = f"{collection}/{desired.family.name}"
        if sync_status is SyncStatus.CURRENT or self._conflict(namespace, seen, sync_status, time.monotonic()):
            return
        try:
            if seen is None:
                await self._api.request("POST", collection, body=desired.new_object())
            elif self._remote:
                whole = (await self._api.request("GET", path)).body
                if not wanted():
                    return
                await self._api.request("PUT", path, body=desired.replacement(whole, seen))
            else:
                await self._api.request("PATCH", path, body=desired.patch(seen))
        except ApiError as error:
            # These say only that the cache is a moment behind.
            if error.status != 409 and not (error.status == 404 and seen):
                self._failed(namespace, seen, error)
            return
        self._results["written"] += 1
        self._failures.pop(namespace, None)
        if seen:
            self._overwrote(desired, namespace, seen)

    def _overwrote(self, desired: Desired, namespace: str, seen: Observed) -> None:
        before, now = self._overwrites.get(namespace), time.monotonic()
        recent = before.count if before and now - before.at < _QUARREL_SECONDS else 0
        self._overwrites[namespace] = _Overwrites(recent + 1, now, seen.version)
        if seen.digest != desired.digest and (before or seen.state != desired.state):
            name = desired.family.key_in(namespace)
            log.warning("replaced what another writer published", kind=desired.family.kind, name=name)

    def _failed(self, namespace: str, seen: Observed | None, error: ApiError) -> None:
        before = self._failures.get(namespace)
        delay = min(2 * before.delay, _LAST_RETRY_SECONDS) if before else _FIRST_RETRY_SECONDS
        self._failures[namespace] = _Failure(str(error), error.status, seen, delay, time.monotonic() + delay)
        self._results["failed"] += 1
