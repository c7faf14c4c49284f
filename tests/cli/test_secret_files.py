"""Who can read the keys and tokens that commands write."""

import os
import stat
import subprocess

import pytest

from citadel.durations import utc_now
from tests.testbed.commands import run_here
from tests.testbed.process import CITADEL

NOBODY = 65534


@pytest.fixture
def state(world, tmp_path):
    world.now = utc_now()
    world.start()
    (folder := tmp_path / "state").mkdir()
    (folder / "state.json").write_bytes(world.document)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("command", ["root backup", "token vm/db"])
def test_a_file_on_standard_output_is_made_private(state, tmp_path, command):
    with (file := tmp_path / "secret").open("wb") as output:
        file.chmod(0o664)
        subprocess.run([*CITADEL, *command.split(), "--state", state], stdout=output, check=True, timeout=60)
    assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_size > 100) == (0o600, True)


def test_nothing_is_written_to_a_file_that_cannot_be_made_private(state, capfd, monkeypatch):
    def as_another_user(descriptor, mode):
        raise PermissionError(1, "Operation not permitted")

    os.fchmod(1, 0o666)
    monkeypatch.setattr(os, "fchmod", as_another_user)
    with pytest.raises(Exception, match="cannot be made private"):
        run_here("root", "backup", "--state", state)
    assert capfd.readouterr().out == ""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_only_the_states_own_files_go_to_their_folders_owner(state, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    for folder in (state, theirs):
        os.chown(folder, NOBODY, NOBODY)
    run_here("root", "backup", "--state", state, "--to", theirs / "backup.json")
    run_here("root", "export", "--state", state, "--to", theirs, "--yes")
    assert {path.name: path.stat().st_uid for path in state.iterdir()} == {
        "state.json": NOBODY,
        "record.json": NOBODY,
        "root-cert.pem": NOBODY,
    }
    assert {path.stat().st_uid for path in theirs.iterdir()} == {0}
