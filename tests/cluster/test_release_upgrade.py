"""The release's image and chart are upgraded to this checkout's, and rolled back."""

import pytest

from tests.cluster import installing
from tests.cluster.cluster import SYSTEM
from tests.cluster.guides import Reader
from tests.cluster.machine import RELEASE, REPOSITORY
from tests.cluster.stream import signing_calls
from tests.testbed.process import wait_for


@pytest.fixture(scope="module")
def release_reader(sandbox):
    """Someone who follows the release's docs, and has built its image."""
    source = sandbox.scratch / "release"
    source.mkdir(exist_ok=True)
    # The checkout may belong to whoever called sudo.
    git = ("git", "-c", "safe.directory=*", "-C", REPOSITORY)
    sandbox.run(*git, "archive", f"--output={source}.tar", RELEASE)
    sandbox.run("tar", "--extract", f"--file={source}.tar", cwd=source)
    reader = Reader(sandbox, source, sandbox.scratch / "release-reader", "localhost/release")
    installing.build_image(reader)
    return reader


def test_no_call_fails_in_an_upgrade_and_a_rollback_during_a_rotation(cluster, reader, release_reader):
    release_reader.run(installing.install_command(release_reader))
    released, stream = cluster.image(), signing_calls(cluster)
    roots = stream.advance()["roots"]

    # The harder case: the new chart gets the release's defaults, and none of its own.
    reader.run(f"{installing.upgrade_command(reader)} --reuse-values")
    cluster.settle()
    assert cluster.image() != released
    assert stream.advance()["roots"] == roots
    installing.check_and_back_up(reader)
    assert "ca.maxTTL" in cluster.citadel("doctor", "--output=json")
    assert f"citadel-in-{SYSTEM}" in cluster.names("validatingadmissionpolicybindings")

    cluster.citadel("root", "rotate", "--yes")
    reader.run(f"helm rollback citadel -n {SYSTEM} --wait")
    cluster.settle()
    assert cluster.image() == released
    wait_for(lambda: set(stream.advance()["roots"]).isdisjoint(roots), "the old root to leave", timeout=180)
    installing.check_and_back_up(release_reader)
    assert stream.failures() == []
