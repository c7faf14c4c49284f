"""What a replica learns while a request waits for an outside call decides that request too."""

import asyncio
import time
from datetime import timedelta

import pytest

from citadel.auth.settings import TokenCheck
from citadel.auth.tokens import KeySet
from tests.testbed.gate import claims_of, least_kubeconfig, open_gate, resign, spiffe
from tests.testbed.process import until

REVIEW = {"method": "POST", "path": "tokenreviews"}
TARGET_LOOK_UP = {"method": "GET", "path": "spec.nodeName"}
ENDINGS = pytest.mark.parametrize("answered", [True, False], ids=["the review says yes", "the review fails"])


@pytest.fixture
def token(cluster, namespace):
    return cluster.pod_token(namespace, "p", node="n")


async def verdict_after(news, gate, proxy, token, answered):
    """Asks with a stale cache, and lets the review end only once `news` has."""
    watched = gate.authenticator.kubernetes.clusters.find("")
    watched.token_age = lambda: timedelta(minutes=5)
    held = proxy.hold_reply(**REVIEW)
    asking = asyncio.create_task(gate.verdict(token))
    await until(lambda: held.replies)
    await news(watched)
    if not answered:
        proxy.break_connections()
    proxy.heal()
    return await asking


@ENDINGS
async def test_a_pod_that_is_deleted_during_its_review_is_refused(cluster, namespace, proxy, token, answered):
    async def deletion(watched):
        cluster.delete_pod(namespace, "p")
        await until(lambda: not watched.pod(namespace, "p"))

    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        assert await verdict_after(deletion, gate, proxy, token, answered) == "token_revoked"


@ENDINGS
async def test_a_token_that_expires_during_its_review_is_refused(cluster, proxy, token, answered):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        end = int(time.time()) + 3
        dying = resign(token, cluster.keys[0], exp=end - 60, iat=end - 600, nbf=end - 600)
        verdict = await verdict_after(lambda _: until(lambda: time.time() > end + 0.1), gate, proxy, dying, answered)
    assert verdict == "token_expired"


@ENDINGS
async def test_a_key_that_is_withdrawn_during_a_review_vouches_for_nobody(cluster, proxy, token, answered):
    async def withdrawal(watched):
        watched.jwks.current = KeySet(cluster.issuer, {})

    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        assert await verdict_after(withdrawal, gate, proxy, token, answered) == "token_signature"


@pytest.fixture
async def node_proxy(cluster, namespace, proxy):
    """Asks for the identity `app` with a stale cache, so that each request needs a look-up."""
    token = cluster.pod_token(namespace, "ztunnel", account="ztunnel", node="n")
    async with open_gate(
        least_kubeconfig(cluster, proxy=proxy), trusted_node_accounts=(f"{namespace}/ztunnel",)
    ) as gate:
        watched = gate.authenticator.kubernetes.clusters.find("")
        watched.placement_age = lambda: timedelta(minutes=5)
        yield watched, lambda: asyncio.create_task(gate.verdict(token, impersonate=spiffe(namespace, "app")))


@pytest.mark.parametrize(
    ("pod", "finishes", "verdict"),
    [("app", False, "not_on_node"), ("app", True, "not_on_node"), ("ztunnel", False, "caller_pod_unknown")],
)
async def test_a_pod_that_ends_during_a_look_up_does_not_count(
    cluster, namespace, proxy, node_proxy, pod, finishes, verdict
):
    watched, ask = node_proxy
    cluster.create_pod(namespace, "app", account="app", node="n")
    await until(lambda: watched.pod(namespace, "app"))
    held, asking = proxy.hold_reply(**TARGET_LOOK_UP), ask()
    await until(lambda: held.replies)
    if finishes:
        cluster.set_phase(namespace, pod, "Succeeded")
    else:
        cluster.delete_pod(namespace, pod)
    await until(lambda: not (seen := watched.pod(namespace, pod)) or seen.finished)
    proxy.heal()
    assert await asking == verdict


