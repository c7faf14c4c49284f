"""Announces changes to other tasks."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta


class Changes:
    """Wakes its listeners, which then read the present state. Nothing queues up behind a slow one."""

    def __init__(self) -> None:
        self._listeners: set[asyncio.Event] = set()

    def announce(self) -> None:
        for listener in self._listeners:
            listener.set()

    @contextmanager
    def listen(self) -> Iterator[asyncio.Event]:
        listener = asyncio.Event()
        self._listeners.add(listener)
        try:
            yield listener
        finally:
            self._listeners.remove(listener)

    async def until(self, condition: Callable[[], object], patience: timedelta | None = None) -> None:
        """Returns when the condition holds or patience runs out."""
        with self.listen() as changed, suppress(TimeoutError):
            async with asyncio.timeout(None if patience is None else patience.total_seconds()):
                while not condition():
                    changed.clear()
                    await changed.wait()
