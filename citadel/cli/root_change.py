"""`citadel root rotate`, `abort` and `release`."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.options import with_option_groups
from citadel.cli.root_procedure import Procedure
from citadel.cli.state_options import KeyStoreOption, PassphraseOption, StateOptions, location_option
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.pki.keys import KeyType

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.pki.crl import Crls
    from citadel.trust.state import State, Target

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

    async def target(self, state: "State", api: "Api | None", *, trial: bool) -> tuple["Target", str, "Crls | None"]:
        """A trial leaves nothing behind in a token."""
        from citadel.files import read_file
        from citadel.keys.manager import check_key_store
        from citadel.pki.pem import read_certificates
        from citadel.store.inputs import load_material
        from citadel.store.locations import open_files
        from citadel.trust import targets

        now = utc_now()
        if self.same_key:
            return (*targets.renewed_target(state, now), None)
        if self.to:
            material = await load_material(
                open_files(self.to, api), self.passphrase_file, state.policy.trust_domain, now
            )
            cross = read_certificates(str(self.cross_cert), read_file(self.cross_cert))[0] if self.cross_cert else None
            for warning in (*material.damage, *material.warnings) if trial else ():
                typer.echo(f"warning: {warning}", err=True)
            return targets.supplied_target(state, material, cross), material.key, material.crls
        policy = targets.successor_policy(state)
        key_store = self.key_store or policy.key_store
        if key_store and trial:
            check_key_store(key_store)
        policy = replace(policy, key_type=self.key_type or policy.key_type, key_store="" if trial else key_store)
        return (*targets.generated_target(policy, now, state.surely_past(now)), None)


@with_option_groups
def rotate(where: StateOptions, options: RotateOptions, procedure: Procedure) -> None:
    """Move to a new root or intermediate, with no failed handshake."""
    import asyncio

    from citadel.store.base import load
    from citadel.trust import targets

    def change(state: "State", now: datetime, target: "Target", key: str, crls: "Crls | None") -> "State":
        if options.emergency:
            return targets.emergency(state, target, key, crls, now)
        return targets.want(state, target, key, crls, now, "Rotation asked for")

    async def main() -> None:
        async with where.open() as (store, api):
            state = await load(store)
            chosen = await options.target(state, api, trial=True)
            preface = _departure(state, chosen[0]) + (_EMERGENCY if options.emergency else "")
            if not procedure.agreed(state, change(state, utc_now(), *chosen), preface):
                return
            if not (options.to or options.same_key) and (
                options.key_store or targets.successor_policy(state).key_store
            ):
                chosen = await options.target(state, api, trial=False)
            await procedure.carry_out(store, state, lambda latest, now: change(latest, now, *chosen))

    asyncio.run(main())


def _departure(state: "State", target: "Target") -> str:
    from citadel.pki.certificates import name_of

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
    from citadel.trust import targets

    procedure.run(where, targets.abort, lambda state: "")


@with_option_groups
def release(where: StateOptions, procedure: Procedure) -> None:
    """Declare that no other CA still answers as in the oldest held epoch."""
    from citadel.trust import holds
    from citadel.trust.planner import describe

    def preface(state: "State") -> str:
        epoch = holds.oldest_held(state, utc_now())
        assert epoch, "releasing has been tried already"
        return (
            f"{describe(epoch)}\n"
            "Go on only if istiod's CA, and every cluster that shares this root, has stopped answering that way.\n"
            "Leaves that this state does not know of are then given one default lifetime. If any was issued for\n"
            "longer, by them or before a restore, wait out the difference first.\n"
        )

    procedure.run(where, holds.release, preface)


@with_option_groups
def confirm_clock(where: StateOptions, procedure: Procedure) -> None:
    """Declare that this machine's clock is right, so that replicas which doubt theirs go on."""
    from citadel.durations import format_time
    from citadel.trust import clock

    def preface(state: "State") -> str:
        return (
            f"This machine's clock says {format_time(utc_now())}. Go on only if that is right.\n"
            "Replicas whose clocks agree will then drop every key and root whose leaves have ended by that time.\n"
        )

    procedure.run(where, clock.confirm_clock, preface)
