"""Runs the commands of a page in `docs/` in a folder, as its reader would."""

import os
import re
import subprocess
import sys
import textwrap

from tests.testbed.process import REPOSITORY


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
