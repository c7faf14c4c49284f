"""Tokens that need the API server, under load and faults."""

import asyncio
import time
from collections import Counter
from datetime import timedelta

import pytest

from citadel.auth.join import mint_join_token
from citadel.auth.settings import TokenCheck
from citadel.durations import utc_now
from citadel.errors import Unavailable
from citadel.pki.spiffe import SpiffeId
from tests.testbed.gate import JOIN_KEY, least_kubeconfig, open_gate, resign, watching
from tests.testbed.kube import ec_key
from tests.testbed.process import until

REVIEW = {"method": "POST", "path": "tokenreviews"}


def reviewing(cluster, proxy, **settings):
    return open_gate(least_kubeconfig(cluster, watches=(), proxy=proxy), token_check=TokenCheck.REVIEW, **settings)


@pytest.fixture
def token(cluster, namespace):
    return cluster.pod_token(namespace, "p", node="n")


async def test_review_mode_needs_no_other_permission_and_merges_equal_tokens(cluster, proxy, token):
    async with reviewing(cluster, proxy) as gate:
        grants = await asyncio.gather(*(gate.admit(token) for _ in range(50)))
        assert gate.metric("citadel_token_reviews_total", result="accepted") == 1
    assert {(grant.method, grant.pod, grant.node) for grant in grants} == {("token-review", "p", "n")}
    assert proxy.count(**REVIEW) == 1


async def test_a_crowd_behind_slow_reviews_is_bounded_and_told_to_retry(cluster, namespace, proxy, token):
    cluster.ensure(f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": "s"}})
    needs_review = cluster.token(namespace, "default", bound=("Secret", "s"))
    crowd = [resign(needs_review, cluster.keys[0], jti=str(number)) for number in range(600)]
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        proxy.hang(**REVIEW)
        asking = [asyncio.create_task(gate.verdict(each)) for each in crowd]
        await until(lambda: proxy.count(**REVIEW) >= 16)
        assert Counter(task.result() for task in asking if task.done()) == {"auth_overloaded": 600 - 128}
        assert proxy.count(**REVIEW) == 16
        assert (await gate.verdict(token), gate.authenticator.unready()) == ("token", None)
        proxy.heal()
        assert set(await asyncio.gather(*asking)) - {"auth_unavailable"} == {"auth_overloaded", "token-review"}


@pytest.mark.parametrize("status", [429, 503, 403, None])
async def test_a_failed_review_is_retryable_and_not_remembered(cluster, proxy, token, status, monkeypatch):
    async with reviewing(cluster, proxy) as gate:
        with monkeypatch.context() as patch:
            if status:
                proxy.fail(status, **REVIEW)
            else:
                patch.setattr("citadel.auth.bulkhead.DEADLINE_SECONDS", 0.01)
                proxy.hang(**REVIEW)
            assert {type(await gate.refusal(token)) for _ in range(25)} == {Unavailable}
        proxy.heal()
        assert await gate.verdict(token) == "token-review"


async def test_reviews_reuse_their_connections(cluster, proxy, token):
    async with reviewing(cluster, proxy) as gate:
        assert {await gate.verdict(token) for _ in range(100)} == {"token-review"}
    assert proxy.count(**REVIEW) == 100
    assert proxy.connections <= 2


async def test_the_api_servers_audience_is_refused_until_it_is_listed(cluster, namespace, token):
    for_api, kubeconfig = cluster.token(namespace, "default", pod="p", audiences=()), least_kubeconfig(cluster)
    async with open_gate(kubeconfig) as gate:
        message = str(await gate.refusal(for_api))
    assert all(part in message for part in (cluster.issuer, "istio-ca", "TOKEN_AUDIENCES"))
    async with open_gate(kubeconfig, audiences=("istio-ca", cluster.issuer)) as gate:
        assert await gate.verdict(for_api) == "token"


async def test_the_review_is_asked_about_our_audience(cluster, namespace, proxy, token):
    async with reviewing(cluster, proxy) as gate:
        for audiences in ((), ["vault"]):
            other = cluster.token(namespace, "default", pod="p", audiences=audiences)
            assert await gate.verdict(other) == "token_rejected"


async def test_a_flood_of_bad_tokens_is_bounded_and_starves_nobody(cluster, namespace, proxy, token):
    key = ec_key()
    flood = [resign(token, key, algorithm="ES256", kid=f"key-{number}") for number in range(1000)]
    cluster.create_node("n")
    needs_review = cluster.token(namespace, "default", bound=("Node", "n"))
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        started, verdicts = time.monotonic(), Counter()
        assert {await gate.verdict(junk) for junk in ("", "a.b.c", "x" * 9999)} == {"token_malformed"}
        assert proxy.count(**REVIEW) == 0
        for wave in range(10):
            bad = [gate.verdict(each, peer=f"10.0.{wave}.{n}") for n, each in enumerate(flood[wave::10])]
            *refused, known, reviewed = await asyncio.gather(*bad, gate.verdict(token), gate.verdict(needs_review))
            assert (known, reviewed) == ("token", "token-review")
            verdicts.update(refused)
        seconds = time.monotonic() - started
    assert set(verdicts) == {"token_rejected", "auth_overloaded"}
    assert proxy.count(**REVIEW) - 10 == verdicts["token_rejected"] <= 61 + 20 * seconds
    assert proxy.count("GET", "jwks") <= 2 + seconds / 2


async def test_a_deleted_pod_is_refused_though_token_review_still_remembers_it(cluster, namespace, token):
    async with open_gate(least_kubeconfig(cluster)) as gate:
        assert cluster.review(token)["authenticated"]
        cluster.delete_pod(namespace, "p")
        await gate.until("token_revoked", token)
        assert cluster.review(token)["authenticated"]


async def test_an_unknown_cluster_id_is_refused_with_both_ids_and_never_tried(cluster, proxy, token):
    async with reviewing(cluster, proxy, cluster_aliases={"home": "Kubernetes"}) as gate:
        message = str(await gate.refusal(token, cluster_id="east"))
        assert all(part in message for part in ("'east'", "'Kubernetes'", "CLUSTER_ID"))
        assert proxy.count(**REVIEW) == 0
        assert {(await gate.admit(token, cluster_id=sent)).cluster for sent in ("", "Kubernetes", "home")} == {
            "Kubernetes"
        }


async def test_a_pod_that_the_cache_lacks_is_reviewed(cluster, namespace, proxy):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        proxy.hang(path="watch=true")
        assert await gate.verdict(cluster.pod_token(namespace, "new")) == "token-review"


async def test_a_stale_cache_yields_to_token_review(cluster, namespace, proxy, token):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy), max_staleness=timedelta(seconds=6)) as gate:
        proxy.hang(path="watch=true")
        cluster.delete_pod(namespace, "p")
        assert await gate.verdict(token) == "token"
        await gate.until("token_rejected", token)
        assert gate.metric("citadel_cache_age_seconds", resource="pods") > 3


