"""Prints a list: as a table that fits the terminal, or as CSV that is safe to open in a spreadsheet."""

import csv
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, islice

from rich.cells import cell_len, set_cell_size

from citadel.cli.terminal import console, plain
from citadel.durations import format_time

_MEASURED_ROWS = 1000
_GAP = "  "
# A spreadsheet runs a cell that begins with one of these signs. In many countries it also splits cells at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> bool:
    """Prints columns if they fit, and otherwise a few labelled lines for each row. Says whether there was any row."""
    cells = ([_text(cell) for cell in row] for row in rows)
    if not (first := list(islice(cells, _MEASURED_ROWS))):
        return False
    widths, room = [max(map(cell_len, column)) for column in zip(headings, *first, strict=True)], console.width
    if sum(widths) + len(_GAP) * (len(widths) - 1) <= room:
        for row in chain([[heading.upper() for heading in headings]], first, cells):
            print(_GAP.join(map(_padded, row, widths)).rstrip())
    else:
        for row in chain(first, cells):
            print(*_labelled(headings, row, room), sep="\n")
    return True


def print_csv(fields: Sequence[str], records: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(fields)
    writer.writerows([_FORMULA.sub("'", _text(record[field])) for field in fields] for record in records)


def _text(value: object) -> str:
    return format_time(value) if isinstance(value, datetime) else plain("" if value is None else value).plain


def _padded(cell: str, width: int) -> str:
    return set_cell_size(cell or "-", max(width, cell_len(cell)))


def _labelled(headings: Sequence[str], row: Sequence[str], room: int) -> Iterator[str]:
    """Lines break only at spaces, so that an identity or a serial can always be copied whole."""
    yield row[0]
    lines = [""]
    for part in (f"{heading}: {cell}" for heading, cell in zip(headings[1:], row[1:], strict=True) if cell):
        if lines[-1] and cell_len(lines[-1] + _GAP + part) > room:
            lines.append("")
        lines[-1] += _GAP + part
    for line in lines:
        yield from textwrap.wrap(line, room, subsequent_indent=2 * _GAP, break_long_words=False, break_on_hyphens=False)
