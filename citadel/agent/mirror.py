"""Keeps --output-certs current and runs --on-change, retrying each until it works. Neither delays a renewal."""

import asyncio
import os
import random
import signal
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import structlog

from citadel.agent.identity import Identity
from citadel.agent.output import is_whole, write_identity
from citadel.agent.schedule import backoff
from citadel.agent.watch import Changes
from citadel.errors import CitadelError
from citadel.tasks import off_loop

log = structlog.get_logger()
COMMAND_SECONDS = 30


class OutputWriter:
    def __init__(self, folder: Path, key_mode: int, command: str | None) -> None:
        self._folder, self._key_mode, self._command = folder, key_mode, command
        self._offers = Changes()
        self._wanted: Identity | None = None
        self._finished: Identity | None = None
        self._failures = 0
        self.written: Identity | None = None

    def offer(self, identity: Identity) -> None:
        self._wanted, self._failures = identity, 0
        self._offers.announce()

    async def rewrite_if_lost(self) -> None:
        """A VM that reboots without its files needs a new token."""
        if self.written and not await off_loop(self._folder, lambda: is_whole(self._folder)):
            self.written = self._finished = None
            self._offers.announce()

    async def step(self) -> timedelta:
        await self._offers.until(lambda: not (self._wanted is self.written is self._finished))
        identity = self._wanted
        assert identity
        try:
            if identity is not self.written:
                await asyncio.to_thread(write_identity, self._folder, identity, self._key_mode)
                self.written = identity
            if self._command:
                await run_command(self._command, self._folder)
            self._finished = identity
        except CitadelError as error:
            log.warning("output_failed", cause=str(error))
            self._failures += 1
            await self._offers.until(lambda: self._wanted is not identity, backoff(self._failures, random.random()))
        return timedelta(0)


async def run_command(command: str, folder: Path, seconds: float = COMMAND_SECONDS) -> None:
    # A file, not a pipe: a daemon that the command starts would hold a pipe open. The folder is known to be writable.
    with tempfile.TemporaryFile(dir=folder) as output:
        process = await asyncio.create_subprocess_shell(
            command, stdin=asyncio.subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            async with asyncio.timeout(seconds):
                status = await process.wait()
        except TimeoutError:
            raise CitadelError(f"--on-change was killed after {seconds} s: make it return sooner") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if status:
            output.seek(0)
            raise CitadelError(f"--on-change exited with {status}: {output.read(500).decode(errors='replace')!r}")
