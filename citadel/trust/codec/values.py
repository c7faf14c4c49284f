"""The plain values that a stored state is made of, each checked as it is read."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, TypeVar

from cryptography import x509

from citadel.pki.certificates import certificates_pem
from citadel.pki.paths import Certificates
from citadel.pki.pem import parse_certificates

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Inconsistent(ValueError):
    """A stored value is wrong. The message quotes nothing from the document."""


def if_set(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def pem_of(certificates: Iterable[x509.Certificate]) -> str:
    return certificates_pem(certificates).decode()


def as_certificates(text: Any) -> Certificates:
    return parse_certificates("certificates", text.encode()) if as_text(text) else ()


def as_time(text: Any) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise Inconsistent("a time has no zone")
    return moment


def as_text(value: Any) -> str:
    return typed(str, value)


def typed(kind: type[_Out], value: Any) -> _Out:
    if not isinstance(value, kind):
        raise Inconsistent(f"a {kind.__name__} is of another type")
    return value


def each_of(convert: Callable[[Any], _Out], values: Any) -> tuple[_Out, ...]:
    return tuple(map(convert, typed(list, values)))


def maybe(convert: Callable[[_In], _Out], value: _In | None) -> _Out | None:
    return None if value is None else convert(value)
