"""`citadel revoke` and `citadel crl`."""

import asyncio
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from citadel.cli.declared import with_flags
from citadel.cli.options import parse_identity, parse_namespace, parse_node, parse_serial
from citadel.cli.procedure import Change, Procedure, reason_flag
from citadel.cli.state_options import LedgerQueryOptions, StateOptions
from citadel.cli.terminal import say, when
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag, argument
from citadel.ledger.database import Database
from citadel.ledger.queries import Search, find
from citadel.ledger.revoking import as_revoked, hiding_gaps, look_up
from citadel.pki.crl import crls_pem, is_from
from citadel.report.revocation import reach
from citadel.store.base import load, update
from citadel.trust.denials import with_denial
from citadel.trust.partners import check_own_identity
from citadel.trust.revocation import entries
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.planner import unlisted
from citadel.trust.revocation.problems import revocation_problems
from citadel.trust.state import Denial, RevokedLeaf, RevokedName, State

_SIGNING_SECONDS = 5


@dataclass(frozen=True)
class Request(Procedure):
    """What to revoke, and how."""

    identity: Annotated[str | None, argument("[SPIFFE-ID]", "One identity.", parse_identity)] = None
    serial: Annotated[str | None, Flag("CITADEL_REVOKE_SERIAL", "One certificate.", "HEX", parse_serial)] = None
    namespace: Annotated[
        str | None, Flag("CITADEL_REVOKE_NAMESPACE", "Every identity in it.", "NAME", parse_namespace)
    ] = None
    node: Annotated[
        str | None, Flag("CITADEL_REVOKE_NODE", "What its pods and its ztunnel were given.", "NAME", parse_node)
    ] = None
    reason: Annotated[
        str, reason_flag("CITADEL_REVOKE_REASON", "Shown in the history, the audit log and the deny list.")
    ] = "no reason given"
    no_deny: Annotated[bool, Flag("CITADEL_REVOKE_NO_DENY", "Let the name have new certificates.")] = False
    sole_issuer: Annotated[
        bool,
        Flag(
            "CITADEL_REVOKE_SOLE_ISSUER",
            "Declare that no other CA signs under the mesh's roots. Its peers would be refused.",
        ),
    ] = False
    withdraw: Annotated[
        bool, Flag("CITADEL_REVOKE_WITHDRAW", "Revoke nothing, and take Citadel's CRLs away from proxies.")
    ] = False
    resume: Annotated[bool, Flag("CITADEL_REVOKE_RESUME", "Revoke nothing more, and hand Citadel's CRLs out.")] = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.identity, self.serial, self.namespace, self.node, self.withdraw, self.resume))) != 1:
            raise CitadelError(
                "give exactly one of a SPIFFE ID, --serial, --namespace, --node, --withdraw and --resume"
            )

    def name(self) -> tuple[Literal["identity", "namespace", "node"], str]:
        if self.identity:
            return "identity", self.identity
        return ("namespace", self.namespace) if self.namespace else ("node", self.node or "")


@with_flags
def revoke(request: Request, where: StateOptions, ledger: LedgerQueryOptions) -> None:
    """Have proxies refuse certificates that were issued. It first says who will learn of it, and who will not."""
    state, now = asyncio.run(where.load()), utc_now()
    if request.withdraw or request.resume:
        add = _switching(request, state, now)
    else:
        add = (_by_serial if request.serial else _by_name)(request, state, _Ledger(ledger, where), now)
    roots = Coverage(state, now).roots() if request.sole_issuer else ()

    def change(latest: State, now: datetime) -> State:
        if latest.id != state.id:
            raise CitadelError("the trust state was replaced meanwhile: look again, then try again")
        return add(latest, now) if request.withdraw else entries.handing_out(add(latest, now), roots, now)

    after = change(state, now)
    for line in () if request.withdraw else reach(after, now):
        say(line, "red" if "NOT" in line or "FAILS" in line or "REFUSED" in line else "")
    request.confirm()
    asyncio.run(_store(where, request, change))


@dataclass(frozen=True)
class _Ledger:
    options: LedgerQueryOptions
    where: StateOptions

    def search(self, query: Callable[[Database], list[RevokedLeaf] | None]) -> list[RevokedLeaf] | None:
        """Returns None, having said why, if the ledger cannot answer. That must not stop a denial or a --serial."""
        try:
            with self.options.open_if_kept(self.where.state) as database:
                if database:
                    return query(database)
                say("There is no ledger here: give the --ledger that `citadel serve` has, if it has one.", "red")
        except CitadelError as error:
            say(f"The ledger cannot be searched: {error}", "red")
        return None


