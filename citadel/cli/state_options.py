"""The flags that say where the trust state and CA files are."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.options import ClusterOptions, parsed_by
from citadel.store.locations import Location, open_store, parse_location

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.store.base import Store
    from citadel.trust.state import State

LOCATION_HELP = "A folder, or secret://NAMESPACE/NAME."


def location_option(flag: str, envvar: str, metavar: str, text: str) -> Any:
    """Declare its type as Any: typer cannot take a union."""
    return typer.Option(
        flag, envvar=envvar, parser=parsed_by(parse_location), metavar=metavar, help=f"{text} {LOCATION_HELP}"
    )


IstioNamespaceOption = Annotated[
    str, typer.Option("--istio-namespace", envvar="CITADEL_ISTIO_NAMESPACE", help="Where istiod runs.")
]
PassphraseOption = Annotated[
    Path | None,
    typer.Option("--passphrase-file", envvar="CITADEL_PASSPHRASE_FILE", help="Opens an encrypted CA key."),
]
RootConfigMapOption = Annotated[
    str,
    typer.Option("--root-configmap", envvar="PILOT_CA_CERT_CONFIGMAP", help="The ConfigMap that gives pods the roots."),
]


@dataclass(frozen=True, kw_only=True)
class StateOptions(ClusterOptions):
    state: Annotated[Any, location_option("--state", "CITADEL_STATE", "STATE", "The trust state.")]

    @property
    def location(self) -> Location:
        location: Location = self.state
        return location

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple["Store", "Api | None"]]:
        async with self.connect() as api:
            yield open_store(self.location, api), api

    async def load(self) -> "State":
        from citadel.store.base import load

        async with self.open() as (store, _):
            return await load(store)
