"""A bounded buffer in front of a log, which a thread of its own writes out. Whoever logs never waits."""

import asyncio
import io
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

# Past either of these the log counts as stuck.
STUCK_BYTES = 1 << 20
STUCK_SECONDS = 10
# The room above STUCK_BYTES keeps the lines that tell what happened next.
MAX_BYTES = 2 * STUCK_BYTES
_WRITE_BYTES = 64 * 1024
_RETRY_SECONDS = 0.2
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.001


class LogBuffer(io.RawIOBase):
    """Lines reach `descriptor` whole and in order. Once it has caught up, `report_loss` is told of any it missed."""

    name = "<log>"

    def __init__(self, descriptor: int, report_loss: Callable[[int], None] = lambda lines: None) -> None:
        self._descriptor, self._report_loss = descriptor, report_loss
        self._changed = threading.Condition()
        self._waiting: deque[tuple[float, bytes]] = deque()
        self._bytes_accepted = self._bytes_written = self._losses_reported = 0
        self._error: str | None = None
        self.lines_lost = 0
        # A daemon, so that a write which never returns cannot keep the process from ending.
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        lines = bytes(data)
        with self._changed:
            if self._backlog() >= MAX_BYTES:
                self.lines_lost += lines.count(b"\n")
            else:
                self._waiting.append((time.monotonic(), lines))
                self._bytes_accepted += len(lines)
                self._changed.notify_all()
        return len(lines)

    def problem(self) -> str | None:
        """Why a line that is added now may never be written."""
        if error := self._error:
            return f"the log cannot be written ({error})"
        if self._backlog() >= STUCK_BYTES or self._delay() >= STUCK_SECONDS:
            return f"the log is not being read: {self._backlog()} bytes are waiting, for up to {self._delay():.0f} s"
        return None

    async def written(self) -> None:
        """Returns once the lines so far are written, or as soon as the log is known to be behind."""
        end = self._bytes_accepted
        # Waking each caller from the thread would cost more than this, which seldom goes round twice.
        while self._bytes_written < end and not self._error and self._delay() < _PATIENCE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def drain(self, seconds: float) -> None:
        """Blocks until nothing is waiting, or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and self._losses_reported == self.lines_lost, seconds)

    def _backlog(self) -> int:
        return self._bytes_accepted - self._bytes_written

    def _delay(self) -> float:
        with self._changed:
            return time.monotonic() - self._waiting[0][0] if self._waiting else 0

    def _run(self) -> None:
        while True:
            # Many lines to a write, as this thread has to win the GIL back from a busy event loop after each.
            batch, count = bytearray(), 0
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                while count < len(self._waiting) and len(batch) < _WRITE_BYTES:
                    batch += self._waiting[count][1]
                    count += 1
            self._write_all(memoryview(batch))
            with self._changed:
                for _ in range(count):
                    self._waiting.popleft()
                self._bytes_written += len(batch)
                lost = 0 if self._waiting else self.lines_lost - self._losses_reported
                self._changed.notify_all()
            if lost:  # Outside the lock, since the logger takes its own lock first.
                self._report_loss(lost)
                with self._changed:
                    self._losses_reported += lost
                    self._changed.notify_all()

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
                self._error = None
            except BlockingIOError:  # Whoever shares the descriptor may have made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self._error = error.strerror
                time.sleep(_RETRY_SECONDS)
