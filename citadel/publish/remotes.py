"""Publishes to the remote clusters that this control plane owns, each in a task of its own that delays no other."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from citadel.auth.clusters import ClusterRegistry
from citadel.auth.workloads import find
from citadel.errors import CitadelError, Unavailable, unexpected
from citadel.kube.client import Api, ApiError, Json
from citadel.publish.destination import FRESH, Destination, Scope
from citadel.publish.writer import Survey, summary
from citadel.tasks import background
from citadel.trust.state import State

log = structlog.get_logger()

OWNERS_ANNOTATION = "topology.istio.io/controlPlaneClusters"
_STEP_SECONDS = 0.25
_SURVEY_SECONDS = 1.0
_OWNERSHIP_SECONDS = 2.0
# A cluster that catches up within this time, as after a new namespace, is not worth a warning.
_CATCH_UP_SECONDS = 2.0
# The problem is stored in the trust state, whose size a remote cluster must not decide.
_LONGEST_CAUSE = 1000
_MOST_CLUSTERS_NAMED = 20


def is_owned_by(names: frozenset[str], istio_namespace: Json | None) -> bool:
    """Applies istiod's own test to a remote cluster's Istio namespace. Like istiod, it does not trim the names."""
    annotations = (istio_namespace["metadata"].get("annotations") if istio_namespace else None) or {}
    return not {*names, "*"}.isdisjoint(annotations.get(OWNERS_ANNOTATION, "").split(","))


@dataclass(frozen=True, slots=True)
class Lag:
    """How far one remote cluster, or all of them, are from current. `problem` is what the operator is told."""

    pending: int = 0
    conflicts: int = 0
    problem: str = ""
    refusals: tuple[str, ...] = ()
    """As in a `Survey`."""

    @property
    def awaited(self) -> bool:
        return self.pending > len(self.refusals)


@dataclass(frozen=True)
class Source:
    """What the publishers of all remote clusters work from."""

    scope: Scope
    local_names: frozenset[str]
    results: Counter[str]
    current: Callable[[], State]
    """Returns the replica's state, or raises `Unavailable`."""
    still_wanted: Callable[[State], bool]


