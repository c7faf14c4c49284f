"""The flags that say where the trust state, CA files, keys and the ledger are."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.options import ClusterOptions, parsed_by
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.keys.hsm_uri import HsmUri
from citadel.ledger.database import Database, NoLedger
from citadel.ledger.location import connector, locate, parse_choice
from citadel.pki.keys import KeyType
from citadel.store.base import Store, load, load_document, update
from citadel.store.locations import Location, open_store, parse_location
from citadel.store.recording import find_author
from citadel.trust.actions import with_action
from citadel.trust.state import ActionKind, State, Unstarted

if TYPE_CHECKING:
    from citadel.kube.client import Api
LOCATION_HELP = "A folder, or secret://NAMESPACE/NAME."


def location_option(flag: str, envvar: str, metavar: str, text: str) -> Any:
    """Declares a folder or a Secret. Annotate it as Any, since typer cannot take a union."""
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
    """The flags that name the trust state."""

    state: Annotated[Any, location_option("--state", "CITADEL_STATE", "STATE", "The trust state.")]

    @property
    def location(self) -> Location:
        location: Location = self.state
        return location

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Store, "Api | None"]]:
        async with self.connect() as api:
            yield open_store(self.location, api), api

    async def load(self) -> State:
        async with self.open() as (store, _):
            return await load(store)

    async def record(self, kind: ActionKind, what: str, reason: str) -> None:
        """Records an action that needs only read access. Without more, it is still done."""
        try:
            async with self.open() as (store, api):
                author = await find_author(self.location, api, self.in_cluster, reason)
                await update(store, lambda state: with_action(state, kind, what, author, utc_now()))
        except CitadelError as error:
            print(f"warning: this {kind} will not be in `citadel history`: {error}", file=sys.stderr)

    async def load_document(self) -> State | Unstarted:
        async with self.open() as (store, _):
            return await load_document(store)


def _hsm(text: str) -> str:
    return str(HsmUri.parse(text).without_key())


KEY_FLAGS = {"key_type": "--key-type", "key_store": "--key-store"}
KeyTypeOption = Annotated[
    KeyType, typer.Option("--key-type", envvar="CITADEL_KEY_TYPE", help="The kind of key for the CAs that it makes.")
]
NewKeyTypeOption = Annotated[
    KeyType | None,
    typer.Option("--key-type", envvar="CITADEL_KEY_TYPE", help="For a key that it makes. The default is the CA's own."),
]
KeyStoreOption = Annotated[
    str | None,
    typer.Option(
        "--key-store",
        envvar="CITADEL_KEY_STORE",
        parser=parsed_by(_hsm),
        metavar="URI",
        help="Generate CA keys in the HSM at this PKCS#11 URI, not in the state.",
    ),
]


LedgerOption = Annotated[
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
class LedgerQueryOptions:
    """The flag that names the ledger, for commands that read it."""

    ledger: LedgerOption = None

    @contextmanager
    def open(self, state: Location) -> Iterator[Database]:
        location = locate(self.ledger, state)
        if location is None:
            raise CitadelError("no ledger is named: give the --ledger that `citadel serve` has, or read its audit log")
        with closing(connector(location, writing=False)()) as database:
            yield database

    @contextmanager
    def open_if_kept(self, state: Location) -> Iterator[Database | None]:
        """Yields None if there is no ledger, unless --ledger named one."""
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
