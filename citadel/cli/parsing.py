"""What holds for every flag of every command: values are trimmed, and none is dropped in silence."""

import os
import string
from copy import copy
from itertools import pairwise
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

# Copying from a page or a Windows dialog also brings marks that have no width.
_BLANKS = string.whitespace + "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{LEFT-TO-RIGHT MARK}\N{BOM}"


class TrimmingGroup(TyperGroup):
    """Trims each word of the command line, such as the last one of a script with Windows line ends."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [_trimmed_word(word) for word in args])


class StrictCommand(TyperCommand):
    """Trims its variables. Refuses two values for a flag that takes one, and a flag in the place of a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        for option in options:
            for name in [option.envvar] if isinstance(option.envvar, str) else option.envvar or ():
                if name in os.environ:
                    os.environ[name] = _trimmed(os.environ[name])
        self._check_no_flag_is_swallowed(ctx, args, options)
        given = self._every_value(ctx, args, options)
        for option in options:
            if not option.multiple and len(set(given.get(option.name, ()))) > 1:
                flags = " or ".join((*option.opts[:1], *option.secondary_opts))
                is_list = (option.metavar or "").endswith(",...")
                fix = "separate them with commas" if is_list else "give one, or run the command once for each"
                ctx.fail(f"{flags} is given more than once, with different values: {fix}")
        return super().parse_args(ctx, args)

    def _check_no_flag_is_swallowed(self, ctx: Any, args: list[str], options: list[TyperOption]) -> None:
        """`--reason $EMPTY --dry-run` would otherwise be a real change, with an odd reason."""
        flags = {name for option in options for name in (*option.opts, *option.secondary_opts)} | {"--help"}
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        for word, following in pairwise(args):
            if word in with_value and following.partition("=")[0] in flags:
                ctx.fail(f"{word} needs a value, and {following.partition('=')[0]} is a flag: is a variable empty?")

    def _every_value(self, ctx: Any, args: list[str], options: list[TyperOption]) -> dict[str, Any]:
        """Parses as if each flag could be repeated, since the parser would otherwise keep only the last value."""
        lenient = copy(self)
        lenient.params = [copy(option) for option in options]
        for repeatable in lenient.params:
            repeatable.multiple = True
        return lenient.make_parser(ctx).parse_args(list(args))[0]


def was_typed(ctx: typer.Context, name: str) -> bool:
    """Says whether a flag is on the command line. Its variable may be a replica's, which `kubectl exec` passes on."""
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _trimmed_word(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag + equals + _trimmed(value) if equals and flag.startswith("--") else _trimmed(word)


def _trimmed(text: str) -> str:
    """A file that really has such a name keeps it."""
    return text if os.path.lexists(text) else text.strip(_BLANKS)
