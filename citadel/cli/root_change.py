"""How a command changes the root, with a plan to agree to and follow. `abort`, `release` and `confirm-clock`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from rich.progress import BarColumn, Progress, TextColumn

from citadel.cli.declared import with_flags
from citadel.cli.procedure import Change, Procedure, Proposal
from citadel.cli.root_report import print_plan
from citadel.cli.state_options import StateOptions
from citadel.cli.terminal import console, plain, say
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.report import status
from citadel.report.lines import when
from citadel.store.base import Store, load
from citadel.trust import clock, holds, targets
from citadel.trust.planner import describe
from citadel.trust.requests import waiting_for
from citadel.trust.state import ActionKind, State

_RELEASE = """\
Go on only if istiod's CA, and every cluster that shares this root, has stopped signing that way.
Citadel then waits one default lifetime for certificates that it does not know of. If any was
issued for longer, by them or before a restore, wait out the difference first."""


@dataclass(frozen=True)
class RootProcedure(Procedure):
    """The flags that every change of trust takes."""

    wait: Annotated[bool, Flag("CITADEL_WAIT", "Show progress until the last step is taken.")] = False

    def run(self, where: StateOptions, kind: ActionKind, change: Change, preface: Callable[[State], str]) -> None:
        run = self.begin(where, kind)
        proposal = run.attempt(change, intentions)
        self.agree(proposal, preface(run.state))
        self.hand_over(proposal)

    def agree(self, proposal: Proposal, preface: str) -> None:
        for line in preface.splitlines():
            say(line, "bold")
        print_plan(proposal.run.state, proposal.after, utc_now())
        self.confirm()

    def hand_over(self, proposal: Proposal) -> State:
        """Stores a change that was agreed to, for the replicas to carry out. Returns the state as it was last seen."""
        state = proposal.store()

        async def watch(store: Store, _: object) -> State:
            return await _follow(store, await _await_upstream(store, state))

        if self.wait:
            return proposal.run.where.run(watch)
        say("Stored. Running replicas take it from here: follow them with `citadel root status`.", "green")
        return state


def intentions(state: State) -> object:
    """What a plan rests on. The steps that replicas take towards the target do not change it."""
    return state.target, [epoch.number for epoch in state.rotation.epochs if epoch.held]


async def _await_upstream(store: Store, asked: State) -> State:
    """Returns the state once the upstream's answer is wanted, and raises at the first failure."""
    state, reported = asked, ""
    while asked.renewal.job and state.renewal.job:
        if state.renewal.job.failures > asked.renewal.job.failures:
            raise CitadelError(f"{waiting_for(state)}. Replicas keep trying")
        if not state.renewal.job.problem and waiting_for(state) != reported:
            say(f"Waiting: {(reported := waiting_for(state))}")
        await asyncio.sleep(1)
        state = await load(store)
    return state


async def _follow(store: Store, state: State) -> State:
    began, wanted, reported = utc_now(), state.target.authority, None
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("")
        while state.rotating:
            now = utc_now()
            blocker = max(status.blockers(state, now), key=lambda each: (each.until is None, each.until or now))
            if blocker.obstacle == "signer":
                raise CitadelError(blocker.text)
            waiting = f"Waiting: {blocker.text}" + (f" ({blocker.command})" if blocker.command else "")
            if waiting != reported and (blocker.obstacle != "replica" or state.journal.planning_problem):
                say(waiting + (f", until {format_time(blocker.until)}" if blocker.until else ""))
                reported, began = waiting, now
            description = plain(f"next step {when(blocker.until, now)}" if blocker.until else waiting).plain
            total = (blocker.until - began).total_seconds() if blocker.until else None
            progress.update(bar, description=description, total=total, completed=(now - began).total_seconds())
            await asyncio.sleep(1)
            try:
                known, state = state.journal.timeline, await load(store)
            except CitadelError as error:
                progress.update(bar, description=plain(error).plain)
                continue
            for event in (event for event in state.journal.timeline if event not in known):
                say(f"{format_time(event.at)}  {event.text}")
            if state.target.authority != wanted:
                raise CitadelError("someone has chosen another signer: see `citadel root status`")
    say("Done: the new signer signs, and only its roots are trusted.", "green")
    return state


@with_flags
def abort(where: StateOptions, procedure: RootProcedure) -> None:
    """Go back to the previous signer, as safely as it was left."""
    procedure.run(where, "rotation", targets.abort, lambda state: "")


@with_flags
def release(
    where: StateOptions,
    procedure: RootProcedure,
    every: Annotated[bool, Flag("CITADEL_RELEASE_ALL", "End every hold that there is now.", name="--all")] = False,
) -> None:
    """End the oldest hold on a rotation, once no other CA signs the old way."""

    def preface(state: State) -> str:
        held = [describe(epoch) for epoch in state.live(utc_now()) if epoch.held]
        return "\n".join((*(held if every else held[:1]), _RELEASE))

    procedure.run(where, "release", holds.release_all if every else holds.release, preface)


@with_flags
def confirm_clock(where: StateOptions, procedure: RootProcedure) -> None:
    """Declare that this machine's clock is right, so that replicas which doubt theirs go on."""

    def preface(state: State) -> str:
        return (
            f"This machine's clock says {format_time(utc_now())}. Go on only if that is right.\n"
            "Replicas whose clocks agree will then drop every key and root whose leaves have ended by that time.\n"
        )

    procedure.run(where, "clock", clock.confirm_clock, preface)
