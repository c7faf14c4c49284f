"""`citadel root`: the group, and the commands that only look."""

import sys
from typing import Annotated

import typer

from citadel.cli import root_backup, root_change
from citadel.cli.ledger_options import LedgerQueryOptions
from citadel.cli.options import Output, OutputOption, with_option_groups
from citadel.cli.state_options import StateOptions
from citadel.errors import CitadelError

root = typer.Typer(no_args_is_help=True, help="See, change, back up and export the root of trust.")


@root.command()
@with_option_groups
def status(where: StateOptions, ledger: LedgerQueryOptions, output: OutputOption = Output.TEXT) -> None:
    """Show what signs, what is trusted, the steps done and to come, and what the next one waits for."""
    import asyncio

    from citadel.cli.root_holders import count_holders
    from citadel.cli.root_report import print_status, status_json
    from citadel.cli.terminal import print_json
    from citadel.durations import utc_now
    from citadel.trust.status import warnings

    state, now = asyncio.run(where.load()), utc_now()
    problems, holders = warnings(state, now), None
    if state.rotating or (state.split_until and now < state.split_until):
        try:
            with ledger.open_if_kept(where.location) as database:
                holders = count_holders(database, state, now) if database else None
        except CitadelError as error:
            problems.append(f"the ledger cannot say who has moved: {error}")
    if output is Output.JSON:
        print_json(status_json(state, holders, problems, now))
    else:
        print_status(state, holders, problems, now)


@root.command()
@with_option_groups
def bundle(
    where: StateOptions,
    own: Annotated[
        bool, typer.Option("--own", envvar="CITADEL_OWN", help="Leave out the extra roots, as for another cluster.")
    ] = False,
) -> None:
    """Print the trusted roots as PEM."""
    import asyncio

    from citadel.pki.certificates import certificates_pem

    config = asyncio.run(where.load()).newest.config
    sys.stdout.buffer.write(certificates_pem(config.own_roots if own else config.bundle))


for command in (root_change.rotate, root_change.abort, root_change.release, root_change.confirm_clock):
    root.command()(command)
for command in (root_backup.export, root_backup.backup, root_backup.restore):
    root.command()(command)
