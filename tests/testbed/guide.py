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
from itertools import pairwise
from pathlib import Path
from string import Template

from citadel.trust.codec import decode
from tests.testbed.process import CITADEL, REPOSITORY, Process, free_port

# Times, how far off they are, IDs and hashes differ in every run.
_VARYING = (
    r"\d{4}-\d\d-\d\d(T[\d:]+Z)?|\((now|in \d[\w ]*|\d[\w ]* ago)\)|\b[0-9a-f]{2}(:[0-9a-f]{2})+|\b[0-9a-f]{6,}\b"
)


def _fenced(page, heading):
    text = (REPOSITORY / "docs" / page).read_text()
    found = re.search(rf"^(#+) {re.escape(heading)}$", text, re.MULTILINE)
    assert found, f"{page} has no heading {heading!r}"
    text = text[found.end() :]
    if len(found[1]) > 1:
        text = re.split(rf"^#{{2,{len(found[1])}}} ", text, maxsplit=1, flags=re.MULTILINE)[0]
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(block)) for language, block in fenced]


def blocks(page, heading, language="sh"):
    """The fenced blocks under a heading, up to the next one of its level or above."""
    found = [block for kind, block in _fenced(page, heading) if kind == language]
    assert found, f"{page} has no {language} block under {heading!r}"
    return found


def steps(page, heading):
    """Each shell block under a heading, with the text block that follows it, if there is one."""
    pairs = pairwise([*_fenced(page, heading), ("", "")])
    found = [(block, shown if then == "text" else "") for (kind, block), (then, shown) in pairs if kind == "sh"]
    assert found, f"{page} has no commands under {heading!r}"
    return found


def shows(printed, shown):
    """Whether each line of a transcript was printed, in that order. An ellipsis stands for any text."""

    def level(text):
        return " ".join(re.sub(_VARYING, "#", text).split())

    return bool(re.search(".*?".join(re.escape(level(part)) for part in re.split("[\n…]", shown)), level(printed)))


def follow(block, folder, env=None, shown=""):
    """Returns what the block prints. It fails unless each command succeeds, and it answers yes when asked."""
    script = f'citadel() {{ "{sys.executable}" -m citadel "$@"; }}\n{block}'
    return shell(script, folder, {"PYTHONPATH": str(REPOSITORY), **(env or {})}, shown)


def shell(script, folder, env, shown=""):
    command, env = ["bash", "-euo", "pipefail", "-c", script], {**os.environ, "COLUMNS": "200", **env}
    result = subprocess.run(command, cwd=folder, env=env, input="y\n" * 9, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, script + result.stdout + result.stderr
    assert shows(result.stdout + result.stderr, shown), f"{shown}\nis not in\n{result.stdout}{result.stderr}"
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
