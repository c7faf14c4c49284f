"""`citadel root rotate`, `abort`, `release` and `confirm-clock`. Each says what will happen, asks, and then writes."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TextColumn

from citadel.ca import signer
from citadel.cli.options import YesOption, with_option_groups
from citadel.cli.root_report import print_plan
from citadel.cli.state_options import KeyStoreOption, PassphraseOption, StateOptions, location_option
from citadel.cli.terminal import confirm, console, plain, say, when
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.pki.certificates import name_of
from citadel.pki.crl import Crls
from citadel.pki.keys import KeyType
from citadel.pki.pem import read_certificates
from citadel.store.base import Store, load, update
from citadel.store.inputs import load_material
from citadel.store.locations import open_files
from citadel.trust import clock, holds, status, targets
from citadel.trust.crossing import ONLY_AN_EMERGENCY
from citadel.trust.needs import Need, NewRoot, Signed
from citadel.trust.planner import describe
from citadel.trust.state import JOIN_KEY_BYTES, State, Target

if TYPE_CHECKING:
    from citadel.kube.client import Api

Change = Callable[[State, datetime], State]


@dataclass(frozen=True)
class Procedure:
    """The flags that every change of trust takes, and the steps that they control."""

    dry_run: Annotated[
        bool, typer.Option("--dry-run", envvar="CITADEL_DRY_RUN", help="Print the steps and dates; change nothing.")
    ] = False
    wait: Annotated[
        bool, typer.Option("--wait", envvar="CITADEL_WAIT", help="Show progress until the last step is taken.")
    ] = False
    yes: YesOption = False

    def run(self, where: StateOptions, change: Change, preface: Callable[[State], str]) -> None:
        async def main() -> None:
            async with where.open() as (store, _):
                state = await load(store)
                if self.agreed(state, change(state, utc_now()), preface(state)):
                    await self.carry_out(store, state, change)

        asyncio.run(main())

    def agreed(self, before: State, after: State, preface: str) -> bool:
        for line in preface.splitlines():
            say(line, "bold")
        print_plan(before, after, utc_now())
        if self.dry_run:
            say("This was a dry run: nothing was changed.")
            return False
        confirm("Go on?", self.yes)
        return True

    async def carry_out(self, store: Store, shown: State, change: Change) -> None:
        def intentions(state: State) -> object:
            return state.id, state.wanted, [epoch.number for epoch in state.epochs if epoch.held][:1]

        def as_agreed(state: State) -> State:
            if intentions(state) != intentions(shown):
                raise CitadelError("someone else changed the trust state meanwhile: look again, then try again")
            return change(state, utc_now())

        state = await update(store, as_agreed)
        if self.wait:
            await _follow(store, state)
        else:
            say("Stored. Running replicas take it from here: follow them with `citadel root status`.", "green")


async def _follow(store: Store, state: State) -> None:
    began, wanted, reported = utc_now(), state.wanted.authority, None
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("")
        while state.rotating:
            now = utc_now()
            blocker = max(status.blockers(state, now), key=lambda each: (each.until is None, each.until or now))
            if blocker.obstacle == "signer":
                raise CitadelError(blocker.text)
            waiting = f"Waiting: {blocker.text}" + (f" ({blocker.command})" if blocker.command else "")
            if waiting != reported and (blocker.obstacle != "replica" or state.planning_problem):
                say(waiting + (f", until {format_time(blocker.until)}" if blocker.until else ""))
                reported, began = waiting, now
            description = plain(f"next step {when(blocker.until, now)}" if blocker.until else waiting).plain
            total = (blocker.until - began).total_seconds() if blocker.until else None
            progress.update(bar, description=description, total=total, completed=(now - began).total_seconds())
            await asyncio.sleep(1)
            try:
                known, state = state.history, await load(store)
            except CitadelError as error:
                progress.update(bar, description=plain(error).plain)
                continue
            for event in (event for event in state.history if event not in known):
                say(f"{format_time(event.at)}  {event.text}")
            if state.wanted.authority != wanted:
                raise CitadelError("another signer is wanted now: see `citadel root status`")
    say("Done: the wanted signer signs, and only its roots are trusted.", "green")


_EMERGENCY = """\
This is an emergency rotation. It breaks connections, and cannot be aborted.
- Every other key is deleted and barred, and every join token stops working.
- Stock clients go on trusting the old root until they renew or restart. Until all have, the mesh is split:
  those with old certificates and those with new ones refuse each other.
