"""Fixtures for tests against a real PostgreSQL and a real SQLite."""

import pytest

from tests.testbed.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    """Shared by all tests: one that stops it starts it again."""
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def ledger_url(request, tmp_path):
    """Where no ledger is yet, in each kind of database."""
    if request.param == "sqlite":
        return f"sqlite:{tmp_path / 'ledger.sqlite'}"
    return request.getfixturevalue("postgres").new_database()
