"""A ledger whose URL names a real primary and its standby."""

from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from citadel.ledger import writer as writing
from tests.testbed.ledger import HOUR, connect_to, entry
from tests.testbed.postgres import Postgres
from tests.testbed.process import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def servers():
    with Postgres() as primary, primary.standby() as standby:
        yield primary, standby


def url_of(first, second):
    return f"{first.url(database='').removesuffix('/')},127.0.0.1:{urlsplit(second.url()).port}/postgres"


def count(url):
    with closing(connect_to(url, writing=False)()) as database:
        return database.execute("SELECT count(*) FROM citadel_certificates")[0][0]


def test_a_replica_writes_to_whichever_server_takes_writes_and_a_reader_needs_only_the_standby(servers, monkeypatch):
    monkeypatch.setattr(writing, "_PAUSE_SECONDS", 0.02)
    primary, standby = servers

    def write(serial):
        writer.add(serial)
        wait_for(lambda: not writer._backlog, "the entry to be written", timeout=20)

    writer = writing.Writer(connect_to(url_of(standby, primary)), entry, HOUR)
    writer.start()
    with closing(writer):
        write(1)
        with closing(connect_to(url_of(standby, primary), writing=False)()) as reader:
            assert reader.execute("SELECT pg_is_in_recovery()") == [(False,)], "a standby may lack the latest entries"
        with psycopg.connect(standby.url(), autocommit=True) as watcher:
            made = "SELECT 1 FROM pg_class WHERE relname = 'citadel_schema'"
            wait_for(lambda: watcher.execute(made).fetchall() and count(standby.url()), "the standby to follow")

        # The writer's connection stays open, as when an operator fences the old primary.
        with psycopg.connect(primary.url(), autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            admin.execute("SELECT pg_reload_conf()")
        standby.promote()
        write(2)
    assert (count(primary.url()), count(standby.url())) == (1, 2)
