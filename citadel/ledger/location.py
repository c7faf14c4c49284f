"""Where a ledger is. `str` of a location is safe to show: it holds no password."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from citadel.errors import CitadelError

FILE_NAME = "ledger.sqlite"
_POSTGRES = re.compile(r"postgres(?:ql)?://(?:[^@/?]*@)?(?P<server>[^@?]*)(?:\?[^@]*)?")


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    server: str
    """The host, port and database."""
    url: str = field(repr=False)

    def __str__(self) -> str:
        return f"postgresql://{self.server}"


Location: TypeAlias = Path | PostgresUrl
Choice: TypeAlias = Location | Literal["off"]


def parse_choice(text: str) -> Choice:
    """Errors quote nothing, since any part of a mistyped URL may be the password."""
    text = text.strip()
    if text == "off":
        return "off"
    if match := re.fullmatch(r"sqlite:(?://)?(.+)", text):
        return Path(match[1]).expanduser()
    if not text.startswith(("postgres://", "postgresql://")):
        raise CitadelError("that names no ledger: write postgresql://USER@HOST/DATABASE, sqlite:FILE or off")
    # libpq would take the rest of such a password for the host or the database, and quote it in its errors.
    if not (match := _POSTGRES.fullmatch(text)):
        raise CitadelError("the URL is ambiguous: in a user name or password, write @ as %40, / as %2F and ? as %3F")
    return PostgresUrl(match["server"], text)


def locate(choice: Choice | None, state: object) -> Location | None:
    """Unless told otherwise, a folder state has its ledger in that folder, and a Secret has none."""
    if choice is None:
        return state / FILE_NAME if isinstance(state, Path) else None
    return None if choice == "off" else choice
