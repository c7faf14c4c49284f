"""What must hold for each flag of each command, those that are added later included."""

import pytest
from typer.core import TyperOption
from typer.testing import CliRunner

from tests.testbed.commands import APP, COMMANDS, options_of, run_here, variables_of

PADDINGS = ("{} ", " {}", "{}\r", "\ufeff{}\r\n", "\u200e{}\u00a0")


@pytest.fixture
def given(monkeypatch):
    """Runs no command, and returns the text that each of its parameters would have been made from."""
    found = {}
    monkeypatch.setattr(TyperOption.__base__, "process_value", lambda self, ctx, value: value)
    for command in COMMANDS.values():
        monkeypatch.setattr(command, "callback", lambda **values: found.update(values))

    def parse(*words, env=None):
        found.clear()
        run_here(*words, env=env)
        return dict(found)

    return parse


@pytest.mark.parametrize("name", COMMANDS)
def test_every_value_of_a_repeated_flag_counts_or_the_command_is_refused(name, given):
    for option in options_of(name):
        flag, other = option.opts[0], option.opts[-1]
        if option.multiple:
            assert given(*name.split(), flag, "one", other, "two")[option.name] == ["one", "two"]
        elif option.is_flag and not option.secondary_opts:
            assert given(*name.split(), flag, other)[option.name] is True
        else:
            twice = [flag, *option.secondary_opts] if option.is_flag else [f"{flag}=one", other, "two"]
            with pytest.raises(Exception, match=f"{flag}.* is given more than once"):
                given(*name.split(), *twice)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_flag_is_taken_for_the_value_of_the_one_before(name, given):
    for option in (each for each in options_of(name) if not each.is_flag):
        other = options_of(name)[-1].opts[0]
        with pytest.raises(Exception, match=f"{option.opts[0]} needs a value, and {other} is a flag"):
            given(*name.split(), option.opts[0], other)
        assert other in given(*name.split(), f"{option.opts[0]}={other}")[option.name]


def test_a_repeated_flag_is_a_usage_error_unless_it_says_the_same_again(given):
    refused = CliRunner().invoke(APP, ["revoke", "--state", "state", "--serial", "0a", "--serial", "0b"])
    assert (refused.exit_code, "run the command once for each" in refused.output) == (2, True)
    assert given("revoke", "--serial", "0a", "--serial=0a")["serial"] == "0a"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_flag_and_variable_is_trimmed_alike(name, given):
    options = options_of(name)

    def parsed(padding):
        arguments = ["value"] * (len(COMMANDS[name].params) - len(options))
        flags = [word for each in options for word in (each.opts[0], "value")[: 1 if each.is_flag else 2]]
        joined = [f"{each.opts[0]}={padding.format('value')}" for each in options if not each.is_flag]
        env = {variable: padding.format("value") for each in options for variable in variables_of(each)}
        typed = given(*map(padding.format, (*name.split(), *arguments, *flags)))
        return typed, given(*name.split(), *joined), given(*name.split(), env=env)

    clean = parsed("{}")
    assert all(clean)
    for padding in PADDINGS:
        assert parsed(padding) == clean


def test_a_folder_whose_name_really_ends_in_a_space_is_not_taken_for_a_new_one(given, tmp_path):
    (folder := tmp_path / "state ").mkdir()
    assert given("serve", "--state", folder)["state"] == str(folder)
    assert given("serve", env={"CITADEL_STATE": str(folder)})["state"] == str(folder)
