"""`citadel certs` is run in the CA's own pod, where its memory counts against the CA's."""

import subprocess
import sys

import pytest

from tests.testbed.ledger import entry, filled

pytestmark = pytest.mark.slow

ROWS = 20_000
# In a process of its own, and after the imports, so that only the command's own memory is counted.
MEASURE = """
import atexit, runpy, sys, tracemalloc
import citadel.cli.certs
from citadel.ledger.queries import find

def traced(*args):
    tracemalloc.start()
    return find(*args)

citadel.cli.certs.find = traced
atexit.register(lambda: print(tracemalloc.get_traced_memory()[1], file=sys.stderr))
runpy.run_module("citadel", run_name="__main__")
"""


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with filled(f"sqlite:{folder / 'ledger.sqlite'}", *map(entry, range(ROWS))):
        yield folder


def test_a_long_list_is_printed_without_being_held_in_memory(state):
    command = [sys.executable, "-c", MEASURE, "certs", "--state", state, "--limit", str(ROWS), "--output", "json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert result.stdout.count('"serial"') == ROWS
    assert 0 < int(result.stderr.split()[-1]) < len(result.stdout)
