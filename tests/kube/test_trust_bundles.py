"""The packaged API server has no v1 of ClusterTrustBundle, so its replies are injected. test_chart.py has the beta."""

import pytest

from citadel.diagnose.census import take_census
from citadel.kube.client import connect
from citadel.publish.objects import trust_bundle
from citadel.store.secret import published_roots
from tests.testbed.authorities import make_ca, pem

pytestmark = pytest.mark.slow

V1 = "certificates.k8s.io/v1/clustertrustbundles"


async def test_a_bundle_is_found_on_a_server_that_has_only_v1(cluster, namespace, proxy):
    roots = pem(make_ca("Root").certificate)
    proxy.answer({"metadata": {"name": "bundle"}, "spec": {"trustBundle": roots.decode()}}, path=f"{V1}/bundle")
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        assert await published_roots(api, namespace, "absent", "bundle") == {"ClusterTrustBundle bundle": roots}
        assert list((await take_census(api, namespace, trust_bundle("bundle"))).roots) == ["bundle"]
    assert proxy.count("GET", "v1beta1") == 0


async def test_the_beta_is_asked_only_where_v1_is_not_served(cluster, namespace, proxy):
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        proxy.answer({"kind": "Status", "details": {"name": "bundle"}}, status=404, path=V1, times=1)
        assert await published_roots(api, namespace, "absent", "bundle") == {}
        assert proxy.count("GET", "v1beta1") == 0
        assert await published_roots(api, namespace, "absent", "bundle") == {}
        assert proxy.count("GET", "v1beta1") == 1
