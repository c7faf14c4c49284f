import csv
import io

import pytest

from citadel.cli.lists import print_csv, print_table
from citadel.cli.terminal import console

ROW = "spiffe://cluster.local/ns/shop/sa/cart", "", "f" * 40, "a reason that goes on " * 5


@pytest.fixture
def columns(monkeypatch):
    return lambda count: monkeypatch.setattr(type(console), "width", count)


def test_rows_are_columns_where_they_fit(capsys, columns):
    columns(80)
    assert print_table(("name", "kind"), [("名前", None), ("longer", "x")])
    assert capsys.readouterr().out == "NAME    KIND\n名前    -\nlonger  x\n"


def test_rows_that_do_not_fit_are_labelled_and_no_value_is_cut(capsys, columns):
    columns(80)
    print_table(("identity", "pod", "serial", "reason"), [ROW])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert " ".join(lines).split() == [ROW[0], "serial:", ROW[2], "reason:", *ROW[3].split()]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((start + "1", f"'{start}1") for start in ("=", "+", "-", "@", " =", '"=', "\uff1d")),
        ("a;=1", "a;'=1"),
        ("\t=1", "\\t=1"),
        ("a\r\n=1", "a\\r\\n=1"),
        ('plain, "quoted" a=b ü', 'plain, "quoted" a=b ü'),
    ],
)
def test_no_cell_becomes_a_formula(capsys, text, written):
    print_csv(["reason"], [{"reason": text}])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out))) == [["reason"], [written]]
