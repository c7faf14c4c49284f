"""Where a ledger is. `str` of a location is safe to show: it holds no password."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from citadel.errors import CitadelError
from citadel.ledger.database import Database, PostgresUrl, checked

FILE_NAME = "ledger.sqlite"
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::[0-9]+)?"
_POSTGRES = re.compile(rf"postgres(?:ql)?://(?:[^@/?]*@)?(?P<server>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?[^@]*)?")


Location: TypeAlias = Path | PostgresUrl
Choice: TypeAlias = Location | Literal["off"]


def parse_choice(text: str) -> Choice:
    """Reads --ledger. Errors quote nothing, since any part of a mistyped URL may be the password."""
    text = text.strip()
    if text == "off":
        return "off"
    if match := re.fullmatch(r"sqlite:(?://)?(.+)", text):
        return Path(os.path.expanduser(match[1]))  # noqa: PTH111 (Path's own raises for an unknown user)
    if not text.startswith(("postgres://", "postgresql://")):
        raise CitadelError("that names no ledger: write postgresql://USER@HOST/DATABASE, sqlite:FILE or off")
    # libpq would take part of a mistyped password for the host, port or database, and quote it in its errors.
    if not (match := _POSTGRES.fullmatch(text)):
        raise CitadelError("the URL is malformed: check the host and port; in a password, @ is %40, / %2F and ? %3F")
    return PostgresUrl(match["server"], text)


def locate(choice: Choice | None, state: object) -> Location | None:
    """Unless told otherwise, a folder state has its ledger in that folder, and a Secret has none."""
    if choice is None:
        return state / FILE_NAME if isinstance(state, Path) else None
    return None if choice == "off" else choice


def connector(location: Location, *, writing: bool) -> Callable[[], Database]:
    """Returns a function that connects. A missing driver or a malformed URL fails here, as no retry can mend it."""
    if isinstance(location, Path):
        from citadel.ledger.sqlite import Sqlite

        return partial(checked, partial(Sqlite, location, writing), writing)
    from citadel.ledger.postgres import Postgres, connection_settings

    return partial(checked, partial(Postgres, str(location), connection_settings(location), writing), writing)
