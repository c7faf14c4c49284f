import base64
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel.errors import CitadelError
from citadel.kube.client import ApiError, connect_to
from citadel.kube.credentials import Endpoint, read_kubeconfig
from tests.testbed.gate import JSON


def kubeconfig(cluster=None, user=None, **top):
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://east.example"} | (cluster or {})}],
        "users": [{"name": "a", "user": {"token": "hunter2"} | (user or {})}],
    }
    return json.dumps(config | top).encode()


def encoded(data):
    return base64.b64encode(data).decode()


def test_inline_data_is_read_and_never_printed():
    endpoint = read_kubeconfig(kubeconfig({"certificate-authority-data": encoded(b"PEM"), "tls-server-name": "api"}))
    assert endpoint == Endpoint("https://east.example", server_name="api", roots="PEM", token="hunter2")
    assert "hunter2" not in repr(endpoint)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (kubeconfig(user={"exec": {"command": "true"}}), "'exec'"),
        (kubeconfig(user={"auth-provider": {"name": "gcp"}}), "'auth-provider'"),
        (kubeconfig(user={"tokenFile": "token"}), "'tokenFile'"),
        (kubeconfig(user={"client-key": "key.pem"}), "'client-key'"),
        (kubeconfig(user={"client-certificate": "cert.pem"}), "'client-certificate'"),
        (kubeconfig({"certificate-authority": "ca.pem"}), "'certificate-authority'"),
        (kubeconfig({"insecure-skip-tls-verify": True}), "'insecure-skip-tls-verify'"),
        (kubeconfig({"server": "http://east.example"}), "without TLS"),
        (kubeconfig({"server": "https://bob:hunter2@east.example"}), "user name"),
        (kubeconfig(users=[]), "malformed"),
        (b"token: [hunter2", "malformed"),
        (b"[" * 2000, "malformed"),
        (kubeconfig().ljust(64 * 1024 + 1), "64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_that_reads_a_file_runs_a_program_or_skips_tls_is_refused(data, message):
    with pytest.raises(CitadelError, match=message) as caught:
        read_kubeconfig(data)
    assert "hunter2" not in str(caught.value)


@given(
    st.binary()
    | st.builds(
        kubeconfig,
        st.dictionaries(st.sampled_from(["server", "certificate-authority-data", "proxy-url"]), JSON),
        st.dictionaries(st.sampled_from(["token", "client-certificate-data", "client-key-data"]), JSON),
    )
    | st.dictionaries(st.sampled_from(["current-context", "contexts", "users"]), JSON).map(
        lambda top: kubeconfig(**top)
    )
)
def test_any_bytes_give_an_https_endpoint_or_one_message(data):
    with suppress(CitadelError):
        assert read_kubeconfig(data).server.startswith("https://")


async def test_a_client_certificate_is_loaded_and_a_damaged_one_is_named(cluster):
    certificate, key = encoded(cluster.certificate_file.read_bytes()), encoded(cluster.key_file.read_bytes())
    server = {"server": cluster.url, "certificate-authority-data": certificate}
    user = {"token": cluster.admin_token, "client-certificate-data": certificate, "client-key-data": key}
    async with connect_to(read_kubeconfig(kubeconfig(server, user))) as api:
        assert (await api.request("GET", "/api")).body["versions"] == ["v1"]
    with pytest.raises(ApiError, match="cannot load the certificates"):
        await connect_to(read_kubeconfig(kubeconfig(server, user | {"client-key-data": certificate}))).__aenter__()
