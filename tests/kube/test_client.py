import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from citadel.kube.client import ApiError, connect, connect_to
from citadel.kube.credentials import Endpoint
from citadel.kube.informer import key_of


async def failure(api, method="GET", path="/version", **options):
    with pytest.raises(ApiError) as caught:
        await api.request(method, path, **options)
    return caught.value


async def test_a_reply_has_the_parsed_body_and_the_servers_date(cluster, namespace):
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    async with connect(cluster.kubeconfig()) as api:
        await api.request("POST", path, body={"metadata": {"name": "a"}, "data": {"x": "1"}})
        await api.request("PATCH", f"{path}/a", body={"data": {"y": "2"}})
        reply = await api.request("GET", path, params={"fieldSelector": "metadata.name=a"})
    assert [item["data"] for item in reply.body["items"]] == [{"x": "1", "y": "2"}]
    assert abs(reply.date - datetime.now(UTC)) < timedelta(seconds=30)


async def test_a_403_names_the_missing_permission(cluster, namespace):
    cluster.create_account(namespace, "nobody")
    async with connect(cluster.kubeconfig(account=(namespace, "nobody"))) as api:
        error = await failure(api, path="/api/v1/pods")
    assert error.status == 403
    assert 'cannot list resource "pods"' in str(error)


async def test_every_fault_is_an_api_error_and_the_next_request_succeeds(cluster, proxy):
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        proxy.fail(429, times=1)
        assert (await failure(api)).status == 429
        proxy.hang()
        error = await failure(api, timeout=timedelta(seconds=0.2))
        assert (error.status, "timed out" in str(error)) == (0, True)
        proxy.heal()
        proxy.stop()
        assert (await failure(api)).status == 0
        proxy.start()
        assert (await failure(api, path="/readyz")).status == 0, "the reply is not JSON"
        assert (await api.request("GET", "/version")).body["major"] == "1"


async def test_a_patient_client_repeats_a_request_that_is_shed_up_to_a_bound(cluster, namespace, proxy, monkeypatch):
    monkeypatch.setattr("citadel.kube.client._LONGEST_RETRY_AFTER_SECONDS", 0.01)
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    async with connect(cluster.kubeconfig(proxy=proxy), patient=True) as api:
        proxy.fail(429, times=3, retry_after=1)
        await api.request("POST", path, body={"metadata": {"name": "a"}})
        proxy.fail(429, times=3, retry_after=1)
        assert (await api.page(path, {}, key_of)).items == [f"{namespace}/a"]
        endless = proxy.fail(429, retry_after=1)
        assert ((await failure(api)).status, endless.hits) == (429, 10)


async def test_a_reply_is_read_only_up_to_a_limit(cluster, monkeypatch):
    monkeypatch.setattr("citadel.kube.client.MAX_REPLY_BYTES", 2**20)
    async with connect(cluster.kubeconfig()) as api:
        assert "over the limit of 1 MiB" in str(await failure(api, path="/openapi/v2"))
        assert (await api.request("GET", "/version")).body["major"] == "1"


@pytest.mark.parametrize("applied", [True, False])
async def test_a_write_that_is_cut_off_has_no_status(cluster, namespace, proxy, applied):
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    proxy.cut(applied=applied, method="POST", path="configmaps")
    async with connect(cluster.kubeconfig(proxy=proxy)) as api:
        assert (await failure(api, "POST", path, body={"metadata": {"name": "a"}})).status == 0
    assert (cluster.get(f"{path}/a") is not None) == applied


async def test_a_replaced_token_file_is_used_without_a_restart(cluster, tmp_path):
    config = cluster.kubeconfig_data()
    config["users"][0]["user"] = {"tokenFile": "token"}
    (tmp_path / "config").write_text(json.dumps(config))
    (tmp_path / "token").write_text("withdrawn")
    async with connect(tmp_path / "config") as api:
        assert (await failure(api, path="/api")).status == 401
        (tmp_path / "token").write_text(cluster.admin_token + "\n")
        await asyncio.sleep(1)  # Credentials are read at most once a second.
        replies = await asyncio.gather(*(api.request("GET", "/api") for _ in range(8)))
        assert [reply.body["versions"] for reply in replies] == [["v1"]] * 8


@pytest.mark.parametrize("content", [None, "", "token: [hunter2", "- a", "users: [{hunter2: 1}]"])
async def test_a_bad_kubeconfig_is_named_and_never_quoted(tmp_path, content):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    with pytest.raises(ApiError, match=f"cannot use the kubeconfig {path}") as caught:
        await connect(path).__aenter__()
    assert "hunter2" not in str(caught.value)


async def test_in_cluster_uses_the_pods_own_token_and_follows_its_renewal(cluster, tmp_path, monkeypatch):
    loader = "kubernetes.aio.config.incluster_config"
    monkeypatch.setattr(f"{loader}.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(f"{loader}.SERVICE_CERT_FILENAME", str(cluster.certificate_file))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setattr("citadel.kube.client._RELOAD_SECONDS", 0)
    namespace, whoami = cluster.create_namespace(), "/apis/authentication.k8s.io/v1/selfsubjectreviews"

    def become(account):
        cluster.create_account(namespace, account)
        (tmp_path / "token").write_text(cluster.token(namespace, account, audiences=()))

    async def username(api):
        return (await api.request("POST", whoami, body={})).body["status"]["userInfo"]["username"]

    become("first")
    async with connect(None) as api:
        assert (await username(api)).endswith(":first")
        become("second")
        assert (await username(api)).endswith(":second")
        (tmp_path / "token").unlink()
        assert (await username(api)).endswith(":second")


async def test_in_cluster_outside_a_pod_suggests_a_kubeconfig(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ApiError, match="--kubeconfig"):
        await connect(None).__aenter__()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_closing_at_any_moment_of_a_request_makes_it_an_api_error(cluster, proxy, host):
    """A remote cluster is removed, or credentials change, while requests are on their way."""
    endpoint = Endpoint(f"https://{host}:{proxy.port}", roots=cluster.certificate_file.read_text())
    proxy.hang()
    for turns in range(1, 12):
        async with connect_to(endpoint) as api:
            request = asyncio.create_task(failure(api, timeout=timedelta(seconds=0.3)))
            for _ in range(turns):
                await asyncio.sleep(0)
        assert (await request).status == 0
