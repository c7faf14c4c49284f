"""The steps of docs/guides/install.md."""

import re
from pathlib import Path

from tests.cluster import images
from tests.cluster.guides import commands, section

QUICK_VALUES = Path(__file__).parent / "manifests/quick-values.yaml"
_INSTALL = "Install Citadel, then Istio"


def build_image(reader):
    images.download_wheels(reader.source)
    reader.follow("install.md", "Build the image", cwd=reader.source)


def install_command(reader):
    """Returns the command that installs Citadel, with short lifetimes."""
    return f"{commands(section(reader.page('install.md'), _INSTALL))[0]} -f {QUICK_VALUES}"


def upgrade_command(reader):
    return install_command(reader).replace("helm install", "helm upgrade")


def ambient_commands(reader):
    """Returns every command that installs an ambient mesh, with the flags that the text says to add."""
    text = section(reader.page("install.md"), _INSTALL)
    flags = re.search(r"For ambient mode, add `(.+?)` to the first command and `(.+?)` to the third", text)
    assert flags, "install.md words the flags for ambient mode differently"
    _, second, third, *rest = commands(text)
    return [f"{install_command(reader)} {flags[1]}", second, f"{third} {flags[2]}", *rest]


def check_and_back_up(reader):
    """Returns the path of the backup."""
    reader.follow("install.md", "Check it, and back it up")
    return reader.folder / "citadel-backup.json"
