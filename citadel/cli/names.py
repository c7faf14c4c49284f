"""`citadel names list` and `remove`, for the DNS names that `citadel token --dns-name` has given out."""

from typing import Annotated

import typer

from citadel.cli.declared import with_flags
from citadel.cli.lists import print_csv, print_table
from citadel.cli.options import ListOutput, ListOutputOption
from citadel.cli.procedure import Procedure
from citadel.cli.state_options import StateOptions
from citadel.cli.terminal import print_json, say
from citadel.flags import argument
from citadel.pki.templates import parse_dns_name
from citadel.trust.vm_names import without_vm_name

names = typer.Typer(no_args_is_help=True, help="See and take back the DNS names that were given to VMs.")


@names.command("list")
@with_flags
def show(where: StateOptions, output: ListOutputOption = ListOutput.TEXT) -> None:
    """Show each name, and the identity that it is given to."""
    given = sorted((name, each.owner) for name, each in where.look_at_state().access.vm_names.items())
    records = [{"name": name, "account": owner} for name, owner in given]
    if output is ListOutput.JSON:
        print_json(records)
    elif output is ListOutput.CSV:
        print_csv(("name", "account"), records)
    elif not print_table(("name", "account"), given):
        say("No name is given to a VM.")


@names.command()
@with_flags
def remove(
    name: Annotated[str, argument("NAME", "The DNS name.", parse_dns_name)],
    where: StateOptions,
    procedure: Procedure,
) -> None:
    """Leave a name out of new certificates, so that it can be given to another identity."""
    run = procedure.begin(where, "name")
    proposal = run.attempt(
        lambda state, now: without_vm_name(state, name, now), lambda state: state.access.owner_of(name)
    )
    say(f"{run.state.access.owner_of(name)} will no longer get the name {name}.", "bold")
    say("Certificates that have it keep it until they end. `citadel revoke` takes them back sooner.")
    proposal.carry_out()
    say("Stored.", "green")