@pytest.mark.parametrize("answered", [True, False], ids=["the look-up says yes", "the look-up fails"])
@pytest.mark.parametrize(
    ("news", "verdict"), [("expiry", "token_expired"), ("account", "token_revoked"), ("key", "token_signature")]
)
async def test_a_node_proxys_token_is_judged_again_after_a_look_up(cluster, namespace, proxy, news, verdict, answered):
    token = cluster.pod_token(namespace, "ztunnel", account="ztunnel", node="n")
    cluster.create_pod(namespace, "app", account="app", node="n")
    async with open_gate(
        least_kubeconfig(cluster, proxy=proxy), trusted_node_accounts=(f"{namespace}/ztunnel",)
    ) as gate:
        watched = gate.authenticator.kubernetes.clusters.find("")
        watched.placement_age = lambda: timedelta(minutes=5)
        end = time.time() + (1 if news == "expiry" else 600)
        token = resign(token, cluster.keys[0], exp=end - 60)
        held = proxy.hold_reply(**TARGET_LOOK_UP)
        asking = asyncio.create_task(gate.verdict(token, impersonate=spiffe(namespace, "app")))
        await until(lambda: held.replies)
        if news == "expiry":
            await until(lambda: time.time() > end + 0.1)
        elif news == "account":
            cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/ztunnel")
            await until(lambda: not watched.account(namespace, "ztunnel"))
        else:
            watched.jwks.current = KeySet(cluster.issuer, {})
        if not answered:
            proxy.fail(500, **TARGET_LOOK_UP)
            proxy.break_connections()
        else:
            proxy.heal()
        assert await asking == verdict


async def test_an_account_that_is_deleted_during_a_review_is_refused_where_keys_are_private(
    cluster, namespace, proxy, token
):
    async def deletion(watched):
        cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}")
        await until(lambda: not watched.account(namespace, account))

    account = claims_of(token)["kubernetes.io"]["serviceaccount"]["name"]
    proxy.fail(403, path="openid")
    async with open_gate(least_kubeconfig(cluster, proxy=proxy)) as gate:
        assert await verdict_after(deletion, gate, proxy, token, answered=True) == "token_revoked"


async def test_latecomers_share_a_new_look_up_and_not_the_answer_of_an_earlier_one(
    cluster, namespace, proxy, node_proxy
):
    _, ask = node_proxy
    held, early = proxy.hold_reply(**TARGET_LOOK_UP), ask()
    await until(lambda: held.replies)
    cluster.create_pod(namespace, "app", account="app", node="n")
    late = [ask() for _ in range(10)]
    await asyncio.sleep(0)
    proxy.heal()
    assert (await early, await asyncio.gather(*late)) == ("not_on_node", ["token"] * 10)
    assert proxy.count(**TARGET_LOOK_UP) == 2


@pytest.mark.parametrize("unreadable", ["serviceaccounts", "pods"])
@pytest.mark.parametrize(("check", "verdict"), [(TokenCheck.LOCAL, "token"), (TokenCheck.REVIEW, "auth_unavailable")])
async def test_a_review_that_fails_inside_the_api_server_is_an_outage(
    cluster, proxy, token, unreadable, check, verdict
):
    async with open_gate(least_kubeconfig(cluster, proxy=proxy), token_check=check) as gate:
        gate.authenticator.kubernetes.clusters.find("").token_age = lambda: timedelta(minutes=5)
        proxy.answer({"status": {"error": "service account token has been invalidated"}}, **REVIEW)
        assert await gate.verdict(token) == "token_rejected", "with its storage readable, the server is believed"
        proxy.fail(500, path=f"{unreadable}.fieldSelector")
        assert await gate.verdict(token) == verdict


async def test_a_rejection_stands_where_citadel_may_not_read_the_pod(cluster, namespace, token):
    cluster.delete_pod(namespace, "p")
    async with open_gate(least_kubeconfig(cluster, watches=()), token_check=TokenCheck.REVIEW) as gate:
        assert await gate.verdict(token) == "token_rejected"
