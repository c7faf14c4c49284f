"""Turns each `Flag` into a typer option or argument, and what was given back into the declared values."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from datetime import timedelta
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from citadel.addresses import Address
from citadel.durations import format_duration, parse_duration
from citadel.errors import CitadelError
from citadel.flags import Flag

# The metavar and the parser of each type that needs none of its own. Then the way to write its default.
_BY_TYPE: dict[object, dict[str, Any]] = {
    timedelta: {"metavar": "DURATION", "parse": parse_duration, "show": format_duration},
    Address: {"metavar": "HOST:PORT", "parse": Address.parse, "show": str},
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives typer the flags of a command. A parameter whose type is a dataclass stands for that class's flags."""
    own = _declared(command)
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in inspect.signature(command).parameters.items()
        if is_dataclass(each.annotation)
    }
    members = {name: _declared(group) for name, group in groups.items()}

    @functools.wraps(command)
    def flat_command(**given: Any) -> None:
        def take(settings: list[_Setting]) -> dict[str, Any]:
            return {each.field: each.value(given.pop(each.field)) for each in settings}

        values = take(own) | {name: group(**take(members[name])) for name, group in groups.items()}
        command(**values, **given)

    # What is left is for typer itself to fill: the context.
    known = {*groups, *(each.field for each in own)}
    flat = [each for name, each in inspect.signature(command).parameters.items() if name not in known]
    flat += [each.parameter() for settings in (own, *members.values()) for each in settings]
    flat_command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {each.name: each.annotation for each in flat}
    # Help heads each group's flags with the first line of the group's docstring.
    flat_command.headings = {  # type: ignore[attr-defined]
        each.field: group.__doc__.partition("\n")[0].removesuffix(".")
        for name, group in groups.items()
        for each in members[name]
    }
    return flat_command


@dataclass(frozen=True)
class _Setting:
    field: str
    kind: Any
    default: Any
    flag: Flag

    @property
    def names(self) -> list[str]:
        return self.flag.name.split() or [f"--{self.field.replace('_', '-')}"]

    @property
    def is_repeated(self) -> bool:
        return get_origin(self.kind) is tuple and not self.flag.convert

    def parameter(self) -> Parameter:
        flag, kind, default = self.flag, self.kind, self.default
        if flag.convert:
            kind, default = str, ",".join(default) if isinstance(default, tuple) else ""
        elif self.is_repeated:
            kind, default = list[get_args(kind)[0]] | None, None  # type: ignore[misc]
        elif len(_alternatives(kind)) > 1 and flag.parse:
            kind = Any  # typer cannot take a union
        if flag.show and default not in (None, Parameter.empty):
            default = flag.show(default)  # typer passes defaults through the parser too
        how: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar, "parser": flag.parse and self._parsed}
        if flag.variable:
            variables = flag.variable if isinstance(flag.variable, str) else list(flag.variable)
            made = typer.Option(
                *self.names, envvar=variables, min=flag.min, max=flag.max, readable=flag.readable, **how
            )
        else:
            made = typer.Argument(**how)
        return Parameter(self.field, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, made])

    def _parsed(self, given: object) -> object:
        try:
            return self.flag.parse(given) if self.flag.parse and isinstance(given, str) else given
        except CitadelError as error:
            raise typer.BadParameter(str(error)) from None

    def value(self, given: Any) -> object:
        if self.is_repeated:
            return tuple(given or ())
        try:
            return self.flag.convert(given) if self.flag.convert else given
        except CitadelError as error:
            # Operators know Istio's settings by their variables.
            is_own = str(self.flag.variable).startswith("CITADEL_")
            raise CitadelError(f"{self.names[0] if is_own else self.flag.variable}: {error}") from None


def _declared(holder: Callable[..., object]) -> list[_Setting]:
    settings = []
    for name, parameter in inspect.signature(holder).parameters.items():
        if get_origin(parameter.annotation) is Annotated:
            kind, flag = get_args(parameter.annotation)
            usual = _BY_TYPE.get(_alternatives(kind)[0], {})
            settings.append(_Setting(name, kind, parameter.default, flag if flag.parse else replace(flag, **usual)))
    return settings


def _alternatives(kind: Any) -> list[Any]:
    return (
        [each for each in get_args(kind) if each is not NoneType] if get_origin(kind) in (Union, UnionType) else [kind]
    )
