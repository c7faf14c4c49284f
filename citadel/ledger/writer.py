"""Takes records from the request path, and writes them in batches from a thread of its own."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Generic, TypeVar

import structlog
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.ledger.database import Database, LedgerError
from citadel.ledger.entry import Entry, stored_time
from citadel.ledger.gaps import Gap, record_gap, start_record

MAX_BACKLOG = 50_000
_BATCH = 2000
_PAUSE_SECONDS = 1.0
_PRUNE_SECONDS = 60.0
_PING_SECONDS = 10.0
_CLOSE_SECONDS = 5.0
_PRUNE = (
    "DELETE FROM citadel_certificates WHERE serial IN "
    f"(SELECT serial FROM citadel_certificates WHERE expires_at < ? ORDER BY expires_at LIMIT {_BATCH})"
)
_PRUNABLE = (
    "SELECT count(*), max(issued_at) FROM "
    f"(SELECT issued_at FROM citadel_certificates WHERE expires_at < ? ORDER BY expires_at LIMIT {_BATCH}) AS batch"
)
# Records do not arrive in exactly the order of their times, so a period of drops is widened by this on each side.
_DISORDER_MILLISECONDS = 1000

log = structlog.get_logger()
_Record = TypeVar("_Record")


class Writer(Collector, Generic[_Record]):
    """Keeps a bounded backlog of records, and writes it to the ledger once a second.

    The backlog needs no lock: the request path only appends to it, and the writing thread only takes from it.
    """

    def __init__(
        self, connect: Callable[[], Database], to_entry: Callable[[_Record], Entry], retention: timedelta
    ) -> None:
        self._connect, self._to_entry, self._retention = connect, to_entry, retention
        self._backlog: deque[_Record] = deque()
        self._database: Database | None = None
        self._written = self._dropped = self._drops_logged = 0
        self._first_and_last_dropped: tuple[_Record, _Record] | None = None
        self._dropping = threading.Lock()
        self._gaps_refused = False
        self._up: bool | None = None
        self._prune_at = self._ping_at = 0.0
        self._closing = threading.Event()
        # A daemon, so that a database which hangs cannot keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, record: _Record) -> None:
        if len(self._backlog) < MAX_BACKLOG:
            self._backlog.append(record)
        else:
            self._dropped += 1
            with self._dropping:
                earlier = self._first_and_last_dropped
                self._first_and_last_dropped = earlier[0] if earlier else record, record

    def close(self) -> None:
        """Waits a few seconds for the backlog to be written."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)
        self._log_drops(self._dropped + len(self._backlog))

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("citadel_ledger_up", "1 if the ledger's last use succeeded.", bool(self._up))
        yield GaugeMetricFamily("citadel_ledger_backlog", "Certificates waiting to be written.", len(self._backlog))
        yield CounterMetricFamily("citadel_ledger_written", "Certificates written to the ledger.", self._written)
        yield CounterMetricFamily("citadel_ledger_dropped", "Certificates left out of the ledger.", self._dropped)

    def _run(self) -> None:
        self._attempt()
        while not self._closing.wait(_PAUSE_SECONDS):
            self._attempt()
        if self._backlog:
            self._attempt()
        self._disconnect()

    def _attempt(self) -> None:
        try:
            if not self._database:
                self._database = self._connect()
                start_record(self._database)
            self._prune(self._database)  # first, as it may make the room that writing needs
            self._write(self._database)
            self._record_drops(self._database)
            self._ping(self._database)
        except Exception as error:
            self._disconnect()
            if self._up is not False:
                trace = None if isinstance(error, CitadelError) else error
                log.error("cannot write the ledger; issuance goes on", problem=str(error), exc_info=trace)
            self._up = False
        else:
            if self._up is False:
                log.info("the ledger is written again")
            self._up = True
            self._log_drops(self._dropped)

    def _write(self, database: Database) -> None:
        """Writes only what is waiting now, since chasing new arrivals would make the batches tiny."""
        waiting = len(self._backlog)
        while count := min(waiting, _BATCH):
            # By index, as a deque cannot be iterated while it grows. Records leave it only once they are stored.
            database.insert(json.dumps([self._to_entry(self._backlog[index]) for index in range(count)]))
            for _ in range(count):
                self._backlog.popleft()
            self._written += count
            waiting -= count

    def _prune(self, database: Database) -> None:
        if time.monotonic() < self._prune_at:
            return
        # Set first, so that a failure here costs one attempt and does not stop all writing.
        self._prune_at = time.monotonic() + _PRUNE_SECONDS
        before = [stored_time(utc_now() - self._retention)]
        [(count, latest)] = database.execute(_PRUNABLE, before)
        if count:
            database.execute(_PRUNE, before)
            self._record(database, Gap(0, latest + 1, "retention"))
        if count == _BATCH:
            self._prune_at = 0.0

    def _record_drops(self, database: Database) -> None:
        if not (dropped := self._first_and_last_dropped):
            return
        times = [self._to_entry(record).issued_at for record in dropped]
        gap = Gap(min(times) - _DISORDER_MILLISECONDS, max(times) + _DISORDER_MILLISECONDS, "dropped")
        if self._record(database, gap):
            with self._dropping:
                if self._first_and_last_dropped is dropped:
                    self._first_and_last_dropped = None

    def _record(self, database: Database, gap: Gap) -> bool:
        """Says whether the gap was stored. A ledger that has no table for gaps must still get its entries."""
        try:
            record_gap(database, gap)
        except LedgerError as error:
            if not self._gaps_refused:
                log.warning("cannot note a gap in the ledger", gap=str(gap), problem=str(error))
            self._gaps_refused = True
        else:
            self._gaps_refused = False
        return not self._gaps_refused

    def _ping(self, database: Database) -> None:
        """Checks the connection, so that an idle replica also notices a database that has gone."""
        if time.monotonic() >= self._ping_at:
            database.execute("SELECT 1")
            self._ping_at = time.monotonic() + _PING_SECONDS

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _log_drops(self, total: int) -> None:
        if total > self._drops_logged:
            log.warning("left out of the ledger; see the audit log", certificates=total - self._drops_logged)
            self._drops_logged = total
