"""The flags that say where the trust state and CA files are."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.options import ClusterOptions, parsed_by
from citadel.store.locations import Place, open_store, parse_place

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.store.base import Store
    from citadel.trust.state import State

PLACE_HELP = "A folder, or secret://NAMESPACE/NAME."


def place_option(flag: str, envvar: str, metavar: str, text: str) -> Any:
    """Declare its type as Any: typer cannot take a union."""
    return typer.Option(
        flag, envvar=envvar, parser=parsed_by(parse_place), metavar=metavar, help=f"{text} {PLACE_HELP}"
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
    state: Annotated[Any, place_option("--state", "CITADEL_STATE", "STATE", "The trust state.")]

    @property
    def place(self) -> Place:
        place: Place = self.state
        return place

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple["Store", "Api | None"]]:
        async with self.connect() as api:
            yield open_store(self.place, api), api

    async def load(self) -> "State":
        from citadel.store.base import load

        async with self.open() as (store, _):
            return await load(store)
