"""Flags that several commands share, and parsers for values as operators paste them."""

import re
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from citadel.durations import parse_duration, utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.pki.spiffe import SpiffeId

if TYPE_CHECKING:
    from citadel.kube.client import Api

MAX_REASON = 200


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


OutputOption = Annotated[Output, Flag("CITADEL_OUTPUT", "The report's form.", name="--output -o")]
ListOutputOption = Annotated[ListOutput, Flag("CITADEL_OUTPUT", "The list's form.", name="--output -o")]
ReasonOption = Annotated[str, Flag("CITADEL_REASON", "Why, for `citadel history`.", "TEXT", check_reason)]
LogLevelOption = Annotated[LogLevel, Flag("CITADEL_LOG_LEVEL", "The least to log.")]


@dataclass(frozen=True)
class ClusterOptions:
    """The flags that name a Kubernetes cluster."""

    kubeconfig: Annotated[Path | None, Flag("CITADEL_KUBECONFIG", "Use the cluster in this file.")] = None
    in_cluster: Annotated[bool, Flag("CITADEL_IN_CLUSTER", "Use the cluster that this pod runs in.")] = False

    def connect(self, *, patient: bool = True) -> AbstractAsyncContextManager["Api | None"]:
        """Connects to the cluster that was named. If none was, nothing is contacted and the client is None."""
        if self.kubeconfig and self.in_cluster:
            raise CitadelError("--kubeconfig and --in-cluster each name a cluster: give only one")
        if not self.kubeconfig and not self.in_cluster:
            return nullcontext()
        from citadel.kube.client import connect  # It is slow to import, and a folder does without it.

        return connect(self.kubeconfig, patient=patient)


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
