"""Citadel's verdict on each token is compared with that of the real API server's TokenReview."""

import asyncio
import hmac
import time
from datetime import timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from citadel.durations import utc_now
from citadel.errors import Unauthenticated
from tests.testbed.gate import claims_of, least_kubeconfig, open_gate, resign, segment
from tests.testbed.kube import ec_key, rsa_key, unique
from tests.testbed.process import until


@pytest.fixture(params=["cluster", "second_cluster"], ids=["RSA", "EC"])
def each_cluster(request):
    return request.getfixturevalue(request.param)


async def compare(gate, cluster, token):
    """Citadel's verdict, after checking that TokenReview's is the same, down to the pod."""
    status = cluster.review(token)
    if not status.get("authenticated"):
        refusal = await gate.refusal(token)
        assert isinstance(refusal, Unauthenticated)
        return refusal.reason
    grant = await gate.admit(token)
    user = status["user"]
    assert user["username"] == f"system:serviceaccount:{grant.identity.namespace}:{grant.identity.account}"
    assert user["extra"].get("authentication.kubernetes.io/pod-name", [""]) == [grant.pod]
    assert user["extra"].get("authentication.kubernetes.io/node-name", [""]) == [grant.node]
    return grant.method


async def caught_up(gate, cluster, namespace):
    """Both caches have seen everything so far once they know a new pod with a new account."""
    name = unique("marker")
    await gate.until("token", cluster.pod_token(namespace, name, account=name))


