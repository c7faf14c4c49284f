"""Connects the server to the publisher."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from citadel.server.places import RootNames
from citadel.trust.replica import Replica

if TYPE_CHECKING:
    from citadel.kube.client import Api


@dataclass(frozen=True)
class PublishSettings:
    pass


class Publisher:
    def unready(self) -> str | None:
        """Called from another thread."""
        return "nothing has been published"


@asynccontextmanager
async def open_publisher(
    settings: PublishSettings, names: RootNames, api: "Api | None", replica: Replica, registry: CollectorRegistry
) -> AsyncIterator[Publisher]:
    """Returns at once: the replica has not read the state yet."""
    yield Publisher()
