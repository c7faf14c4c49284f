"""The values that `citadel certs` and `citadel deny` take, in the forms that operators paste them in."""

import re
from datetime import UTC, datetime, timedelta

from citadel.durations import parse_duration, utc_now
from citadel.errors import CitadelError
from citadel.pki.spiffe import SpiffeId


def parse_identity(text: str) -> str:
    return str(SpiffeId.parse(text))


def parse_namespace(text: str) -> str:
    return SpiffeId("any", text, "any").namespace


def parse_node(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text):
        raise CitadelError(f"{text[:300]!r} is not a node's name: write it as `kubectl get nodes` does")
    return text


def parse_serial(text: str) -> str:
    return _hex(text.strip().removeprefix("serial="), "a serial number").lstrip("0") or "0"


def parse_fingerprint(text: str) -> str:
    return _hex(text.strip().strip("[]"), "the start of a SHA-256, as `citadel root status` prints it,")


def parse_past(text: str) -> datetime:
    """A time, or how long ago."""
    moment = _time_or_duration(text)
    return utc_now() - moment if isinstance(moment, timedelta) else moment


def parse_future(text: str) -> datetime:
    """A time, or how long from now."""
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
            f"{text[:300]!r} is neither a time nor a duration: write it like 2030-01-31T14:00:00Z, 90m or 48h"
        ) from None
