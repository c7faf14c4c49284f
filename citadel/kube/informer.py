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

from citadel.kube.client import PAGE_TIMEOUT, TIMEOUT, Api, ApiError, Json, Page, PageCutShort
from citadel.kube.decoding import MALFORMED

T = TypeVar("T")

WATCH_PERIOD = timedelta(seconds=30)
# The API server holds a whole page in memory, so pages are small.
_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1_000_000
_PAGE_ATTEMPTS = 10
_FIRST_RETRY_SECONDS = 0.25
_GONE = 410
_GATEWAY_TIMEOUT = 504

log = structlog.get_logger()


def key_of(item: Json) -> str:
    """Returns `NAMESPACE/NAME`, or `NAME` for an object outside namespaces."""
    metadata = item["metadata"]
    name: str = metadata["name"]
    return f"{metadata['namespace']}/{name}" if "namespace" in metadata else name


async def pages(
    api: Api, path: str, selectors: Mapping[str, str], keep: Callable[[Json], T], size: int | None = None
) -> AsyncIterator[Page[T]]:
    """Lists a collection consistently, a page at a time, holding only `keep(item)`.

    A page that is too heavy to arrive in time is asked for again, smaller.
    """
    params, failures = dict(selectors), 0
    limit = size = size or _PAGE_SIZE
    while True:
        started = time.monotonic()
        try:
            page = await api.page(path, params | {"limit": str(limit)}, keep)
        except ApiError as error:
            failures += 1
            too_heavy = isinstance(error, PageCutShort) or error.status == _GATEWAY_TIMEOUT
            if not too_heavy or limit == 1 or failures == _PAGE_ATTEMPTS:
                raise
            limit = max(1, limit // 10)
            continue
        if time.monotonic() - started < PAGE_TIMEOUT.total_seconds() / 4:
            limit = min(size, 2 * limit)
        yield page
        if not page.more:
            return
        params["continue"], failures = page.more, 0


class Informer(Generic[T]):
    """Holds `keep(object)` in `items` for each object at `path`, for as long as `run` runs.

    `on_change(key, old, new)` is called after each change to `items`, with None for absent.
    `synced` is set once `items` has been complete, and `problem` is the current failure, if any.
    Where watches prove nothing, it lists again in time to keep its age below `fresh_for`.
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
        fresh_for: timedelta | None = None,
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
        self._list_again_after = (fresh_for or 6 * period) / 2
        self._page_size = _PAGE_SIZE
        self._expired = False
        """The server has answered 410 since the copy was last proven current."""
        self._version: str | None = None
        self._current_at = -math.inf

    def age(self) -> timedelta:
        """Returns how long ago `items` was last proven to hold every change."""
        if not self.synced.is_set():
            return timedelta.max
        return timedelta(seconds=time.monotonic() - self._current_at)

    async def run(self) -> NoReturn:
        delay = _FIRST_RETRY_SECONDS
        while True:
            asked_to_wait = 0.0
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except ApiError as error:
                asked_to_wait = error.retry_after
                if error.status == _GONE:
                    self._start_over(error)
                else:
                    self._report(str(error))
            except MALFORMED as error:
                self._version = None
                self._report(f"{self._path} gave a malformed object ({type(error).__name__})")
            else:
                delay = _FIRST_RETRY_SECONDS
                continue
            await asyncio.sleep(max(asked_to_wait, delay * random.uniform(0.5, 1)))
            delay = min(delay * 2, self._period)

    def _start_over(self, error: ApiError) -> None:
        """Plans a new list after a 410. A list must end before etcd is next compacted, so its pages grow."""
        if self._version is None:
            self._page_size = min(10 * self._page_size, _LARGEST_PAGE_SIZE)
        if self._expired:
            self._report(f"the list of {self._path} keeps expiring before it ends: {error}")
        self._version, self._expired = None, True

    async def _list(self) -> None:
        # Updating in place keeps requests served, and memory flat, during a long list.
        started = time.monotonic()
        unseen = set(self.items)
        async for page in pages(self._api, self._path, self._selectors, self._entry, self._page_size):
            for key, kept in page.items:
                unseen.discard(key)
                self._set(key, kept)
        for key in unseen:
            self._set(key, None)
        self._version = page.version
        self._confirm(started)

    def _entry(self, item: Json) -> tuple[str, T]:
        return key_of(item), self._keep(item)

    async def _watch(self) -> None:
        """Follows changes for one period, and proves that none up to its start is missing.

        A quiet watch looks like a dead one, so each begins with a consistent read. The copy is as new as that
        read once an event or a bookmark has reached its version. That the watch ends on time proves nothing:
        the server ends it by a timer, however stuck its own cache is.
        """
        started = time.monotonic()
        probe = await self._api.page(self._path, self._selectors | {"limit": "1"}, key_of, timeout=TIMEOUT)
        target, resumed_from = int(probe.version), self._version or ""
        if target < int(resumed_from):
            raise ApiError(_GONE, "the cluster was restored from a backup")
        params = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resumed_from,
            "timeoutSeconds": str(self._period),
        }
        limit = timedelta(seconds=self._period) + TIMEOUT
        opened = time.monotonic()
        try:
            async with aclosing(self._api.stream(self._path, params=params, limit=limit)) as events:
                async for event in events:
                    if int(self._apply(event)) >= target:
                        self._confirm(started)
                    # A backlog of events arrives without a pause; let requests in between them.
                    await asyncio.sleep(0)
        except ApiError as error:
            if error.status != _GONE and self._version != resumed_from:
                self._list_again_if_old()  # The backlog may be growing faster than it is read.
            raise
        if time.monotonic() - opened < self._period / 2:
            raise ApiError(0, f"the Kubernetes API server ended the watch of {self._path} early")
        if int(resumed_from) == target:
            self._confirm(started)
        self._list_again_if_old()

    def _list_again_if_old(self) -> None:
        if self.age() > self._list_again_after:
            self._version = None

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
        self._current_at, self._expired = moment, False
        self.synced.set()
        if self.problem:
            log.info("watch recovered", server=self._api.host, path=self._path)
            self.problem = None

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("watch failed; retrying", server=self._api.host, path=self._path, error=problem)
        self.problem = problem
