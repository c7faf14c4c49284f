"""`citadel revoke` and `citadel crl`."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Literal, TypeVar

from citadel.cli.declared import with_flags
from citadel.cli.options import parse_identity, parse_namespace, parse_node, parse_serial
from citadel.cli.procedure import Change, Procedure, Run, reason_flag
from citadel.cli.state_options import LedgerQueryOptions, StateOptions
from citadel.cli.terminal import say, tell
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag, argument
from citadel.ledger.database import Database
from citadel.ledger.queries import Search, find
from citadel.ledger.revoking import check_revocable, hiding_gaps, look_up
from citadel.pki.crl import crls_pem, is_from
from citadel.report.lines import Line
from citadel.report.revocation import about_name, about_serial, about_switch, reach
from citadel.store.base import Store, load
from citadel.trust.partners import check_own_identity
from citadel.trust.revocation import entries, orders
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.planner import unlisted
from citadel.trust.revocation.problems import revocation_problems
from citadel.trust.state import Denial, State

_SIGNING_SECONDS = 5
_Found = TypeVar("_Found")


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
    run, now = request.begin(where, "revocation"), utc_now()
    if request.withdraw or request.resume:
        add, lines = _switching(request, run.state, now)
    else:
        add, lines = (_by_serial if request.serial else _by_name)(request, run, ledger, now)
    roots = Coverage(run.state, now).roots() if request.sole_issuer else ()
    proposal = run.attempt(
        add if request.withdraw else lambda state, now: entries.handing_out(add(state, now), roots, now)
    )
    tell(lines)
    if not request.withdraw:
        tell(reach(proposal.after, utc_now()))
    stored = proposal.carry_out()
    say("Stored.", "green")
    for problem in revocation_problems(where.run(lambda store, _: _await_crls(store, stored)), utc_now()):
        say(f"Warning: {problem}", "bold red")


def _search(ledger: LedgerQueryOptions, run: Run, query: Callable[[Database], _Found]) -> _Found | None:
    """Returns None, having said why, if the ledger cannot answer. That must not stop a denial or a --serial."""
    try:
        with ledger.open_if_kept(run.where.state) as database:
            if database:
                return query(database)
            say("There is no ledger here: give the --ledger that `citadel serve` has, if it has one.", "red")
    except CitadelError as error:
        say(f"The ledger cannot be searched: {error}", "red")
    return None


def _by_serial(request: Request, run: Run, ledger: LedgerQueryOptions, now: datetime) -> tuple[Change, Iterable[Line]]:
    serial = int(request.serial or "", 16)
    known = _search(ledger, run, lambda database: list(find(database, Search(serial=request.serial), 1))) or []
    found = check_revocable(known, run.state, now)
    leaves = orders.leaves_with_serial(run.state, serial, found, now)
    change = partial(orders.revoke_serial, serial=serial, found=found, reason=request.reason)
    return change, about_serial(serial, known[0].identity if known else None, leaves, now)


def _by_name(request: Request, run: Run, ledger: LedgerQueryOptions, now: datetime) -> tuple[Change, Iterable[Line]]:
    state, denial, denies = run.state, Denial(*request.name(), request.reason, now), not request.no_deny
    if denial.kind == "identity":
        check_own_identity(state, denial.value)
    name = orders.name_to_revoke(state, denial, now)
    answer = _search(ledger, run, lambda database: (hiding_gaps(database, state), look_up(database, name, state, now)))
    gaps, found = answer or ([], None)
    change = partial(orders.revoke_name, denial=denial, found=found or (), denies=denies)
    return change, about_name(state, name, found, gaps, denies=denies)


def _switching(request: Request, state: State, now: datetime) -> tuple[Change, Iterable[Line]]:
    until = orders.check_switchable(state, now, withdrawing=request.withdraw)
    change = entries.withdrawn if request.withdraw else lambda state, now: state
    return change, [about_switch(until, now, withdrawing=request.withdraw)]


async def _await_crls(store: Store, state: State) -> State:
    """Returns what replicas have made of a revocation."""
    deadline = time.monotonic() + _SIGNING_SECONDS
    while unlisted(state, utc_now()):
        if time.monotonic() > deadline:
            say("No replica has signed the CRLs yet: follow them with `citadel root status`.", "red")
            break
        await asyncio.sleep(0.2)
        state = await load(store)
    return state


@with_flags
def crl(where: StateOptions) -> None:
    """Print Citadel's own CRLs and the supplied ones as PEM, whether or not proxies are given them."""
    state, now = where.look_at_state(), utc_now()
    own = state.revocation.own.crls if state.revocation.own else ()
    signers = [each.signer for each in entries.authorities_in_use(state, now)]
    replaced = [signer for signer in signers if any(is_from(each, signer) for each in own)]
    supplied = (each for each in state.revocation.supplied if not any(is_from(each, signer) for signer in replaced))
    sys.stdout.buffer.write(crls_pem((*own, *supplied)))
    if not own and not state.revocation.supplied:
        print("There are no CRLs: Citadel signs its own only while something is revoked.", file=sys.stderr)
    for problem in revocation_problems(state, now):
        print(f"warning: {problem}", file=sys.stderr)
