import itertools
import os
import shutil
import stat
import sys

import pytest

from citadel.agent import output
from citadel.agent.output import read_identity, run_command, write_identity
from citadel.durations import utc_now
from citadel.errors import CitadelError
from tests.agent.clients import renew, until
from tests.agent.scripted_ca import Root


def test_files_have_istios_names_a_private_key_and_no_pile_of_old_sets(tmp_path):
    (tmp_path / "root-cert.pem").write_text("placed here to reach the CA")
    for _ in range(4):
        identity = Root().identity()
        write_identity(tmp_path, identity)
        assert read_identity(tmp_path, utc_now()) == identity
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.pem")}
    assert modes == {"key.pem": 0o600, "cert-chain.pem": 0o644, "root-cert.pem": 0o644}
    assert len(list(tmp_path.glob("..set-*"))) == 2


def test_a_copy_that_followed_the_links_can_be_written_to(tmp_path):
    write_identity(tmp_path / "first", Root().identity())
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    for _ in range(2):
        write_identity(copy, identity := Root().identity())
        assert read_identity(copy, utc_now()) == identity
    assert len(list(copy.glob("..set-*"))) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write for another user")
def test_what_root_writes_belongs_to_the_folders_owner(tmp_path):
    os.chown(tmp_path, 1337, 1337)
    write_identity(tmp_path, Root().identity())
    assert {path.stat().st_uid for path in tmp_path.iterdir()} == {1337}


def test_key_and_chain_match_wherever_a_write_fails(tmp_path, monkeypatch):
    old, new = Root().identity(), Root().identity()
    for failing in itertools.count():
        write_identity(tmp_path, old)
        calls = itertools.count()

        def faulty(real, failing=failing, calls=calls):
            def call(*args):
                if next(calls) == failing:
                    raise OSError(28, "No space left on device")
                return real(*args)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", faulty(os.fsync))
            patch.setattr(os, "replace", faulty(os.replace))
            patch.setattr(os, "rename", faulty(os.rename))
            try:
                write_identity(tmp_path, new)
                break
            except CitadelError:
                assert read_identity(tmp_path, utc_now()) in (old, new)
    assert failing > 9
    assert read_identity(tmp_path, utc_now()) == new


@pytest.mark.slow
async def test_the_command_runs_after_each_change_and_sees_the_new_files(start, tmp_path):
    out, seen = tmp_path / "out", tmp_path / "seen"
    agent = await start(output_certs=out, key_mode=0o640, on_change=f"cat {out}/cert-chain.pem >> {seen}")
    for count in (1, 2):
        await until(lambda count=count: seen.exists() and seen.read_text().count("END") == count)
        assert seen.read_text().endswith((out / "cert-chain.pem").read_text())
        assert stat.S_IMODE((out / "key.pem").stat().st_mode) == 0o640
        await renew(agent)


@pytest.mark.slow
async def test_a_failed_write_or_command_is_retried_and_delays_no_renewal(start, tmp_path, logs):
    out, allow, done = tmp_path / "out", tmp_path / "allow", tmp_path / "done"
    out.write_text("in the way")
    agent = await start(output_certs=out, on_change=f"cat {allow} && touch {done}")
    await renew(agent)
    await until(lambda: logs("output_failed"))
    assert (agent.renewer.successes, agent.unready()) == (2, "--output-certs does not hold a valid certificate yet")
    out.unlink()
    await until(lambda: "exited with 1" in logs("output_failed")[-1]["cause"])
    allow.touch()
    await until(done.exists)
    assert read_identity(out, utc_now()) == agent.catalog.identity


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda out: shutil.rmtree(out.rename(out.with_name("gone"))),
        lambda out: (out / "key.pem").unlink(),
        lambda out: (out / "root-cert.pem").write_text(""),
    ],
    ids=["no folder", "no key", "empty roots"],
)
async def test_lost_files_come_back_without_a_renewal(start, tmp_path, damage):
    out, runs = tmp_path / "out", tmp_path / "runs"
    agent = await start(output_certs=out, on_change=f"echo run >> {runs}")
    await until(runs.exists)
    damage(out)
    await until(lambda: runs.read_text().count("run") == 2)
    assert (read_identity(out, utc_now()), agent.renewer.successes) == (agent.catalog.identity, 1)


@pytest.mark.slow
async def test_a_command_that_hangs_is_killed(tmp_path):
    with pytest.raises(CitadelError, match="killed after"):
        await run_command("sleep 600; sleep 600", tmp_path, seconds=0.2)


def test_a_rotation_interns_no_new_name(tmp_path, monkeypatch):
    identity, names, intern = Root().identity(), set(), sys.intern
    monkeypatch.setattr(sys, "intern", lambda name: names.add(name) or intern(name))
    for _ in range(2):
        write_identity(tmp_path, identity)
    before = set(names)
    write_identity(tmp_path, identity)
    assert names == before


def test_a_set_that_is_swapped_while_it_is_read_is_read_whole(tmp_path, monkeypatch):
    old, new, read_file = Root().identity(), Root().identity(), output.read_file
    write_identity(tmp_path, old)

    def read_then_swap(path):
        data = read_file(path)
        monkeypatch.undo()
        write_identity(tmp_path, new)
        return data

    monkeypatch.setattr(output, "read_file", read_then_swap)
    assert read_identity(tmp_path, utc_now()) == new
