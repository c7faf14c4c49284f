import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

from citadel.kube.client import connect
from citadel.kube.mirror import Mirror
from tests.testbed.process import until

SECOND = timedelta(seconds=1)


@asynccontextmanager
async def mirrored(cluster, namespace, proxy, **options):
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        mirror = Mirror(api, path, lambda item: item["metadata"]["name"], period=SECOND, **options)
        task = asyncio.create_task(mirror.run())
        try:
            await until(mirror.synced.is_set)
            yield mirror
        finally:
            task.cancel()


def delete(cluster, namespace, name):
    cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}")


async def test_it_lists_in_pages_and_then_follows_changes(cluster, namespace, proxy, monkeypatch):
    monkeypatch.setattr("citadel.kube.mirror._PAGE_SIZE", 2)
    for name in "abcde":
        cluster.create_account(namespace, name)
    changes = []
    async with mirrored(cluster, namespace, proxy, on_change=lambda *c: changes.append(c)) as mirror:
        assert sorted(mirror.items.values()) == list("abcde")
        assert proxy.count("GET", "limit=2") == 3
        delete(cluster, namespace, "a")
        cluster.create_account(namespace, "f")
        await until(lambda: len(changes) == 7)
    assert changes[5:] == [(f"{namespace}/a", "a", None), (f"{namespace}/f", None, "f")]


async def test_a_quiet_collection_stays_fresh_without_listing_again(cluster, namespace, proxy):
    async with mirrored(cluster, namespace, proxy) as mirror:
        await until(lambda: proxy.count("GET", "watch=true") >= 4 and mirror.age() < 2 * SECOND)
    assert proxy.count("GET", "limit=100") == 1


async def test_a_silent_watch_ages_and_is_replaced(cluster, namespace, proxy, monkeypatch):
    monkeypatch.setattr("citadel.kube.mirror.TIMEOUT", SECOND)
    async with mirrored(cluster, namespace, proxy) as mirror:
        proxy.hang(path="watch=true")
        cluster.create_account(namespace, "late")
        await until(lambda: mirror.problem)
        assert "timed out" in mirror.problem
        assert mirror.age() > 1.5 * SECOND
        assert not mirror.items
        proxy.heal()
        await until(lambda: mirror.items and not mirror.problem)


async def test_an_expired_watch_lists_again_and_drops_what_was_deleted(cluster, namespace, proxy):
    cluster.create_account(namespace, "old")
    async with mirrored(cluster, namespace, proxy) as mirror:
        proxy.fail(410, path="watch=true")
        proxy.break_connections()
        delete(cluster, namespace, "old")
        cluster.create_account(namespace, "new")
        await until(lambda: list(mirror.items.values()) == ["new"])


async def test_a_broken_watch_resumes_where_it_stopped(cluster, namespace, proxy):
    async with mirrored(cluster, namespace, proxy) as mirror:
        proxy.stop()
        cluster.create_account(namespace, "missed")
        await until(lambda: mirror.problem)
        proxy.start()
        await until(lambda: list(mirror.items.values()) == ["missed"])
    assert proxy.count("GET", "limit=100") == 1