async def test_a_cluster_that_hides_its_keys_is_served_by_token_review(cluster, proxy, token):
    proxy.fail(404, path="openid")
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        assert await gate.verdict(token) == "token-review"


async def test_readiness_names_a_missing_permission_and_follows_its_grant(cluster, namespace):
    cluster.grant(namespace, "citadel", [watching("pods")])
    async with open_gate(cluster.kubeconfig(account=(namespace, "citadel")), ready=False) as gate:
        await until(lambda: 'cannot list resource "serviceaccounts"' in gate.authenticator.unready())
        assert gate.metric("citadel_cache_age_seconds", resource="serviceaccounts") == float("inf")
        cluster.grant(namespace, "citadel", [watching("serviceaccounts")])
        await until(lambda: gate.authenticator.unready() is None)


@pytest.mark.parametrize(
    ("with_cluster", "flag", "verdict"),
    [(False, False, "join-token"), (True, False, "join_tokens_disabled"), (True, True, "join-token")],
)
async def test_a_ca_with_a_cluster_takes_join_tokens_only_when_told_to(cluster, with_cluster, flag, verdict):
    token = mint_join_token(JOIN_KEY, SpiffeId("cluster.local", "vm", "db"), timedelta(hours=1), utc_now())
    async with open_gate(least_kubeconfig(cluster) if with_cluster else None, join_tokens=flag) as gate:
        assert await gate.verdict(token) == verdict


async def test_a_pods_token_at_a_ca_without_a_cluster_is_told_what_the_ca_lacks(token):
    async with open_gate() as gate:
        assert "--kubeconfig" in (await gate.refusal(token)).fix


async def test_a_refused_token_cannot_reach_the_stale_cache_by_using_up_its_bulkhead(cluster, namespace, proxy, token):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        proxy.hang(path="watch=true")
        cluster.delete_pod(namespace, "p")
        gate.authenticator.kubernetes.clusters.find("").token_age = lambda: timedelta(minutes=5)
        crowd = await asyncio.gather(*(gate.verdict(token) for _ in range(200)))
        repeats = [await gate.verdict(token) for _ in range(100)]
        assert {*crowd, *repeats} == {"token_rejected", "auth_overloaded"}


async def test_a_stale_cache_serves_a_crowd_while_the_api_server_gives_no_answer(cluster, proxy, token):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        proxy.fail(503, **REVIEW)
        gate.authenticator.kubernetes.clusters.find("").token_age = lambda: timedelta(minutes=5)
        assert await gate.verdict(token) == "token"
        assert set(await asyncio.gather(*(gate.verdict(token) for _ in range(200)))) == {"token"}
