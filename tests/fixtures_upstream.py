"""Fixtures for tests against a real Vault, and against cert-manager's CRDs."""

import pytest

from tests.testbed.cert_manager import Issuer, install_crds
from tests.testbed.vault import Vault


@pytest.fixture(scope="session")
def vault(tmp_path_factory):
    """Shared by all tests: each makes its own mounts, and one that seals it unseals it again."""
    with Vault(tmp_path_factory.mktemp("vault")) as running:
        yield running


@pytest.fixture(scope="session")
def cert_manager_crds(cluster):
    install_crds(cluster)


@pytest.fixture
def cert_manager(cluster, cert_manager_crds, namespace):
    return Issuer(cluster, namespace)
