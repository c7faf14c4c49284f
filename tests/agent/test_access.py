"""Whoever --key-mode is meant to admit can really read the key, and nobody else can."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from citadel.agent.output import write_identity
from tests.agent.scripted_ca import Root

AGENT, SERVER, GROUP = 4001, 4002, 4003
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def folder():
    """Other users may not enter pytest's own folders."""
    umask = os.umask(0o077)
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
    os.umask(umask)


@contextmanager
def acting_as(user):
    os.setegid(user), os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(0)


def can_read(file, group):
    return subprocess.run(["cat", file], user=SERVER, group=group, extra_groups=[], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("user", "folder_mode"), [(0, 0o755), (0, 0o2755), (AGENT, 0o2755)])
def test_the_folders_group_can_read_the_key_after_every_renewal(folder, user, folder_mode):
    os.chown(folder, user, GROUP)
    folder.chmod(folder_mode)
    for identity in (Root().identity(), Root().identity()):
        with acting_as(user):
            write_identity(folder, identity, 0o640)
        assert [can_read(folder / "key.pem", group) for group in (GROUP, SERVER)] == [True, False]
    write_identity(folder, identity)
    assert [can_read(folder / name, GROUP) for name in ("key.pem", "cert-chain.pem")] == [False, True]


@pytest.mark.slow
def test_folders_that_the_agent_makes_shut_nobody_out_whatever_the_umask(folder):
    folder.chmod(0o755)
    write_identity(folder / "mesh/certs", Root().identity(), 0o644)
    assert can_read(folder / "mesh/certs/key.pem", SERVER)


@pytest.mark.slow
def test_the_group_is_passed_down_through_folders_that_the_agent_makes(folder):
    os.chown(folder, 0, GROUP)
    folder.chmod(0o755)
    write_identity(folder / "mesh/certs", Root().identity(), 0o640)
    assert [can_read(folder / "mesh/certs/key.pem", group) for group in (GROUP, SERVER)] == [True, False]


def test_an_agent_that_may_not_give_the_key_to_that_group_says_so(folder):
    os.chown(folder, AGENT, GROUP)
    identity = Root().identity()
    with capture_logs() as lines, acting_as(AGENT):
        write_identity(folder, identity, 0o640)
    assert [(line["event"], line["group"]) for line in lines] == [("group_not_admitted", GROUP)]