def _by_serial(request: Request, state: State, ledger: _Ledger, now: datetime) -> Change:
    serial, cause = int(request.serial or "", 16), f"Revoked serial {request.serial} ({request.reason})"

    def query(database: Database) -> list[RevokedLeaf] | None:
        entries = list(find(database, Search(serial=request.serial), 1))
        for entry in entries:
            if not as_revoked(entries, state, now):
                raise _NothingToRevoke
            say(f"The certificate {entry.serial} of {entry.identity} will be revoked.", "bold")
        return as_revoked(entries, state, now) or None

    try:
        found = ledger.search(query)
    except _NothingToRevoke:
        raise CitadelError(
            "that certificate has expired, or its signer is not in this trust state: see `citadel certs --serial`"
        ) from None
    leaves = found or entries.unknown_serial(state, serial, now)
    if not leaves:
        raise CitadelError("every certificate of this CA has expired, so there is nothing to revoke")
    if not found:
        say(
            f"No ledger entry has the serial {serial:x}, so check it. Every signer in use will list it in its CRL.",
            "bold",
        )
    say(f"It stays revoked until {when(max(leaf.expires for leaf in leaves), now)}.")
    say("Nothing is denied, and a certificate that its holder has already renewed to stays valid.")
    return lambda latest, now: entries.with_revoked(
        latest, found or entries.unknown_serial(latest, serial, now), now, cause
    )


class _NothingToRevoke(Exception):
    pass


def _by_name(request: Request, state: State, ledger: _Ledger, now: datetime) -> Change:
    kind, value = request.name()
    if kind == "identity":
        check_own_identity(state, value)

    def lookup(state: State, now: datetime) -> RevokedName:
        return RevokedName(kind, value, now, max(now, *(epoch.horizon for epoch in state.rotation.epochs)))

    def query(database: Database) -> list[RevokedLeaf]:
        for gap in hiding_gaps(database, state):
            say(f"Some may be missed: {gap}. Find those in the audit log, and use --serial.", "red")
        return look_up(database, lookup(state, now), state, now)

    found = ledger.search(query)
    if found is None:
        say("So no certificate is revoked unless a replica has a ledger. Find them in the audit log, and use --serial.")
    elif found:
        say(f"Valid certificates of the {kind} {value} that will be revoked: {len(found)}.", "bold")
        say(f"The last of them ends at {when(max(leaf.expires for leaf in found), now)}.")
    else:
        say(f"The ledger has no valid certificate of the {kind} {value}: check the name with `citadel certs`.", "red")
    say("The ledger lags, so replicas go on looking for more for a while (--max-staleness, by default 10 minutes).")
    if any(epoch.held for epoch in state.rotation.epochs):
        say(
            "istiod or another CA may have signed under this root. What it signed is in no ledger, and needs --serial.",
            "red",
        )
    if request.no_deny:
        say("Nothing is denied: whoever has its token, or renews before this arrives, gets a new certificate.")
    else:
        say(f"The {kind} is also denied, and gets no new certificate until `citadel deny remove`.")
    if not found:
        say("No certificate is revoked now. What follows holds only for any that a replica finds.", "bold")

    def change(latest: State, now: datetime) -> State:
        if not request.no_deny:
            latest = with_denial(latest, Denial(kind, value, request.reason, now), now)
        latest = entries.with_revoked(latest, found or (), now, f"Revoked the {kind} {value} ({request.reason})")
        return entries.with_name(latest, lookup(latest, now), now)

    return change


def _switching(request: Request, state: State, now: datetime) -> Change:
    until = entries.revoked_until(state)
    if not until or until <= now or (request.withdraw and not state.revocation.own):
        raise CitadelError("nothing is revoked, so Citadel has no CRLs to hand out or withdraw")
    if request.withdraw:
        say(
            "Proxies will lose Citadel's CRLs, and accept revoked certificates again. Those still cannot renew.", "bold"
        )
        return entries.withdrawn
    say(f"Citadel's CRLs will be handed out for the revoked certificates, until {when(until, now)}.", "bold")
    return lambda latest, _: latest


async def _store(where: StateOptions, procedure: Procedure, change: Change) -> None:
    """Stores the change, and then reports what replicas have made of it."""
    async with procedure.open(where, "revocation") as (store, _):
        state = await update(store, lambda latest: change(latest, utc_now()))
        say("Stored.", "green")
        deadline = time.monotonic() + _SIGNING_SECONDS
        while unlisted(state, utc_now()):
            if time.monotonic() > deadline:
                say("No replica has signed the CRLs yet: follow them with `citadel root status`.", "red")
                break
            await asyncio.sleep(0.2)
            state = await load(store)
    for problem in revocation_problems(state, utc_now()):
        say(f"Warning: {problem}", "bold red")


@with_flags
def crl(where: StateOptions) -> None:
    """Print Citadel's own CRLs and the supplied ones as PEM, whether or not proxies are given them."""
    state, now = asyncio.run(where.load()), utc_now()
    own = state.revocation.own.crls if state.revocation.own else ()
    signers = [each.signer for each in entries.authorities_in_use(state, now)]
    replaced = [signer for signer in signers if any(is_from(each, signer) for each in own)]
    supplied = (each for each in state.revocation.supplied if not any(is_from(each, signer) for signer in replaced))
    sys.stdout.buffer.write(crls_pem((*own, *supplied)))
    if not own and not state.revocation.supplied:
        print("There are no CRLs: Citadel signs its own only while something is revoked.", file=sys.stderr)
    for problem in revocation_problems(state, now):
        print(f"warning: {problem}", file=sys.stderr)
