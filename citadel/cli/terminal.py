"""Prints for the operator. Text from certificates or callers is shown as text, never as markup or control codes."""

import json
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from citadel.durations import format_time
from citadel.report.lines import Line

console = Console(markup=False, highlight=False, emoji=False)
_STYLES = {"plain": "", "key": "bold", "warning": "red"}


def plain(text: object, style: str = "") -> Text:
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text)), style)


def say(text: object = "", style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def tell(lines: Iterable[Line]) -> None:
    for line in lines:
        say(line.text, _STYLES[line.tone])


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