- To end that soon, restart in this order: istiod, ztunnel, gateways, workloads.
- VMs must join again, with the new root and a new token.
- A stolen intermediate stays valid under its root. It needs a new root, or a CRL from the old one.
"""


@dataclass(frozen=True)
class RotateOptions:
    """The flags that say which signer to move to, and how."""

    to: Annotated[Any, location_option("--to", "CITADEL_ROTATE_TO", "FILES", "Use these CA files, not a new root.")] = (
        None
    )
    passphrase_file: PassphraseOption = None
    cross_cert: Annotated[
        Path | None,
        typer.Option("--cross-cert", envvar="CITADEL_CROSS_CERT", help="The new root, signed by the old one."),
    ] = None
    same_key: Annotated[
        bool, typer.Option("--same-key", envvar="CITADEL_SAME_KEY", help="Renew the root with its own key.")
    ] = False
    emergency: Annotated[
        bool, typer.Option("--emergency", envvar="CITADEL_EMERGENCY", help="Drop the old root now. This is an outage.")
    ] = False
    key_type: Annotated[
        KeyType | None,
        typer.Option(
            "--key-type", envvar="CITADEL_KEY_TYPE", help="For a generated root. The default is the CA's own."
        ),
    ] = None
    key_store: KeyStoreOption = None

    def __post_init__(self) -> None:
        if self.same_key and (self.to or self.emergency):
            raise CitadelError("--same-key keeps the present key, so it goes with neither --to nor --emergency")
        if self.cross_cert and (not self.to or self.emergency):
            raise CitadelError("--cross-cert vouches for supplied files: give it with --to, and without --emergency")

    def need(self, state: State, now: datetime) -> Need:
        """Returns what must be signed when no files are given."""
        if self.same_key:
            return targets.renewal(state, now)
        need = targets.successor(state, now)
        return replace(need, key_type=self.key_type or need.key_type, key_store=self.key_store or need.key_store)


@with_option_groups
def rotate(where: StateOptions, options: RotateOptions, procedure: Procedure) -> None:
    """Move to a new root or intermediate, with no failed handshake."""

    def moving_to(target: Target, key: str, crls: Crls | None = None) -> Change:
        if options.emergency:
            join_key = secrets.token_bytes(JOIN_KEY_BYTES)
            return lambda state, now: targets.emergency(state, target, key, crls, join_key, now)
        return lambda state, now: targets.want(state, target, key, crls, now, "Rotation asked for")

    def agreed(state: State, change: Change) -> bool:
        after = change(state, utc_now())
        preface = _departure(state, after.wanted) + (_EMERGENCY if options.emergency else _lost_key(state))
        return procedure.agreed(state, after, preface)

    async def to_files(state: State, api: "Api | None") -> Change | None:
        domain, path = state.policy.trust_domain, options.cross_cert
        files = open_files(options.to, api)
        material = await load_material(files, options.passphrase_file, domain, utc_now(), emergency=options.emergency)
        signer.check_key_of(material.authority.signer, material.key)
        cross = read_certificates(str(path), read_file(path))[0] if path else None
        for warning in (*material.damage, *material.warnings):
            typer.echo(f"warning: {warning}", err=True)
        change = moving_to(targets.supplied_target(state, material, cross), material.key, material.crls)
        if not agreed(state, change):
            return None
        signer.prove_files(material, utc_now(), domain)
        return change

    def to_own_root(state: State) -> Change | None:
        def moving_to_root(root: Signed) -> Change:
            target, key = targets.renewed_target(state, root) if options.same_key else targets.generated_target(root)
            return moving_to(target, key)

        need = options.need(state, utc_now())
        # A key that only this process has leaves nothing behind, so the plan can show the very root that is stored.
        is_harmless = isinstance(need, NewRoot) and not need.key_store and not procedure.dry_run
        shown = moving_to_root(signer.meet(need) if is_harmless else signer.rehearse(need))
        if not agreed(state, shown):
            return None
        return shown if is_harmless else moving_to_root(signer.meet(need))

    async def main() -> None:
        async with where.open() as (store, api):
            state = await load(store)
            if change := await to_files(state, api) if options.to else to_own_root(state):
                await procedure.carry_out(store, state, change)

    asyncio.run(main())


def _lost_key(state: State) -> str:
    """Returns a warning if the present key is out of reach. It is no error, as replicas may reach its HSM."""
    try:
        signer.check_key_of(state.newest.config.authority.signer, state.signing_key)
    except CitadelError as error:
        return f"The present key is out of reach here: {error}.\nA safe rotation needs it; {ONLY_AN_EMERGENCY}.\n"
    return ""


def _departure(state: State, target: Target) -> str:
    if state.wanted.generated or not target.generated:
        return ""
    return (
        f"This leaves the root {name_of(state.wanted.authority.root)} for a new self-signed one.\n"
        "Whatever trusts only that root, such as other clusters or the company's systems, will refuse this mesh.\n"
        "To stay under it, get new CA files from its owner and run `citadel root rotate --to FILES`.\n\n"
    )


@with_option_groups
def abort(where: StateOptions, procedure: Procedure) -> None:
    """Go back to the previous signer, as safely as it was left."""
    procedure.run(where, targets.abort, lambda state: "")


@with_option_groups
def release(where: StateOptions, procedure: Procedure) -> None:
    """Declare that no other CA still signs as in the oldest held epoch."""

    def preface(state: State) -> str:
        epoch = holds.oldest_held(state, utc_now())
        assert epoch, "releasing has been tried already"
        return (
            f"{describe(epoch)}\n"
            "Go on only if istiod's CA, and every cluster that shares this root, has stopped signing that way.\n"
            "Leaves that this state does not know of are then given one default lifetime. If any was issued for\n"
            "longer, by them or before a restore, wait out the difference first.\n"
        )

    procedure.run(where, holds.release, preface)


@with_option_groups
def confirm_clock(where: StateOptions, procedure: Procedure) -> None:
    """Declare that this machine's clock is right, so that replicas which doubt theirs go on."""

    def preface(state: State) -> str:
        return (
            f"This machine's clock says {format_time(utc_now())}. Go on only if that is right.\n"
            "Replicas whose clocks agree will then drop every key and root whose leaves have ended by that time.\n"
        )

    procedure.run(where, clock.confirm_clock, preface)
