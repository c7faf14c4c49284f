"""The package works as users install it: from a wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from citadel.cli.app import COMMANDS
from tests.testbed.process import REPOSITORY, Process, citadel, free_port

SERVER_LIBRARIES = {"aiohttp", "grpc", "kubernetes"}


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(REPOSITORY / "citadel", source / "citadel")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"citadel"}
    assert "citadel = citadel.cli.app:main" in next(installed.glob("*/entry_points.txt")).read_text()

    def python(*args):
        env = {**os.environ, "PYTHONPATH": str(installed)}
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=env, text=True)

    assert python("-c", "import citadel; print(citadel.__file__)").startswith(str(installed))
    usage = python("-m", "citadel", "--help")
    assert all(f" {command} " in usage for command in COMMANDS)
    ports = ["--listen", f"127.0.0.1:{free_port()}", "--monitoring", f"127.0.0.1:{free_port()}"]
    command = [sys.executable, "-m", "citadel", "dev", *ports]
    with Process(command, tmp_path / "log", {"PYTHONPATH": str(installed)}, cwd=tmp_path) as dev:
        dev.wait_until(lambda: "Citadel is running" in dev.output(), "the first certificate")


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("token shop/web", SERVER_LIBRARIES),
        ("root status", SERVER_LIBRARIES),
        ("agent", {f"citadel.{name}" for name in ("auth", "ca", "keys", "kube", "ledger", "server", "store", "trust")}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, command, unwanted):
    result = citadel(
        *command.split(), check=False, env={"CITADEL_STATE": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "citadel.cli.options" in imported
    assert not imported & unwanted


def test_the_pure_packages_read_no_clock_and_only_the_key_manager_parses_a_stored_key():
    def naming(pattern):
        sources = (REPOSITORY / "citadel").rglob("*.py")
        return {path.relative_to(REPOSITORY / "citadel") for path in sources if re.search(pattern, path.read_text())}

    assert {path.parts[0] for path in naming(r"utc_now|\.now\(")} & {"pki", "trust", "server"} == {"server"}
    # The publisher parses the key of istiod-tls, which is no CA's.
    assert set(map(str, naming(r"\bparse_key\("))) == {"pki/pem.py", "keys/manager.py", "publish/istiod.py"}
