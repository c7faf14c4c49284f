"""`citadel certs`."""

import asyncio
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import islice
from textwrap import indent
from typing import Annotated

from citadel.cli.declared import with_flags
from citadel.cli.lists import print_csv, print_table
from citadel.cli.options import (
    ListOutput,
    ListOutputOption,
    parse_fingerprint,
    parse_identity,
    parse_namespace,
    parse_node,
    parse_past,
    parse_serial,
)
from citadel.cli.state_options import LedgerQueryOptions, StateOptions, look
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError, Forbidden
from citadel.flags import Flag
from citadel.ledger.entry import Entry, time_of
from citadel.ledger.gaps import gaps_between
from citadel.ledger.queries import Search, find
from citadel.trust.revocation.entries import revoked_leaves
from citadel.trust.state import State

_HEADINGS = ("identity", "pod", "node", "serial", "issuer", "issued", "expires", "revoked")


@dataclass(frozen=True)
class Filters:
    """The flags that select certificates."""

    identity: Annotated[
        str | None, Flag("CITADEL_CERTS_IDENTITY", "For this identity.", "SPIFFE-ID", parse_identity)
    ] = None
    namespace: Annotated[str | None, Flag("CITADEL_CERTS_NAMESPACE", "In this namespace.", "NAME", parse_namespace)] = (
        None
    )
    node: Annotated[
        str | None, Flag("CITADEL_CERTS_NODE", "Given to this node's pods or to its ztunnel.", "NAME", parse_node)
    ] = None
    serial: Annotated[str | None, Flag("CITADEL_CERTS_SERIAL", "With this serial number.", "HEX", parse_serial)] = None
    root: Annotated[
        str | None,
        Flag("CITADEL_CERTS_ROOT", "Under the root or intermediate whose SHA-256 starts so.", "HEX", parse_fingerprint),
    ] = None
    since: Annotated[
        datetime | None, Flag("CITADEL_CERTS_SINCE", "Issued from this time, or this long ago.", "TIME", parse_past)
    ] = None
    until: Annotated[
        datetime | None, Flag("CITADEL_CERTS_UNTIL", "Issued before this time, or this long ago.", "TIME", parse_past)
    ] = None

    def search(self, expired: bool, now: datetime) -> Search:
        if self.since and self.until and self.since >= self.until:
            raise CitadelError("--since is not earlier than --until: swap them")
        history = expired or self.serial or self.since or self.until
        return Search(**asdict(self), valid_at=None if history else now)


@with_flags
def certs(
    where: StateOptions,
    ledger: LedgerQueryOptions,
    filters: Filters,
    expired: Annotated[
        bool, Flag("CITADEL_CERTS_ALL", "Expired ones too, as with --serial, --since and --until.", name="--all")
    ] = False,
    limit: Annotated[int, Flag("CITADEL_CERTS_LIMIT", "The most to show.", min=1, max=10**9)] = 1000,
    output: ListOutputOption = ListOutput.TEXT,
) -> None:
    """List the certificates that were issued and are still valid, newest first."""
    search = filters.search(expired, utc_now())
    with ledger.open(where.state) as database:
        revoked = asyncio.run(_revoked(where))
        gaps = gaps_between(database, search.since, search.until) if search.since or search.until else []
        found = find(database, search, limit + 1)
        shown = islice(found, limit)
        if output is ListOutput.JSON:
            _print_json(_record(entry, revoked) for entry in shown)
        elif output is ListOutput.CSV:
            print_csv((*Entry._fields, "revoked_at"), (_record(entry, revoked) for entry in shown))
        elif not print_table(_HEADINGS, (_cells(entry, revoked) for entry in shown)):
            print("No valid certificate matches: --all shows expired ones." if search.valid_at else "Nothing matches.")
        has_more = next(found, None) is not None
    for gap in gaps:
        print(f"warning: {gap}: see the audit log for that period", file=sys.stderr)
    if has_more:
        print(f"warning: more match than the {limit} shown: narrow the search, or raise --limit", file=sys.stderr)


async def _revoked(where: StateOptions) -> dict[str, datetime]:
    """Returns when each serial was revoked. A ledger can be read without the state, so that is only a warning."""
    try:
        async with where.open() as (store, _):
            try:
                state = (await store.read()).document
            except Forbidden:
                state = await look(store)
        return {f"{leaf.serial:x}": leaf.revoked for leaf in revoked_leaves(state)} if isinstance(state, State) else {}
    except CitadelError as error:
        print(f"warning: revoked certificates are not marked: {error}", file=sys.stderr)
        return {}


def _record(entry: Entry, revoked: Mapping[str, datetime]) -> dict[str, object]:
    times = {"issued_at": time_of(entry.issued_at), "expires_at": time_of(entry.expires_at)}
    return {**entry._asdict(), **times, "revoked_at": revoked.get(entry.serial)}


def _print_json(records: Iterator[dict[str, object]]) -> None:
    """Prints one array, an entry at a time."""
    before = "[\n"
    for record in records:
        print(before, indent(json.dumps(record, indent=2, default=format_time), "  "), sep="", end="")
        before = ",\n"
    print("[]" if before == "[\n" else "\n]")


def _cells(entry: Entry, revoked: Mapping[str, datetime]) -> tuple[object, ...]:
    pod = entry.pod if entry.caller == entry.identity else f"via {entry.pod}"
    times = time_of(entry.issued_at), time_of(entry.expires_at), revoked.get(entry.serial)
    return entry.identity, pod, entry.node, entry.serial, entry.issuer, *times
