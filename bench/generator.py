"""Builds and runs the load generator in bench/load."""

import json
import subprocess

from tests.testbed.process import REPOSITORY, tool


class LoadFailed(Exception):
    pass


def build_generator(folder):
    go = tool("go", "install it from https://go.dev/dl/")
    subprocess.run([go, "build", "-o", folder / "load", "."], cwd=REPOSITORY / "bench/load", check=True)
    return folder / "load"


def generate(program, server, callers_file, shape, requests, *flags):
    """The generator's summary. It gives up by itself after five minutes, or its `-timeout`."""
    command = [program, f"-address={server.address}", f"-root={server.root_file}", f"-callers={callers_file}"]
    done = subprocess.run(
        [*command, f"-shape={shape}", f"-requests={requests}", *flags], capture_output=True, text=True
    )
    if done.returncode:
        raise LoadFailed(done.stderr.strip())
    return json.loads(done.stdout)
