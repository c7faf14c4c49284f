"""The `citadel` command: finds the subcommand, and turns each expected error into one message."""

import importlib
import os
import sys
from collections.abc import Iterable

import typer

from citadel.errors import CitadelError

# Each is a module of this package that holds a function, or a group of commands, of the same name.
COMMANDS = ("dev", "serve", "agent", "token", "request", "root", "check", "explain", "doctor", "certs", "deny")


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def citadel() -> None:
        """A service-mesh certificate authority that replaces the one inside istiod."""

    for name in names:
        command = getattr(importlib.import_module(f"citadel.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    # gRPC's C core would otherwise write its own lines, which are not JSON, for each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    chosen = [name for name in COMMANDS if [name] == sys.argv[1:2]]
    try:
        build_app(chosen or COMMANDS)(prog_name="citadel")
    except CitadelError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
