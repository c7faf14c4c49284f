import asyncio
import time
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from citadel.kube.client import connect
from citadel.kube.informer import Informer
from tests.testbed.faults import FaultProxy
from tests.testbed.process import until

SECOND = timedelta(seconds=1)


@asynccontextmanager
async def watched(cluster, namespace, proxy, period=SECOND, **options):
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        informer = Informer(api, path, lambda item: item["metadata"]["name"], period=period, **options)
        task = asyncio.create_task(informer.run())
        try:
            await until(informer.synced.is_set, timeout=20)
            yield informer
        finally:
            task.cancel()


def delete(cluster, namespace, name):
    cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}")


async def test_it_lists_in_pages_and_then_follows_changes(cluster, namespace, proxy, monkeypatch):
    monkeypatch.setattr("citadel.kube.informer._PAGE_SIZE", 2)
    for name in "abcde":
        cluster.create_account(namespace, name)
    changes = []
    async with watched(cluster, namespace, proxy, on_change=lambda *c: changes.append(c)) as informer:
        assert sorted(informer.items.values()) == list("abcde")
        assert proxy.count("GET", "limit=2") == 3
        delete(cluster, namespace, "a")
        cluster.create_account(namespace, "f")
        await until(lambda: len(changes) == 7)
    assert changes[5:] == [(f"{namespace}/a", "a", None), (f"{namespace}/f", None, "f")]


async def test_the_servers_bookmark_proves_a_quiet_collection_current_while_others_change(cluster, namespace, proxy):
    # The server sends a bookmark two seconds before a watch ends, so a shorter watch gets none.
    async with watched(cluster, namespace, proxy, period=4 * SECOND, fresh_for=3600 * SECOND) as informer:
        cluster.create_namespace()
        changed_at = time.monotonic()
        await until(lambda: time.monotonic() - informer.age().total_seconds() > changed_at, timeout=30)
    assert proxy.count("GET", "limit=100") == 1


def stand_still(proxy, *, listed, probed, bookmarked):
    """Plays a server whose cache is stuck."""
    proxy.answer({"metadata": {"resourceVersion": str(listed)}, "items": []}, path="limit=100")
    proxy.answer({"metadata": {"resourceVersion": str(probed)}, "items": []}, path="limit=1$")
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(bookmarked)}}}
    proxy.answer(bookmark, path="watch=true", after=0.6)


async def test_a_cluster_in_which_nothing_is_written_stays_fresh_without_listing_again(cluster, namespace, proxy):
    stand_still(proxy, listed=5, probed=5, bookmarked=5)
    async with watched(cluster, namespace, proxy) as informer:
        await until(lambda: proxy.count("GET", "watch=true") >= 7 and informer.age() < 2 * SECOND)
    assert proxy.count("GET", "limit=100") == 1


async def test_a_watch_that_ends_on_time_but_behind_proves_nothing_and_a_new_list_does(cluster, namespace, proxy):
    stand_still(proxy, listed=5, probed=9, bookmarked=6)
    async with watched(cluster, namespace, proxy) as informer:
        await until(lambda: informer.age() > 2.5 * SECOND, timeout=10)
        await until(lambda: proxy.count("GET", "limit=100") == 2 and informer.age() < 2 * SECOND, timeout=10)


@pytest.fixture
def five_accounts(cluster, namespace, monkeypatch):
    monkeypatch.setattr("citadel.kube.informer._PAGE_SIZE", 2)
    for name in "abcde":
        cluster.create_account(namespace, name)


@pytest.mark.usefixtures("five_accounts")
async def test_a_page_that_is_shed_is_asked_for_again_after_the_wait_that_the_server_names(cluster, namespace, proxy):
    proxy.fail(429, path="continue=", times=2, retry_after=1)
    started = time.monotonic()
    async with watched(cluster, namespace, proxy) as informer:
        assert time.monotonic() - started >= 2
        assert sorted(informer.items.values()) == list("abcde")
    assert proxy.count("GET", r"\?limit=2$") == 1


@pytest.mark.usefixtures("five_accounts")
@pytest.mark.parametrize("fault", [FaultProxy.truncate, lambda proxy, **where: proxy.fail(504, **where)])
async def test_pages_that_are_too_heavy_to_arrive_are_made_smaller(cluster, namespace, proxy, fault):
    fault(proxy, path="limit=2")
    async with watched(cluster, namespace, proxy) as informer:
        assert sorted(informer.items.values()) == list("abcde")


@pytest.mark.usefixtures("five_accounts")
async def test_a_list_that_expires_between_pages_takes_larger_ones(cluster, namespace, proxy):
    proxy.fail(410, path="continue=")
    async with watched(cluster, namespace, proxy) as informer:
        assert (sorted(informer.items.values()), informer.problem) == (list("abcde"), None)


async def test_a_list_that_keeps_expiring_is_reported(cluster, namespace, proxy):
    async with watched(cluster, namespace, proxy) as informer:
        proxy.fail(410, path="serviceaccounts")
        assert "keeps expiring" in await until(lambda: informer.problem, timeout=10)
        proxy.heal()
        await until(lambda: not informer.problem)


async def test_a_silent_watch_ages_and_is_replaced(cluster, namespace, proxy, monkeypatch):
    monkeypatch.setattr("citadel.kube.informer.TIMEOUT", SECOND)
    async with watched(cluster, namespace, proxy) as informer:
        proxy.hang(path="watch=true")
        cluster.create_account(namespace, "late")
        await until(lambda: informer.problem)
        assert "timed out" in informer.problem
        assert informer.age() > 1.5 * SECOND
        assert not informer.items
        proxy.heal()
        await until(lambda: informer.items and not informer.problem)


async def test_an_expired_watch_lists_again_and_drops_what_was_deleted(cluster, namespace, proxy):
    cluster.create_account(namespace, "old")
    async with watched(cluster, namespace, proxy) as informer:
        proxy.fail(410, path="watch=true")
        proxy.break_connections()
        delete(cluster, namespace, "old")
        cluster.create_account(namespace, "new")
        await until(lambda: list(informer.items.values()) == ["new"])


async def test_a_broken_watch_resumes_where_it_stopped(cluster, namespace, proxy):
    async with watched(cluster, namespace, proxy) as informer:
        proxy.stop()
        cluster.create_account(namespace, "missed")
        await until(lambda: informer.problem)
        proxy.start()
        await until(lambda: list(informer.items.values()) == ["missed"])
    assert proxy.count("GET", "limit=100") == 1
