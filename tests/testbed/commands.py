"""Every command, for tests that walk them all, and a way to run one without starting a process."""

import os
from unittest.mock import patch

import typer

from citadel.cli.app import build_app

APP = build_app()
ROOT = typer.main.get_command(APP)


def _leaves(group=ROOT, path=()):
    for name, command in group.commands.items():
        yield from _leaves(command, (*path, name)) if hasattr(command, "commands") else [((*path, name), command)]


COMMANDS = {" ".join(path): command for path, command in _leaves()}


def options_of(name):
    return [each for each in COMMANDS[name].params if each.param_type_name == "option"]


def variables_of(option):
    return [option.envvar] if isinstance(option.envvar, str) else list(option.envvar or ())


def run_here(*words, env=None):
    """Raises what the command raises, and returns its exit status."""
    with patch.dict(os.environ, env or {}):
        return ROOT.main([str(word) for word in words], "citadel", standalone_mode=False) or 0
