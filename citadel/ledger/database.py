"""What the ledger needs of a database, and the tables that it keeps there."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from citadel.errors import CitadelError

VERSION = 1
_SCHEMA = (
    """CREATE TABLE citadel_certificates (
        serial TEXT NOT NULL PRIMARY KEY, issued_at BIGINT NOT NULL, expires_at BIGINT NOT NULL,
        identity TEXT NOT NULL, namespace TEXT NOT NULL, caller TEXT NOT NULL, method TEXT NOT NULL,
        cluster TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, peer TEXT NOT NULL,
        epoch BIGINT NOT NULL, issuer TEXT NOT NULL, signer TEXT NOT NULL, root TEXT NOT NULL)""",
    "CREATE INDEX citadel_by_identity ON citadel_certificates (identity, issued_at)",
    "CREATE INDEX citadel_by_issue ON citadel_certificates (issued_at)",
    "CREATE INDEX citadel_by_expiry ON citadel_certificates (expires_at)",
    "CREATE TABLE citadel_schema (version INTEGER NOT NULL)",
    f"INSERT INTO citadel_schema VALUES ({VERSION})",
)


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    """A PostgreSQL URL, which is shown without its user, password and parameters."""

    server: str
    """The host, port and database."""
    url: str = field(repr=False)

    def __str__(self) -> str:
        return f"postgresql://{self.server}"


class LedgerError(CitadelError):
    """The ledger cannot be read or written."""


class NoLedger(LedgerError):
    """Nothing has made a ledger at this location yet."""

    def __init__(self, location: object) -> None:
        super().__init__(f"there is no ledger at {location}: give the --state and --ledger that `citadel serve` has")


class Database(Protocol):
    """One connection, for one thread. `str` of it is its location. Every failure is a `LedgerError`."""

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        """Runs one statement and returns its rows. `values` are bound to its question marks."""

    def insert(self, entries: str) -> None:
        """Adds the entries of a JSON array, less any that are there already, so that trying again is safe.

        They go in one statement, because a driver takes the GIL from the event loop for each that it runs.
        """

    def has_schema(self) -> bool: ...

    def exclusively(self) -> AbstractContextManager[None]:
        """Opens a transaction that no other replica runs at the same time."""

    def close(self) -> None: ...


def checked(connect: Callable[[], Database], writing: bool) -> Database:
    """Connects and checks the schema, which a writer creates if there is none."""
    database = connect()
    try:
        if not database.has_schema():
            if not writing:
                raise NoLedger(database)
            with database.exclusively():
                for statement in () if database.has_schema() else _SCHEMA:
                    database.execute(statement)
        [(version,)] = database.execute("SELECT max(version) FROM citadel_schema")
        if version != VERSION:
            raise LedgerError(f"{database} has schema version {version}, and this Citadel knows {VERSION}: upgrade it")
    except BaseException:
        database.close()
        raise
    return database