def kinds_of_token(cluster, namespace):
    node = cluster.create_node(unique("node"))["metadata"]["name"]
    good = cluster.pod_token(namespace, "p", account="app", node=node)
    cluster.ensure(f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": "s"}})
    key, now, bound = cluster.keys[0], int(time.time()), claims_of(good)["kubernetes.io"]
    header, payload, signature = good.split(".")
    kid, algorithm = (jwt.get_unverified_header(good)[name] for name in ("kid", "alg"))
    foreign, other_family = (rsa_key(), "ES256") if algorithm == "RS256" else (ec_key(), "RS256")
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    as_hmac = f"{segment({'alg': 'HS256', 'kid': kid})}.{payload}"

    def mint(**options):
        return cluster.token(namespace, "app", **options)

    def rebound(**changes):
        return resign(good, key, **{"kubernetes.io": bound | changes})

    return {
        "bound to a pod": (good, "token"),
        "with a final newline": (good + "\n", "token"),
        "pod on a node with no object": (cluster.pod_token(namespace, "q", node="absent"), "token"),
        "pod not scheduled": (cluster.pod_token(namespace, "r"), "token"),
        "unbound": (mint(), "token"),
        "bound to a node": (mint(bound=("Node", node)), "token-review"),
        "bound to a Secret": (mint(bound=("Secret", "s")), "token-review"),
        "two audiences": (mint(pod="p", audiences=["other", "istio-ca"]), "token"),
        "audience as a string": (resign(good, key, aud="istio-ca"), "token"),
        "another audience": (mint(pod="p", audiences=["other"]), "token_audience"),
        "the API server's audience": (mint(pod="p", audiences=[]), "token_audience"),
        "no audience": (resign(good, key, aud=None), "token_audience"),
        "expired within the leeway": (resign(good, key, exp=now - 15), "token"),
        "expired": (resign(good, key, exp=now - 65), "token_expired"),
        "early within the leeway": (resign(good, key, nbf=now + 55, iat=now + 55), "token"),
        "not valid yet": (resign(good, key, nbf=now + 120), "token_not_yet_valid"),
        "issued in the future": (resign(good, key, iat=now + 120), "token_not_yet_valid"),
        "another issuer": (resign(good, key, iss="https://other.example"), "token_rejected"),
        "subject of another account": (resign(good, key, sub="system:serviceaccount:x:y"), "token-review"),
        "no Kubernetes claim": (resign(good, key, **{"kubernetes.io": None}), "token_rejected"),
        "another pod UID": (rebound(pod={"name": "p", "uid": "other"}), "token_rejected"),
        "no such pod": (rebound(pod={"name": "none", "uid": "other"}), "token_rejected"),
        "another account UID": (rebound(serviceaccount={"name": "app", "uid": "other"}), "token_rejected"),
        "pod and a missing Secret": (rebound(secret={"name": "none", "uid": "other"}), "token_rejected"),
        "forged: no algorithm": (f"{segment({'alg': 'none', 'kid': kid})}.{payload}.", "token_signature"),
        "forged: no signature": (f"{header}.{payload}.", "token_signature"),
        "forged: public key as HMAC key": (
            f"{as_hmac}.{segment(hmac.digest(public, as_hmac.encode(), 'sha256'))}",
            "token_signature",
        ),
        "forged: other key family": (
            f"{segment({'alg': other_family, 'kid': kid})}.{payload}.{signature}",
            "token_signature",
        ),
        "forged: foreign key, known ID": (resign(good, foreign), "token_signature"),
        "forged: foreign key, own ID": (resign(good, foreign, kid="other"), "token_rejected"),
        "forged: edited claims": (f"{header}.{segment(claims_of(good) | {'jti': 'x'})}.{signature}", "token_signature"),
        "cut short": (f"{header}.{payload}", "token_malformed"),
        "a user's static token": (cluster.admin_token, "token_malformed"),
    }


async def test_every_kind_of_token_gets_token_reviews_verdict(each_cluster):
    kinds = kinds_of_token(each_cluster, each_cluster.create_namespace())
    async with open_gate(least_kubeconfig(each_cluster)) as gate:
        verdicts = {kind: await compare(gate, each_cluster, token) for kind, (token, _) in kinds.items()}
    assert verdicts == {kind: expected for kind, (_, expected) in kinds.items()}


async def test_every_lifecycle_event_gets_token_reviews_verdict(each_cluster):
    cluster, namespace = each_cluster, each_cluster.create_namespace()
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"

    def recreate_pod(name):
        cluster.delete_pod(namespace, name)
        cluster.create_pod(namespace, name, account=name, node=name)

    def recreate_account(name):
        cluster.request("DELETE", f"{accounts}/{name}")
        cluster.create_account(namespace, name)

    events = {
        "pod-forced": (lambda name: cluster.delete_pod(namespace, name), "token_revoked"),
        "pod-in-grace": (lambda name: cluster.delete_pod(namespace, name, grace=30), "token"),
        "pod-recreated": (recreate_pod, "token_revoked"),
        "pod-succeeded": (lambda name: cluster.set_phase(namespace, name, "Succeeded"), "token"),
        "pod-failed": (lambda name: cluster.set_phase(namespace, name, "Failed"), "token"),
        "account-deleted": (lambda name: cluster.request("DELETE", f"{accounts}/{name}"), "token_revoked"),
        "account-recreated": (recreate_account, "token_revoked"),
        "node-deleted": (lambda name: cluster.request("DELETE", f"/api/v1/nodes/{name}"), "token"),
    }
    cluster.create_node("node-deleted")
    tokens = {name: cluster.pod_token(namespace, name, account=name, node=name) for name in events}
    kubeconfig = least_kubeconfig(cluster)
    async with open_gate(kubeconfig) as gate:
        assert {await gate.verdict(token) for token in tokens.values()} == {"token"}
        for name, (event, _) in events.items():
            event(name)
        await caught_up(gate, cluster, namespace)
        verdicts = {name: await compare(gate, cluster, token) for name, token in tokens.items()}
    assert verdicts == {name: expected for name, (_, expected) in events.items()}

    async with open_gate(kubeconfig) as restarted:
        later = {name: await compare(restarted, cluster, token) for name, token in tokens.items()}
    assert later == {name: verdict.replace("revoked", "rejected") for name, verdict in verdicts.items()}


async def test_a_pod_is_refused_sixty_seconds_past_its_deletion_time(cluster, namespace):
    """Only etcd can hold a deletion time in the past, so it is written there instead of waiting a minute."""
    tokens = {}
    for name, seconds in (("within", 30), ("past", 61)):
        tokens[name] = cluster.pod_token(namespace, name, node="n")
        cluster.backdate_deletion(namespace, name, utc_now() - timedelta(seconds=seconds))
    async with open_gate(least_kubeconfig(cluster)) as gate:
        assert await compare(gate, cluster, tokens["within"]) == "token"
        assert await compare(gate, cluster, tokens["past"]) == "token_revoked"


async def test_a_signed_token_with_no_expiry_is_refused(cluster, namespace):
    token = resign(cluster.pod_token(namespace, "p"), cluster.keys[0], exp=None)
    async with open_gate(least_kubeconfig(cluster)) as gate:
        assert await gate.verdict(token) == "token_expired"


@pytest.mark.slow
async def test_verdicts_agree_while_a_key_is_added_and_the_old_one_withdrawn(second_cluster):
    cluster, namespace = second_cluster, second_cluster.create_namespace()
    old_keys, old = cluster.keys, cluster.pod_token(namespace, "p")
    async with open_gate(least_kubeconfig(cluster)) as gate:
        assert await compare(gate, cluster, old) == "token"

        cluster.keys = [rsa_key(), *old_keys]
        await asyncio.to_thread(cluster.restart)
        new = cluster.token(namespace, "default", pod="p")
        assert await compare(gate, cluster, new) == "token-review"
        await until(lambda: gate.metric("citadel_cache_objects", resource="keys") == 2, timeout=20)
        assert [await compare(gate, cluster, token) for token in (old, new)] == ["token", "token"]

    async with open_gate(least_kubeconfig(cluster), max_staleness=timedelta(seconds=20)) as gate:
        assert await gate.verdict(old) == "token"
        cluster.keys = cluster.keys[:1]
        await asyncio.to_thread(cluster.restart)
        await until(lambda: gate.metric("citadel_cache_objects", resource="keys") == 1)
        assert await compare(gate, cluster, old) == "token_rejected"
        await gate.until("token", new)

    cluster.keys = old_keys
    cluster.restart()