class RemoteCluster:
    """Keeps asking who owns one remote cluster, and publishes there while this control plane does."""

    def __init__(self, name: str, api: Api, source: Source) -> None:
        self.api = api
        self._name, self._source = name, source
        self._lag = Lag(1, problem="it has not answered yet")
        self._surveyed: State | None = None
        """The state that `_lag` was measured against, if it depends on one."""
        self._behind_since = math.inf
        self._owned: bool | None = None
        self._changed = False

    def lag(self) -> Lag:
        """Returns the lag behind the replica's latest state. A cluster of another primary has none."""
        lag, now = self._lag, time.monotonic()
        if not lag.awaited and self._surveyed and not self._source.still_wanted(self._surveyed):
            lag = Lag(1)
        self._behind_since = min(self._behind_since, now) if lag.awaited else math.inf
        if not lag.problem and now - self._behind_since > _CATCH_UP_SECONDS:
            return Lag(lag.pending, lag.conflicts, "its objects are still being written")
        return lag

    async def run(self) -> NoReturn:
        while True:
            try:
                if await self._is_owned():
                    await self._publish_while_owned()
                self._lag, self._surveyed = Lag(), None
            except Exception as error:  # Nothing that one remote cluster sends may stop the CA.
                problem = str(error) if isinstance(error, CitadelError) else unexpected(error)
                self._lag, self._surveyed = Lag(1, problem=problem), None
            await asyncio.sleep(_OWNERSHIP_SECONDS)

    async def _is_owned(self) -> bool:
        # Unlike a quiet watch, a request soon shows that the cluster has gone, and that it is back.
        try:
            namespace = await find(self.api, "/api/v1/namespaces", self._source.scope.istio_namespace)
        except ApiError as error:
            raise CitadelError(f"cannot tell which control plane owns it: {error}") from None
        owned = is_owned_by(self._source.local_names, namespace)
        if owned != self._owned:
            verdict = "publishing to a remote cluster" if owned else "leaving a remote cluster to its own control plane"
            log.info(verdict, cluster=self._name, decided_by=OWNERS_ANNOTATION)
            self._owned = owned
        return owned

    async def _publish_while_owned(self) -> None:
        self._lag = Lag(1, problem="its objects are not loaded yet")
        destination = Destination(self.api, self._source.scope, self._source.results, self._on_change, remote=True)
        async with background(*(informer.run() for informer in destination.informers), self._publish(destination)):
            while True:
                await asyncio.sleep(_OWNERSHIP_SECONDS)
                if not await self._is_owned():
                    return
                for informer in destination.informers:
                    # A new list proves the objects current at once, which a resumed watch can take minutes to do.
                    if informer.synced.is_set() and (informer.problem or informer.age() > FRESH):
                        raise CitadelError(informer.problem or "its objects have not been read lately")

    async def _publish(self, destination: Destination) -> NoReturn:
        surveyed_at = -math.inf
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            if problems := [informer.problem for informer in destination.informers if informer.problem]:
                self._lag = Lag(1, problem=summary(problems))
            elif all(informer.synced.is_set() for informer in destination.informers):
                retry = self._lag.pending and time.monotonic() - surveyed_at >= _SURVEY_SECONDS
                if retry or self._changed or not (self._surveyed and self._source.still_wanted(self._surveyed)):
                    self._changed, surveyed_at = False, time.monotonic()
                    await self._write_batch(destination)

    async def _write_batch(self, destination: Destination) -> None:
        try:
            state = self._source.current()
        except Unavailable:
            self._changed = True
            return
        surveys = destination.survey(state)
        total = Survey.total(surveys)
        refusals = tuple(f"remote cluster {self._name}: {text[:_LONGEST_CAUSE]}" for text in total.refusals)
        self._lag, self._surveyed = Lag(total.pending, len(total.conflicts), summary(total.problems), refusals), state
        try:
            # The change that is about to be undone may be a new owner's.
            if any(survey.due for survey in surveys) and not await self._is_owned():
                return
        except CitadelError as error:
            self._lag = Lag(total.pending, problem=str(error))
            return
        await destination.write(state, surveys, lambda: self._source.still_wanted(state))

    def _on_change(self, *_: object) -> None:
        self._changed = True


class Remotes:
    """Follows the cluster registry for the length of a term, with one `RemoteCluster` for each connection in it."""

    def __init__(self, registry: ClusterRegistry, source: Source) -> None:
        self._registry, self._source = registry, source
        self._running: dict[str, tuple[RemoteCluster, asyncio.Task[None]]] = {}

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                connections = self._registry.connections()
                for name, (remote, task) in list(self._running.items()):
                    if connections.get(name) is not remote.api:
                        task.cancel()
                        del self._running[name]
                for name, api in connections.items():
                    if isinstance(api, Api) and name not in self._running:
                        remote = RemoteCluster(name, api, self._source)
                        self._running[name] = remote, tasks.create_task(remote.run())
                await asyncio.sleep(_STEP_SECONDS)

    def lag(self) -> Lag:
        """Returns the lag of all clusters together, without waiting for any. Whatever is unknown counts as behind."""
        if problem := self._registry.list_problem():
            return Lag(1, problem=problem)
        lags = {name: self._lag_of(name, api) for name, api in sorted(self._registry.connections().items())}
        behind = [name for name, lag in lags.items() if lag.problem]
        problem = ""
        if behind:
            problem = f"remote cluster {behind[0]} is not current: {lags[behind[0]].problem[:_LONGEST_CAUSE]}"
        if others := behind[1:]:
            unnamed = ", and others" if len(behind) > _MOST_CLUSTERS_NAMED else ""
            problem += f"; also not current: {', '.join(others[: _MOST_CLUSTERS_NAMED - 1])}{unnamed}"
        pending, conflicts = sum(lag.pending for lag in lags.values()), sum(lag.conflicts for lag in lags.values())
        return Lag(pending, conflicts, problem, tuple(text for lag in lags.values() for text in lag.refusals))

    def _lag_of(self, name: str, api: Api | str) -> Lag:
        if name in self._running and (remote := self._running[name][0]).api is api:
            return remote.lag()
        return Lag(1, problem=api if isinstance(api, str) else "it has not answered yet")
