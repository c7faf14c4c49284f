"""SIGHUP, as logrotate sends it."""

import signal
from pathlib import Path

from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.process import CITADEL, Process, free_port


def hang_up_while_it_starts(process):
    """Loading gRPC comes long before there is an event loop."""
    maps = Path(f"/proc/{process.popen.pid}/maps")
    process.wait_until(lambda: "cygrpc" in maps.read_text(), "it to load gRPC")
    process.popen.send_signal(signal.SIGHUP)


def test_the_ca_and_the_agent_log_a_hangup_and_go_on_even_while_they_start(tmp_path):
    with Ca(tmp_path, wait=False) as ca:
        hang_up_while_it_starts(ca.process)
        ca.wait_ready()
        token = ca.token()
        with Agent.of(ca, "demo/web", token=token) as agent:
            hang_up_while_it_starts(agent)
            for process in ca.process, agent.ready():
                process.wait_until(lambda process=process: process.events("hangup"), "the first line")
                process.popen.send_signal(signal.SIGHUP)
                process.wait_until(lambda process=process: process.events("hangup")[1:], "the second line")
            assert (len(ca.sign(token)), len(agent.chain())) == (2, 1)
            assert (agent.stop(), ca.process.stop()) == (0, 0)


def test_a_log_file_is_opened_again_and_the_old_one_stays_in_use_if_that_fails(tmp_path):
    ports = "--listen", f"127.0.0.1:{free_port()}", "--monitoring", f"127.0.0.1:{free_port()}"
    log, rotated = tmp_path / ".citadel/citadel.log", tmp_path / "rotated.log"
    with Process([*CITADEL, "dev", *ports], tmp_path / "output", cwd=tmp_path) as dev:
        dev.wait_until(lambda: "Citadel is running" in dev.output(), "the welcome")
        log.rename(rotated)
        log.mkdir()
        dev.popen.send_signal(signal.SIGHUP)
        dev.wait_until(lambda: "cannot write the log" in rotated.read_text(), "the failure")
        log.rmdir()
        dev.popen.send_signal(signal.SIGHUP)
        dev.wait_until(lambda: log.exists() and "hangup" in log.read_text(), "a line in a new file")
        assert (log.stat().st_mode & 0o777, dev.stop()) == (0o600, 0)
