"""Prints for the operator. Text from certificates or callers is shown as text, never as markup or control codes."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta

from rich.console import Console
from rich.table import Table
from rich.text import Text

from citadel.durations import format_duration, format_time

console = Console(markup=False, highlight=False, emoji=False)


def plain(text: object, style: str = "") -> Text:
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text)), style)


def say(text: object = "", style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=format_time))


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result


def print_checks(checks: Iterable[tuple[str, Text, str, str]]) -> None:
    """Prints a table of checks, each a name, a verdict, a detail and a fix, which may be empty."""
    rows = table("Check", "Verdict", "Detail")
    for name, verdict, detail, fix in checks:
        rows.add_row(name, verdict, plain(detail))
        if fix:
            rows.add_row("", "", plain(f"Fix: {fix}", "bold"))
    console.print(rows)


def when(moment: datetime, now: datetime) -> str:
    """Returns the date, and how far off it is."""
    gap = abs(moment - now)
    if gap < timedelta(seconds=1):
        return f"{format_time(moment)} (now)"
    if gap >= timedelta(days=3):
        span = f"{gap.days} days"
    else:
        span = format_duration(gap if gap < timedelta(hours=1) else gap - timedelta(seconds=gap.seconds % 60))
    return f"{format_time(moment)} ({f'in {span}' if moment > now else f'{span} ago'})"
