"""What commands put on standard output, and what they do if it cannot be written."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from tests.testbed.ca import Ca
from tests.testbed.process import CITADEL


@pytest.fixture(scope="module")
def where(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("ca")) as ca:
        return ca.where


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        yield pipe


OUTPUTS = {"No space left on device": partial(open, "/dev/full", "wb"), "Broken pipe": closed_pipe}


@pytest.mark.parametrize("cause", OUTPUTS)
@pytest.mark.parametrize("command", ["root backup", "root bundle", "root status", "token shop/web", "certs --help"])
def test_output_that_cannot_be_written_is_a_failure_with_one_message(where, command, cause):
    with OUTPUTS[cause]() as output:
        arguments = [*CITADEL, *command.split(), *where]
        result = subprocess.run(arguments, stdout=output, stderr=subprocess.PIPE, text=True, timeout=60)
    (message,) = result.stderr.splitlines()
    assert message.startswith(f"error: cannot write the output, so it is incomplete: {cause}")
    assert result.returncode == 1


LOGS_WHILE_LOADING = """
import structlog
from citadel.cli.app import main
from citadel.store.folder import FolderStore
read = FolderStore.read
FolderStore.read = lambda store: structlog.get_logger().warning("slow") or read(store)
main()
"""


def test_a_commands_log_lines_go_to_standard_error(where):
    arguments = [sys.executable, "-c", LOGS_WHILE_LOADING, "root", "status", "--output", "json", *where]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=True)
    assert json.loads(result.stdout)["phase"] == "steady"
    assert json.loads(result.stderr)["event"] == "slow"
