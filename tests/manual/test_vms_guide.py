"""docs/guides/vms.md, and the systemd unit that it offers."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testbed.ca import Ca, refusal_of
from tests.testbed.guide import follow, steps
from tests.testbed.process import CITADEL, REPOSITORY, Process, free_port, tool, wait_for

PAGE = "guides/vms.md"
UNIT = REPOSITORY / "examples/systemd/citadel-agent.service"
SERVE, MAKE_TOKEN, START_AGENT, CHECK = steps(PAGE, "Joining")


class GuideCa(Ca):
    """The guide's CA, on loopback."""

    def __init__(self, folder):
        super().__init__(folder)
        self._ports = {"15012": self.address, "15013": f"127.0.0.1:{free_port()}"}
        self.flags = shlex.split(self.moved(SERVE[0]))[2:]

    def moved(self, text):
        """An agent still checks that the certificate has the name in the guide."""
        text = text.replace("--ca-addr", "--ca-server-name ca.example.com --ca-addr").replace("\\\n", "")
        return re.sub(r"[\w.]+:(1501[23])", lambda found: self._ports[found[1]], text)

    def follow(self, step, folder, **env):
        return follow(step[0], folder, {"CITADEL_STATE": str(self.state), **env}, step[1])

    def renewals(self):
        return sum(line["method"] == "client-certificate" for line in self.events("issued"))


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with GuideCa(tmp_path_factory.mktemp("ca")) as running:
        yield running


def run_until_renewed(ca, command, folder):
    before, (_, *arguments) = ca.renewals(), shlex.split(ca.moved(command))
    with Process([*CITADEL, *arguments], folder / "agent.log", {"SECRET_TTL": "3s"}, cwd=folder) as agent:
        agent.wait_until(lambda: ca.renewals() > before, "a renewal by certificate")


def test_a_vm_joins_and_renews(ca, tmp_path):
    ca.follow(MAKE_TOKEN, tmp_path)
    run_until_renewed(ca, START_AGENT[0], tmp_path)
    ca.follow(CHECK, tmp_path)


def test_a_token_that_is_withdrawn_gets_nothing(ca, tmp_path):
    ca.follow(MAKE_TOKEN, tmp_path)
    find, withdraw = steps(PAGE, "Withdrawing a token")
    ca.follow(withdraw, tmp_path, ID=re.findall(r"join token (\S+)", ca.follow(find, tmp_path))[-1])
    wait_for(lambda: any("is withdrawn" in line["what"] for line in ca.events("action")), "the replica to read it")
    refusal_of(lambda: ca.sign((tmp_path / "token").read_text().strip()))
    assert ca.events("refused")[-1]["reason"] == "join_token_withdrawn"


def test_systemd_accepts_the_unit_and_its_command_gives_the_group_the_key(ca, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm")
    unit = UNIT.read_text().replace("/usr/local/bin", str(Path(sys.executable).parent))
    (folder / UNIT.name).write_text(unit)
    verify = [tool("systemd-analyze", "on Debian, install `systemd`"), "verify", "--man=no", folder / UNIT.name]
    verdict = subprocess.run(verify, capture_output=True, text=True, timeout=60)
    assert (verdict.returncode, UNIT.name in verdict.stderr) == (0, False), verdict.stderr

    ca.follow(MAKE_TOKEN, folder)
    command = re.search(r"^ExecStart=(.*)", unit.replace("\\\n", ""), re.MULTILINE)[1]
    for path, moved in {" /etc/citadel": " .", " /run/citadel": " .", " /var/lib/citadel": " certs"}.items():
        command = command.replace(path, moved)
    run_until_renewed(ca, command, folder)
    assert (folder / "certs/key.pem").stat().st_mode & 0o777 == 0o640
