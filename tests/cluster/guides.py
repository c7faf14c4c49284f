"""Reads commands from the docs and runs them as a reader would, so that a wrong guide fails a test."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from tests.cluster.sandbox import Sandbox


def section(page, *headings):
    """Returns the text under a heading, up to the next one. Earlier `headings` say where to start looking."""
    text = page.read_text()
    for heading in headings:
        found = re.search(rf"^#+ (\d\. )?{re.escape(heading)}$", text, re.MULTILINE)
        assert found, f"{page.name} has no heading {heading!r}"
        text = text[found.end() :]
    return re.split(r"^##+ ", text, maxsplit=1, flags=re.MULTILINE)[0]


def subheadings(page, heading):
    """Returns the headings of the steps under a second-level heading, in order."""
    chapter = page.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^### (.+)", chapter, re.MULTILINE)


def commands(text):
    """Returns each command in the text's shell blocks."""
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return "".join(map(textwrap.dedent, blocks)).replace("\\\n", "").splitlines()


@dataclass
class Reader:
    """Someone at a shell in `folder`, which has the charts of `source`, and whose images go to `registry`."""

    sandbox: Sandbox
    source: Path
    folder: Path
    registry: str
    variables: dict = field(default_factory=dict)
    definitions: list = field(default_factory=list)

    def __post_init__(self):
        shutil.copytree(self.source / "charts", self.folder / "charts", dirs_exist_ok=True)

    def page(self, name):
        (page,) = (self.source / "docs").rglob(name)
        return page

    def run(self, command, cwd=None):
        """Returns what the command prints, and fails unless it succeeds."""
        script = "\n".join([*self.definitions, command])
        env = {"REGISTRY": self.registry, **self.variables}
        print(f"$ {command}")
        return self.sandbox.run("bash", "-euo", "pipefail", "-c", script, cwd=cwd or self.folder, env=env, timeout=600)

    def follow(self, page, *headings, cwd=None):
        """Runs every command under a heading."""
        return [self.run(command, cwd) for command in commands(section(self.page(page), *headings))]
