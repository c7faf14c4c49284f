"""The images that the tests make for themselves, as the sandbox reaches no registry."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.machine import DOWNLOADS

BUSYBOX = "localhost/busybox:1"
BASE = "localhost/base"


def build_busybox(sandbox):
    """Builds and loads the image that holds each pod's namespaces. It also has a web server and a client."""
    programs = [DOWNLOADS / "debian/bin/busybox", DOWNLOADS / "debian/usr/bin/tini-static"]
    dockerfile = """
        FROM scratch
        COPY busybox tini-static /bin/
        RUN ["/bin/busybox", "--install", "-s", "/bin"]
        ENTRYPOINT ["/bin/tini-static", "-g", "--"]
        CMD ["/bin/sleep", "inf"]
    """
    build(sandbox, BUSYBOX, dockerfile, programs)


def build_base(sandbox):
    """Builds the Dockerfile's BUILD_BASE, whose pip installs only from the downloaded wheels."""
    dockerfile = """
        FROM scratch
        COPY . /
        ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
    """
    file = sandbox.write("base.dockerfile", dockerfile)
    sandbox.run("docker", "build", "--tag", BASE, "--file", file, DOWNLOADS / "base")


def download_wheels(source):
    """Gets what the Dockerfile in `source` installs. It runs outside the sandbox, with this machine's settings."""
    pip = [DOWNLOADS / "python/bin/python3", "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    wanted = ["--requirement", source / "requirements/extras.txt", "setuptools"]
    subprocess.run([*pip, "--dest", DOWNLOADS / "wheels", *wanted], check=True, timeout=600)


def build(sandbox, name, dockerfile, files):
    """Builds an image from the given files, and loads it into the node."""
    with tempfile.TemporaryDirectory(dir=sandbox.scratch) as context:
        Path(context, "Dockerfile").write_text(dockerfile)
        for file in files:
            shutil.copy(file, context)
        sandbox.run("docker", "build", "--tag", name, context)
    sandbox.run("docker", "push", name)
