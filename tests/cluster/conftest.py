"""One cluster serves the whole run, and each test file finds it empty."""

import shutil
import signal

import pytest

from tests.cluster import images, installing, istio
from tests.cluster.cluster import Cluster
from tests.cluster.guides import Reader
from tests.cluster.machine import DOWNLOADS, REPOSITORY, complaint, lacking
from tests.cluster.node import start_node
from tests.cluster.sandbox import open_sandbox


@pytest.fixture(scope="session", autouse=True)
def _machine():
    found = lacking()
    if not (DOWNLOADS / "done").exists():
        found.append("their downloads: run `make test-cluster`")
    if found:
        pytest.exit(complaint(found), returncode=1)
    # The sandbox would be cleaned up without this too, but only after pytest had returned.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def sandbox():
    logs = DOWNLOADS / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir()
    with open_sandbox(logs) as sandbox:
        start_node(sandbox)
        images.build_base(sandbox)
        installing.build_image(Reader(sandbox, REPOSITORY, sandbox.scratch / "builder", "localhost"))
        yield sandbox


@pytest.fixture(scope="module")
def cluster(sandbox):
    cluster = Cluster(sandbox)
    cluster.empty()
    return cluster


@pytest.fixture(scope="module")
def reader(sandbox, request):
    """Someone who follows this checkout's docs."""
    return Reader(sandbox, REPOSITORY, sandbox.scratch / request.path.stem, "localhost")


@pytest.fixture(scope="session")
def _istio_images(request):
    istio.require()
    istio.build_images(request.getfixturevalue("sandbox"))


@pytest.fixture(scope="module")
def istio_reader(_istio_images, reader):
    """A reader who also has Istio's images and charts."""
    istio.provide_charts(reader)
    return reader


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("The cluster", cluster.describe()))
    return report
