"""What each command imports, and what the pure packages may name."""

import re

import pytest

from tests.testbed.process import REPOSITORY, citadel

pytestmark = pytest.mark.slow

SERVER_LIBRARIES = {"aiohttp", "grpc", "kubernetes"}


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("token shop/web", SERVER_LIBRARIES),
        ("root status", SERVER_LIBRARIES),
        ("agent", {f"citadel.{name}" for name in ("auth", "ca", "keys", "kube", "ledger", "server", "store", "trust")}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, command, unwanted):
    result = citadel(
        *command.split(), check=False, env={"CITADEL_STATE": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "citadel.cli.options" in imported
    assert not imported & unwanted


def test_the_pure_packages_read_no_clock_and_only_the_key_manager_parses_a_stored_key():
    def naming(pattern):
        sources = (REPOSITORY / "citadel").rglob("*.py")
        return {path.relative_to(REPOSITORY / "citadel") for path in sources if re.search(pattern, path.read_text())}

    assert {path.parts[0] for path in naming(r"utc_now|\.now\(")} & {"pki", "trust", "server"} == {"server"}
    # The publisher parses the key of istiod-tls, which is no CA's.
    assert set(map(str, naming(r"\bparse_key\("))) == {"pki/pem.py", "keys/manager.py", "publish/istiod.py"}
