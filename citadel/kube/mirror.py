"""A copy in memory of one Kubernetes collection, kept current by list and watch."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from datetime import timedelta
from typing import Generic, NoReturn, TypeVar

import structlog

from citadel.kube.client import TIMEOUT, Api, ApiError, Json

T = TypeVar("T")

WATCH_PERIOD = timedelta(seconds=30)
# What reading JSON of the wrong shape raises.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError)
# Parsing a page holds the event loop, so pages are small.
_PAGE_SIZE = 100
_PAGE_TIMEOUT = timedelta(seconds=30)
_FIRST_RETRY_SECONDS = 0.25
_GONE = 410

log = structlog.get_logger()


def key_of(item: Json) -> str:
    """`NAMESPACE/NAME`, or `NAME` for an object outside namespaces."""
    metadata = item["metadata"]
    name: str = metadata["name"]
    return f"{metadata['namespace']}/{name}" if "namespace" in metadata else name


async def pages(api: Api, path: str, selectors: Mapping[str, str]) -> AsyncIterator[Json]:
    """List a collection consistently, a page at a time."""
    params = {**selectors, "limit": str(_PAGE_SIZE)}
    while True:
        page = (await api.request("GET", path, params=params, timeout=_PAGE_TIMEOUT)).body
        yield page
        if not (more := page["metadata"].get("continue")):
            return
        params["continue"] = more


class Mirror(Generic[T]):
    """Holds `keep(object)` in `items` for each object at `path`, for as long as `run` runs.

    `on_change(key, old, new)` is called after each change to `items`, with None for absent.
    `synced` is set once `items` has been complete, and `problem` is the current failure, if any.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        keep: Callable[[Json], T],
        *,
        selectors: Mapping[str, str] | None = None,
        on_change: Callable[[str, T | None, T | None], None] | None = None,
        period: timedelta = WATCH_PERIOD,
    ) -> None:
        self.items: dict[str, T] = {}
        self.synced = asyncio.Event()
        self.problem: str | None = None
        self._api = api
        self._path = path
        self._keep = keep
        self._selectors = dict(selectors or {})
        self._on_change = on_change
        self._period = max(1, int(period.total_seconds()))
        self._version: str | None = None
        self._current_at = -math.inf

    def age(self) -> timedelta:
        """How long ago `items` was last proven to hold every change."""
        if not self.synced.is_set():
            return timedelta.max
        return timedelta(seconds=time.monotonic() - self._current_at)

    async def run(self) -> NoReturn:
        delay = _FIRST_RETRY_SECONDS
        while True:
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except ApiError as error:
                if error.status == _GONE:
                    self._version = None
                else:
                    self._report(str(error))
            except MALFORMED as error:
                self._version = None
                self._report(f"{self._path} gave a malformed object ({type(error).__name__})")
            else:
                delay = _FIRST_RETRY_SECONDS
                continue
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 2, self._period)

    async def _list(self) -> None:
        # Updating in place keeps requests served, and memory flat, during a long list.
        started = time.monotonic()
        unseen = set(self.items)
        async for page in pages(self._api, self._path, self._selectors):
            for item in page["items"] or ():
                key = key_of(item)
                unseen.discard(key)
                self._set(key, self._keep(item))
            version = page["metadata"]["resourceVersion"]
        for key in unseen:
            self._set(key, None)
        self._version = version
        self._confirm(started)

    async def _watch(self) -> None:
        """Follow changes for one period, and prove that none up to its start is missing.

        A quiet watch looks like a dead one, so each begins with a consistent read. The copy is
        as new as that read once the watch reaches its version, or falls quiet and is then ended
        by the server on time.
        """
        started = time.monotonic()
        probe = await self._api.request("GET", self._path, params={**self._selectors, "limit": "1"})
        target = int(probe.body["metadata"]["resourceVersion"])
        if target < int(self._version or 0):
            raise ApiError(_GONE, "the cluster was restored from a backup")
        params = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version or "",
            "timeoutSeconds": str(self._period),
        }
        limit = timedelta(seconds=self._period) + TIMEOUT
        opened = heard = time.monotonic()
        async with aclosing(self._api.stream(self._path, params=params, limit=limit)) as events:
            async for event in events:
                if int(self._apply(event)) >= target:
                    self._confirm(started)
                if event["type"] != "BOOKMARK":
                    heard = time.monotonic()
                # A backlog of events arrives without a pause; let requests in between them.
                await asyncio.sleep(0)
        ended = time.monotonic()
        if ended - heard >= self._period / 2:
            self._confirm(started)
        elif ended - opened < self._period / 2:
            raise ApiError(0, f"the Kubernetes API server ended the watch of {self._path} early")

    def _apply(self, event: Json) -> str:
        kind, item = event["type"], event["object"]
        if kind == "ERROR":
            raise ApiError(item.get("code", 0), f"watching {self._path}: {item.get('message')}")
        if kind != "BOOKMARK":
            self._set(key_of(item), None if kind == "DELETED" else self._keep(item))
        version: str = item["metadata"]["resourceVersion"]
        self._version = version
        return version

    def _set(self, key: str, new: T | None) -> None:
        old = self.items.get(key)
        if new == old:
            return
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        if self._on_change:
            self._on_change(key, old, new)

    def _confirm(self, moment: float) -> None:
        self._current_at = moment
        self.synced.set()
        if self.problem:
            log.info("watch recovered", server=self._api.host, path=self._path)
            self.problem = None

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("watch failed; retrying", server=self._api.host, path=self._path, error=problem)
        self.problem = problem
