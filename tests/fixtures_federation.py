import subprocess

import pytest

from tests.testbed.process import REPOSITORY, tool


@pytest.fixture(scope="session")
def go_partner(tmp_path_factory):
    """The program in tests/go-spiffe/federation."""
    go, program = tool("go", "install it from https://go.dev/dl/"), tmp_path_factory.mktemp("go") / "partner"
    subprocess.run([go, "build", "-o", program, "./federation"], cwd=REPOSITORY / "tests/go-spiffe", check=True)
    return program
