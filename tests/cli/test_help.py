import importlib.metadata
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from citadel.cli.examples import EXAMPLES
from tests.testbed.commands import APP, COMMANDS, ROOT
from tests.testbed.process import citadel

pytestmark = pytest.mark.slow


def help_of(name):
    result = CliRunner().invoke(APP, [*name.split(), "--help"], prog_name="citadel", terminal_width=78)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_ends_with_examples_that_the_command_parses(name):
    text = help_of(name)
    assert [line for line in text.splitlines() if len(line) > 80] == []
    for example in text.partition("Examples:\n")[2].replace("\\\n", "").split("\n")[:-1] or [""]:
        words = shlex.split(example)
        words = words[: min((words.index(sign) for sign in "<>|" if sign in words), default=None)]
        assert words[: len(name.split()) + 1] == ["citadel", *name.split()]
        COMMANDS[name].make_context(name, words[len(name.split()) + 1 :])


def test_every_example_belongs_to_a_command():
    assert EXAMPLES.keys() == COMMANDS.keys()


@pytest.mark.parametrize("group", ["", "root"])
def test_commands_are_listed_by_task_with_whole_sentences(group):
    text, commands = help_of(group), (ROOT.commands[group] if group else ROOT).commands
    assert "Commands:" not in text
    for command in commands.values():
        assert "".join(command.help.partition(". ")[0].split()) in "".join(text.split())


def test_the_version_is_that_of_the_package():
    assert citadel("--version").stdout == f"citadel {importlib.metadata.version('citadel')}\n"


@pytest.mark.parametrize(("typed", "offered"), [("hi", "history"), ("root ro", "rotate"), ("token --on", "--once")])
def test_bash_completes_commands_and_flags(typed, offered):
    script = f"""
        PATH={Path(sys.executable).parent}:$PATH
        eval "$(citadel --show-completion)"
        COMP_WORDS=(citadel {typed}) COMP_CWORD={len(typed.split())}
        _citadel_completion citadel
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == [offered]
