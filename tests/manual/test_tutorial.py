"""The tutorial and the README's transcript, with Citadel installed as users install it, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.testbed.ca import Ca
from tests.testbed.guide import follow, shell, shows, steps
from tests.testbed.process import REPOSITORY, Process, free_port, wait_for

# pip takes the libraries that the tests have, so that it reaches no index. It reads "0" here as "do not isolate".
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1", "PIP_NO_BUILD_ISOLATION": "0"}


def git_url(source):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message=all"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def wheel(source):
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (built,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(built) as archive:
        assert {name.partition("/")[0].partition("-")[0] for name in archive.namelist()} == {"citadel"}
    return str(built)


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_tutorial_prints_what_it_says(tmp_path, package):
    source, folder, address = tmp_path / "source", tmp_path / "reader", f"localhost:{free_port()}"
    shutil.copytree(REPOSITORY / "citadel", source / "citadel", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    folder.mkdir()
    env = {"PYTHONPATH": sysconfig.get_path("purelib"), "SOURCE": package(source), **OFFLINE}
    install, (start, banner), (second_terminal, _), *rest = steps("tutorial.md", "Ten minutes with Citadel")
    shell(install[0].replace("python3", sys._base_executable), folder, env, install[1])
    shutil.rmtree(source)
    assert str(folder) in shell("venv/bin/python -c 'import citadel; print(citadel.__file__)'", folder, env)

    ports = {"CITADEL_LISTEN": address, "CITADEL_MONITORING": f"127.0.0.1:{free_port()}"}
    command = ["bash", "-c", f". venv/bin/activate; exec {start.replace('--ttl 1m', '--ttl 5s')}"]
    with Process(command, tmp_path / "dev.log", env | ports, cwd=folder) as dev:
        dev.wait_until(lambda: shows(dev.output(), banner), "the banner")
        assert dev.output().lstrip().startswith("Citadel is running")
        wait_for((folder / ".citadel/certs/cert-chain.pem").exists, "the agent's files")
        for block, shown in rest:
            if "-crl_check" in block:
                wait_for((folder / ".citadel/certs/ca-crl.pem").read_bytes, "the CRL")
            if "citadel revoke" in block:
                listed = f"{second_terminal}citadel certs --namespace shop"
                wait_for(lambda listed=listed: "sa/cart" in shell(listed, folder, env), "the ledger")
            shell(second_terminal + block.replace("localhost:15012", address), folder, env, shown)
        assert dev.stop() == 0


def test_the_readme_prints_what_it_says(tmp_path):
    _, (block, shown) = steps("../README.md", "Citadel")
    with Ca(tmp_path / ".citadel"):
        follow(block.removeprefix(".venv/bin/"), tmp_path, shown=shown)
