"""Flags that several commands share, the means to declare more, and parsers for values as operators paste them."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer

from citadel.addresses import Address
from citadel.durations import parse_duration, utc_now
from citadel.errors import CitadelError
from citadel.pki.spiffe import SpiffeId, check_trust_domain

if TYPE_CHECKING:
    from citadel.kube.client import Api

MAX_REASON = 200
_Value = TypeVar("_Value")


def parsed_by(parse: Callable[[str], _Value]) -> Callable[[str | _Value], _Value]:
    """Returns a typer parser whose errors are reported with the name of the flag and its variable."""

    def parser(text: str | _Value) -> _Value:
        try:
            return parse(text) if isinstance(text, str) else text
        except CitadelError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


def plain_option(flag: str, envvar: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, envvar=envvar, help=text, metavar=metavar)


def duration_option(flag: str, *, envvar: str, help: str) -> Any:  # noqa: A002
    """Declares a duration. Give its default with `duration_default`, so that help shows it as users write it."""
    return typer.Option(flag, envvar=envvar, help=help, parser=parsed_by(parse_duration), metavar="DURATION")


def duration_default(text: str) -> timedelta:
    return cast(timedelta, text)  # typer passes defaults through the parser too


def address_option(flag: str, *, envvar: str, help: str) -> Any:  # noqa: A002
    return typer.Option(flag, envvar=envvar, help=help, parser=parsed_by(Address.parse), metavar="HOST:PORT")


def output_option(flag: str, *, envvar: str, help: str) -> Any:  # noqa: A002
    """Declares a path where keys are written, which must not be empty."""
    return typer.Option(flag, envvar=envvar, help=help, parser=parsed_by(_named_path), metavar="PATH")


def _named_path(text: str) -> Path:
    if not text:  # from a script's unset variable; Path would take it for the working folder
        raise CitadelError("it is empty: give a path")
    return Path(text)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each parameter whose type is a dataclass into that class's fields, each declared as a typer option."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in own.items() if dataclasses.is_dataclass(item.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def flat_command(**values: Any) -> None:
        filled = {}
        for name, group in groups.items():
            filled[name] = group(**{field: values.pop(field) for field in members[name]})
        command(**values, **filled)

    flat = [item for name, item in own.items() if name not in groups]
    flat += [item for fields in members.values() for item in fields.values()]
    flat_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [item.replace(kind=item.KEYWORD_ONLY) for item in flat]
    )
    flat_command.__annotations__ = {item.name: item.annotation for item in flat}
    # Help heads each group's flags with the first line of the group's docstring.
    flat_command.headings = {  # type: ignore[attr-defined]
        field: group.__doc__.partition("\n")[0].removesuffix(".")
        for name, group in groups.items()
        for field in members[name]
    }
    return flat_command


def check_reason(reason: str) -> str:
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise CitadelError(f"--reason takes one line of at most {MAX_REASON} characters: shorten it")
    return reason


class Output(StrEnum):
    """The forms that a report can take."""

    TEXT = "text"
    JSON = "json"


class ListOutput(StrEnum):
    """The forms that a list can take."""

    TEXT = "text"
    JSON = "json"
    CSV = "csv"


class LogLevel(StrEnum):
    """The values of --log-level."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


OutputOption = Annotated[Output, typer.Option("--output", "-o", envvar="CITADEL_OUTPUT", help="The report's form.")]
ListOutputOption = Annotated[
    ListOutput, typer.Option("--output", "-o", envvar="CITADEL_OUTPUT", help="The list's form.")
]
ReasonOption = Annotated[
    str,
    typer.Option(
        "--reason",
        envvar="CITADEL_REASON",
        parser=parsed_by(check_reason),
        metavar="TEXT",
        show_default=False,
        help="Why, for `citadel history`.",
    ),
]
LogLevelOption = Annotated[LogLevel, typer.Option("--log-level", envvar="CITADEL_LOG_LEVEL", help="The least to log.")]
TrustDomainOption = Annotated[
    str,
    typer.Option(
        "--trust-domain",
        envvar="TRUST_DOMAIN",
        parser=parsed_by(check_trust_domain),
        metavar="NAME",
        help="The mesh's trust domain. It must equal istiod's.",
    ),
]


@dataclass(frozen=True)
class ClusterOptions:
    """The flags that name a Kubernetes cluster."""

    kubeconfig: Annotated[
        Path | None, typer.Option("--kubeconfig", envvar="CITADEL_KUBECONFIG", help="Use the cluster in this file.")
    ] = None
    in_cluster: Annotated[
        bool, typer.Option("--in-cluster", envvar="CITADEL_IN_CLUSTER", help="Use the cluster that this pod runs in.")
    ] = False

    def connect(self) -> AbstractAsyncContextManager["Api | None"]:
        """Connects to the cluster that was named. If none was, nothing is contacted and the client is None."""
        if self.kubeconfig and self.in_cluster:
            raise CitadelError("--kubeconfig and --in-cluster each name a cluster: give only one")
        if not self.kubeconfig and not self.in_cluster:
            return nullcontext()
        from citadel.kube.client import connect  # It is slow to import, and a folder does without it.

        return connect(self.kubeconfig)


def parse_identity(text: str) -> str:
    return str(SpiffeId.parse(text))


def parse_namespace(text: str) -> str:
    return SpiffeId("any", text, "any").namespace


def parse_node(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text):
        raise CitadelError(f"{text[:300]!r} is not a node's name: write it as `kubectl get nodes` does")
    return text


def parse_serial(text: str) -> str:
    """OpenSSL wraps a long serial over lines, and Windows puts spaces between its octets and a mark before them."""
    bare = re.sub(r"[\s\u200e]", "", text).removeprefix("serial=")
    return _hex(bare, "a serial number").lstrip("0") or "0"


def parse_fingerprint(text: str) -> str:
    return _hex(text.strip("[]"), "the start of a SHA-256, as `citadel root status` prints it,")


def parse_past(text: str) -> datetime:
    """Reads a time, or a duration before now."""
    moment = _time_or_duration(text)
    return utc_now() - moment if isinstance(moment, timedelta) else moment


def parse_future(text: str) -> datetime:
    """Reads a time, or a duration from now."""
    moment, now = _time_or_duration(text), utc_now()
    moment = now + moment if isinstance(moment, timedelta) else moment
    if moment <= now:
        raise CitadelError(f"{text!r} is not in the future: give a later time, or a duration such as 2h")
    return moment


def _hex(text: str, what: str) -> str:
    digits = text.lower().removeprefix("0x").replace(":", "")
    if not re.fullmatch(r"[0-9a-f]{1,64}", digits):
        raise CitadelError(f"{text[:300]!r} is not hexadecimal: give {what} with or without colons")
    return digits


def _time_or_duration(text: str) -> datetime | timedelta:
    try:
        if not re.match(r"[0-9]{4}-", text):
            return parse_duration(text)
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (CitadelError, ValueError, OverflowError):
        raise CitadelError(
            f"{text[:300]!r} is neither a time nor a duration: write it like 2030-01-31T14:00:00Z, 90m or 7d"
        ) from None
