"""A real server with many pods, and without its API server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key
from tests.testbed.ca import Ca
from tests.testbed.gate import least_kubeconfig, resign, served, spiffe
from tests.testbed.kube import Cluster, ec_key
from tests.testbed.process import wait_for

PODS = 1000


def test_a_thousand_pods_cost_no_token_review_and_a_deleted_one_is_refused_within_two_seconds(tmp_path):
    # A cluster of its own, so that other tests do not have to list these pods.
    with Cluster(tmp_path / "cluster") as cluster, ThreadPoolExecutor(4) as pool:
        namespace, csr = cluster.create_namespace(), make_csr(generate_key())
        accounts = [f"app-{number % 50}" for number in range(PODS)]

        def create(number):
            return cluster.pod_token(namespace, f"pod-{number}", account=accounts[number], node="one")

        listed = list(pool.map(create, range(PODS // 2)))
        with Ca(tmp_path, "--new-root", kubeconfig=least_kubeconfig(cluster)) as ca, ca.channel() as channel:
            tokens = [*listed, *pool.map(create, range(PODS // 2, PODS))]
            wait_for(lambda: ca.metric("citadel_cache_objects", resource="pods") == PODS, "the watch to catch up")

            identities = list(pool.map(lambda token: served(ca, token, channel=channel, csr=csr), tokens))
            assert identities == [spiffe(namespace, account) for account in accounts]
            assert cluster.review_count() == 0

            # As istiod does for xDS. It shows that the counter counts, and makes TokenReview remember a yes.
            assert cluster.review(tokens[0])["authenticated"]
            wait_for(lambda: cluster.review_count() == 1, "the counter to move")
            cluster.delete_pod(namespace, "pod-0")
            wait_for(lambda: served(ca, tokens[0], channel=channel) == "token_revoked", "the refusal", timeout=2)


# A hung review is given 4 s, which has to fit between the cache going stale and the limit.
@pytest.mark.parametrize(("fault", "limit"), [("stopped", 6), ("429", 6), ("hung", 12)])
def test_known_pods_are_served_through_an_outage_until_the_staleness_limit(
    cluster, namespace, proxy, tmp_path, fault, limit
):
    known, identity = cluster.pod_token(namespace, "known"), spiffe(namespace, "default")
    unknown_key = resign(known, ec_key(), algorithm="ES256", kid="new")
    with Ca(
        tmp_path, "--new-root", "--max-staleness", f"{limit}s", kubeconfig=least_kubeconfig(cluster, proxy=proxy)
    ) as ca:

        def age():
            return max(
                ca.metric("citadel_cache_age_seconds", resource=each) for each in ("pods", "serviceaccounts", "keys")
            )

        {"stopped": proxy.stop, "429": lambda: proxy.fail(429), "hung": proxy.hang}[fault]()
        assert served(ca, known) == identity
        assert served(ca, unknown_key) == "auth_unavailable"

        def refused():
            before, verdict = age(), served(ca, known)
            assert verdict != identity or before <= limit, "served past the limit"
            return verdict != identity and verdict

        assert wait_for(refused, "the staleness limit") == "auth_unavailable"
        assert age() > limit, "refused before the limit"
        wait_for(lambda: "old" in ca.get("/ready")[1], "readiness to end")

        (proxy.start if fault == "stopped" else proxy.heal)()
        assert served(ca, known) == identity
        ca.wait_ready()
        wait_for(lambda: served(ca, known) and ca.events("issued")[-1]["method"] == "token", "the caches to serve")
