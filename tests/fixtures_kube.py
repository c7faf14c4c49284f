"""Fixtures for tests against a real API server."""

import pytest

from tests.testbed.faults import FaultProxy
from tests.testbed.kube import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Shared by all tests: never stop it. Inject faults with `proxy`, or start your own."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def namespace(cluster):
    return cluster.create_namespace()


@pytest.fixture
def proxy(cluster):
    """A fault proxy in front of `cluster`; reach it with `cluster.kubeconfig(proxy=proxy)`."""
    with FaultProxy(cluster) as running:
        yield running
