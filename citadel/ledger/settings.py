"""The settings of the ledger."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from citadel.flags import Flag
from citadel.ledger.location import Choice, parse_choice

LedgerOption = Annotated[
    Choice | None,
    Flag(
        "CITADEL_LEDGER",
        "The record of what was issued: a postgresql:// URL, sqlite:FILE or off. A folder state holds its own.",
        "URL",
        parse_choice,
    ),
]


@dataclass(frozen=True)
class LedgerSettings:
    """Where the CA records what it issues, and for how long."""

    ledger: LedgerOption = None
    ledger_retention: Annotated[
        timedelta, Flag("CITADEL_LEDGER_RETENTION", "How long the ledger keeps a certificate after it has expired.")
    ] = timedelta(days=30)
