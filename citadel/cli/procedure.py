"""The steps that every command which changes trust shares: it says what will happen, asks, and stores."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from citadel.cli.options import ReasonOption, check_reason
from citadel.cli.state_options import StateOptions
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.store.base import Store, update
from citadel.store.recording import RecordingStore, find_author
from citadel.trust.state import ActionKind, State

if TYPE_CHECKING:
    from citadel.kube.client import Api

Change = Callable[[State, datetime], State]


def reason_flag(variable: str, text: str) -> Flag:
    """Declares the --reason of a command that has a variable of its own for it."""
    return Flag((variable, "CITADEL_REASON"), text, "TEXT", check_reason)


@dataclass(frozen=True)
class Procedure:
    """The flags that every change of trust takes."""

    dry_run: Annotated[bool, Flag("CITADEL_DRY_RUN", "Say what would happen; change nothing.")] = False
    reason: ReasonOption = ""
    yes: Annotated[bool, Flag("CITADEL_YES", "Do not ask first.", name="--yes -y")] = False

    def end_if_dry_run(self, output: TextIO | None = None) -> None:
        if self.dry_run:
            print("This was a dry run: nothing was changed.", file=output)
            raise typer.Exit

    def confirm(self) -> None:
        """Returns only if the change is to be made."""
        self.end_if_dry_run()
        if self.yes:
            return
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
        if not answer:
            raise CitadelError("nobody answered, so nothing was changed: pass --yes to go on without the question")
        if answer.strip().lower() not in ("y", "yes"):
            raise CitadelError("cancelled: nothing was changed")

    @asynccontextmanager
    async def open(self, where: StateOptions, kind: ActionKind) -> AsyncIterator[tuple[Store, "Api | None"]]:
        """Opens the state for writing. Each write is recorded for `citadel history`."""
        async with where.open() as (store, api):
            author = await find_author(where.state, api, where.in_cluster, self.reason)
            yield RecordingStore(store, kind, author), api

    def store(self, where: StateOptions, kind: ActionKind, change: Change) -> State:
        async def main() -> State:
            async with self.open(where, kind) as (store, _):
                return await update(store, lambda latest: change(latest, utc_now()))

        return asyncio.run(main())
