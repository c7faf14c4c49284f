import os

import pytest

from tests.interop.mesh import Mesh


@pytest.fixture
def mesh(tmp_path):
    if os.geteuid():
        pytest.fail("these tests make network namespaces: run them as root, or unset CITADEL_TEST_ISTIOD and the rest")
    with Mesh(tmp_path) as running:
        yield running.open()
