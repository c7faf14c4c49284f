"""Connects the server to the ledger."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from citadel.server.issuance import Issued
from citadel.server.places import Place


@dataclass(frozen=True)
class LedgerSettings:
    pass


@asynccontextmanager
async def open_recorder(
    settings: LedgerSettings, state: Place, registry: CollectorRegistry
) -> AsyncIterator[Callable[[Issued], None]]:
    """The callable runs on the request path: it never blocks and never raises."""
    yield lambda issued: None
