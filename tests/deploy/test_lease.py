"""Leader election against a real API server, with its times shortened."""

import pytest

from citadel.kube import lease
from citadel.kube.client import connect
from citadel.tasks import background
from tests.testbed.process import until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(lease, "_DURATION_SECONDS", 2)
    monkeypatch.setattr(lease, "_HOLD_SECONDS", 1)
    monkeypatch.setattr(lease, "_ROUND_SECONDS", 0.1)


async def test_a_leader_that_falls_silent_stands_down_before_another_takes_over(cluster, namespace):
    async with connect(cluster.kubeconfig()) as api:
        first, second = (lease.Lease(api, namespace, "publisher") for _ in range(2))
        async with background(first.run()):
            await until(lambda: first.held)
        async with background(second.run()):
            await until(lambda: second.held)
            assert not first.held


async def test_a_released_lease_is_taken_without_waiting_for_it_to_expire(cluster, namespace, monkeypatch):
    monkeypatch.setattr(lease, "_DURATION_SECONDS", 3600)
    monkeypatch.setattr(lease, "_HOLD_SECONDS", 3000)
    async with connect(cluster.kubeconfig()) as api:
        first, second = (lease.Lease(api, namespace, "publisher") for _ in range(2))
        async with background(first.run()):
            await until(lambda: first.held)
        async with background(second.run()):
            await first.release()
            await until(lambda: second.held)
            assert not first.held


async def test_a_lease_that_cannot_be_made_is_reported(cluster):
    async with connect(cluster.kubeconfig()) as api:
        candidate = lease.Lease(api, "no-such-namespace", "publisher")
        async with background(candidate.run()):
            assert '"no-such-namespace" not found' in await until(lambda: candidate.problem)
        assert not candidate.held
