"""A ledger in PostgreSQL, which any number of replicas share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from citadel.errors import CitadelError
from citadel.ledger.database import LedgerError
from citadel.ledger.entry import Entry
from citadel.ledger.location import PostgresUrl

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise CitadelError(
        "a ledger in PostgreSQL needs the postgres extra: install Citadel with `pip install '.[postgres]'`"
    ) from None

# Left to itself, libpq waits for hours on a server that has vanished. The URL overrides these.
_DEFAULTS = {
    "fallback_application_name": "citadel",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}
_CONNECT_SECONDS = "5"
_SCHEMA_LOCK = int.from_bytes(b"citadel")
_VALUES = ", ".join(
    f"(entry ->> {index})::{'bigint' if kind is int else 'text'}"
    for index, kind in enumerate(Entry.__annotations__.values())
)
_INSERT = (
    f"INSERT INTO citadel_certificates ({', '.join(Entry._fields)}) "
    f"SELECT {_VALUES} FROM jsonb_array_elements(?::jsonb) AS entry ON CONFLICT DO NOTHING"
)


def connection_settings(location: PostgresUrl) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(location.url)
    except (psycopg.Error, ValueError):  # libpq's message quotes the URL
        raise CitadelError("--ledger is not a URL that libpq takes: check its parameters, and write % as %25") from None
    return {**_DEFAULTS, "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_SECONDS), **given}


class Postgres:
    def __init__(self, name: str, settings: dict[str, Any], writing: bool) -> None:
        self._name = name
        with self._translated():
            # No prepared statements, which a connection pooler may not carry from one transaction to the next.
            self._connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self._timeout = "30s" if writing else "120s"

    def __str__(self) -> str:
        return self._name

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._translated(), self._connection.transaction():
            self._connection.execute("SELECT set_config('statement_timeout', %s, true)", [self._timeout])
            cursor = self._connection.execute(statement.replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []

    def insert(self, entries: str) -> None:
        self.execute(_INSERT, [entries])

    def has_schema(self) -> bool:
        # Read from the catalogue itself: a lookup by name could be answered from before the lock was granted.
        return bool(
            self.execute("SELECT 1 FROM pg_class WHERE relname = 'citadel_schema' AND pg_table_is_visible(oid)")
        )

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self._translated(), self._connection.transaction():
            self.execute("SELECT pg_advisory_xact_lock(?)", [_SCHEMA_LOCK])
            yield

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise LedgerError(f"cannot use the ledger {self} ({cause}): check the server and --ledger") from None
