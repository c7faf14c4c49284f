"""The flags that say where the ledger is."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.options import duration_default, duration_option, parsed_by
from citadel.errors import CitadelError
from citadel.ledger.database import Database, NoLedger, connector
from citadel.ledger.location import locate, parse_choice

if TYPE_CHECKING:
    from citadel.server.recording import LedgerSettings
    from citadel.store.locations import Location

_LedgerOption = Annotated[
    Any,
    typer.Option(
        "--ledger",
        envvar="CITADEL_LEDGER",
        parser=parsed_by(parse_choice),
        metavar="URL",
        help="The record of what was issued: a postgresql:// URL, sqlite:FILE or off. A folder state holds its own.",
    ),
]


@dataclass(frozen=True)
class LedgerOptions:
    """For `citadel serve`."""

    ledger: _LedgerOption = None
    ledger_retention: Annotated[
        timedelta,
        duration_option(
            "--ledger-retention",
            envvar="CITADEL_LEDGER_RETENTION",
            help="How long the ledger keeps a certificate after it has expired.",
        ),
    ] = duration_default("720h")

    def settings(self) -> "LedgerSettings":
        from citadel.server.recording import LedgerSettings

        return LedgerSettings(self.ledger, self.ledger_retention)


@dataclass(frozen=True)
class LedgerQueryOptions:
    """For commands that read the ledger."""

    ledger: _LedgerOption = None

    @contextmanager
    def open(self, state: "Location") -> Iterator[Database]:
        location = locate(self.ledger, state)
        if location is None:
            raise CitadelError("no ledger is named: give the --ledger that `citadel serve` has, or read its audit log")
        with closing(connector(location, writing=False)()) as database:
            yield database

    @contextmanager
    def open_if_kept(self, state: "Location") -> Iterator[Database | None]:
        """For commands that can do without. Only a ledger that was named is missed."""
        location = locate(self.ledger, state)
        try:
            database = connector(location, writing=False)() if location else None
        except NoLedger:
            if self.ledger:
                raise
            database = None
        try:
            yield database
        finally:
            if database:
                database.close()
