"""Runs the commands of a page in `docs/` in a folder, as its reader would."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from string import Template

from citadel.trust.codec import decode
from tests.testbed.process import CITADEL, REPOSITORY, Process, free_port


def blocks(page, heading, language="sh"):
    """The fenced blocks under a heading, up to the next one of its level or above."""
    text = (REPOSITORY / "docs" / page).read_text()
    found = re.search(rf"^(#+) {re.escape(heading)}$", text, re.MULTILINE)
    assert found, f"{page} has no heading {heading!r}"
    section = re.split(rf"^#{{2,{len(found[1])}}} ", text[found.end() :], maxsplit=1, flags=re.MULTILINE)[0]
    fenced = re.findall(rf"^ *```{language}\n(.*?)^ *```", section, re.MULTILINE | re.DOTALL)
    assert fenced, f"{page} has no {language} block under {heading!r}"
    return [textwrap.dedent(block) for block in fenced]


def follow(block, folder, env=None):
    """Returns what the block prints, and fails unless each of its commands succeeds."""
    script = f'citadel() {{ "{sys.executable}" -m citadel "$@"; }}\n{block}'
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "COLUMNS": "200", **(env or {})}
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, block + result.stdout + result.stderr
    return result.stdout


class Reader(ExitStack):
    """Follows a guide in a folder of its own, on free ports. `env` is set for every command."""

    def __init__(self, page, env):
        super().__init__()
        self.page, self.env = page, {"PYTHONPATH": str(REPOSITORY), **env}
        # pytest's folders are too deep for a Unix socket.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="guide")))
        self.ports = defaultdict(free_port)

    def blocks(self, heading, language="sh"):
        found = blocks(self.page, heading, language)
        return [re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(self.ports[port[0]]), block) for block in found]

    def run(self, heading, index=0):
        return follow(self.blocks(heading)[index], self.folder, self.env)

    def refused(self, heading, index=0):
        """Returns both outputs of a block whose last command must fail."""
        return follow(f"exec 2>&1\n{self.blocks(heading)[index].rstrip()} && exit 1\ntrue", self.folder, self.env)

    def start(self, heading, event):
        """Starts each command of the last block, and waits until each has logged the event."""
        block = Template(self.blocks(heading)[-1]).substitute(self.env)
        commands = map(shlex.split, block.replace("\\\n", "").splitlines())
        started = [
            self.enter_context(Process([*CITADEL, *args], self.folder / f"{args[0]}-{n}.log", self.env, self.folder))
            for n, (_, *args) in enumerate(commands)
        ]
        for process in started:
            process.wait_until(lambda process=process: process.events(event), event)
        return started

    def state(self, name):
        return decode((self.folder / name / "state.json").read_bytes(), name)
