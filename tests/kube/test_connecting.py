"""Kubeconfigs, token files and proxy settings as people really have them."""

import asyncio
import base64
import codecs
import json
import os
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from citadel.kube.client import ApiError, connect, connect_to
from citadel.kube.credentials import read_kubeconfig
from tests.testbed.authorities import make_ca, pem, private_pem
from tests.testbed.faults import FaultProxy
from tests.testbed.kube import ec_key
from tests.testbed.process import free_port, until


async def admitted(api):
    return (await api.request("GET", "/api")).body["versions"] == ["v1"]


def saved(folder, config):
    (folder / "config").write_text(json.dumps(config))
    return folder / "config"


def with_user(cluster, folder, user):
    config = cluster.kubeconfig_data()
    config["users"][0]["user"] = user
    return saved(folder, config)


async def test_an_intermediate_serves_as_the_ca_and_its_sibling_does_not(cluster, tmp_path):
    root, key, now = make_ca("Root"), ec_key(), datetime.now(UTC)
    issuing, name = make_ca("Issuing", root), x509.Name.from_rfc4514_string("CN=api")
    leaf = (
        x509.CertificateBuilder(issuing.certificate.subject, name, key.public_key(), 1)
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(hours=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("api.test")]), critical=False)
        .sign(issuing.key, hashes.SHA256())
    )
    (tmp_path / "server.pem").write_bytes(pem(leaf, issuing.certificate) + private_pem(key))

    def trusting(ca):
        config = cluster.kubeconfig_data(proxy=front)
        roots = base64.b64encode(pem(ca.certificate)).decode()
        config["clusters"][0]["cluster"] |= {"certificate-authority-data": roots, "tls-server-name": "api.test"}
        return saved(tmp_path, config)

    with FaultProxy(cluster, certificate_and_key=tmp_path / "server.pem") as front:
        async with (
            connect(trusting(issuing)) as own,
            connect_to(read_kubeconfig(trusting(issuing).read_bytes())) as far,
        ):
            assert (await admitted(own), await admitted(far)) == (True, True)
        async with connect(trusting(make_ca("Sibling", root))) as api:
            with pytest.raises(ApiError, match="certificate verify failed"):
                await admitted(api)


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [("example.org, 127.0.0.0/8", True), ("127.0.0.9/24", True), ("127.0.0.1", True), ("10.0.0.0/8,::/0,a/b", False)],
)
async def test_only_a_server_inside_a_cidr_of_no_proxy_is_reached_directly(cluster, monkeypatch, no_proxy, direct):
    unused = free_port()
    for name, value in {"https_proxy": f"http://127.0.0.1:{unused}", "no_proxy": no_proxy}.items():
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(name.upper(), value)
    async with connect(cluster.kubeconfig()) as api:
        if direct:
            assert await admitted(api)
        else:
            with pytest.raises(ApiError, match=f"127.0.0.1:{unused}"):
                await admitted(api)


@pytest.mark.parametrize("in_cluster", [False, True])
async def test_a_token_file_may_have_a_byte_order_mark(cluster, tmp_path, monkeypatch, in_cluster):
    (tmp_path / "token").write_bytes(codecs.BOM_UTF8 + cluster.admin_token.encode() + b"\r\n")
    loader = "kubernetes.aio.config.incluster_config"
    monkeypatch.setattr(f"{loader}.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(f"{loader}.SERVICE_CERT_FILENAME", str(cluster.certificate_file))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    async with connect(None if in_cluster else with_user(cluster, tmp_path, {"tokenFile": "token"})) as api:
        assert await admitted(api)


async def test_a_token_file_in_utf_16_is_named_as_the_cause(cluster, tmp_path):
    (tmp_path / "token").write_text(cluster.admin_token, encoding="utf-16")
    with pytest.raises(ApiError, match="not UTF-8"):
        await connect(with_user(cluster, tmp_path, {"tokenFile": "token"})).__aenter__()


async def test_a_token_file_that_is_emptied_leaves_the_last_token_in_use(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("citadel.kube.client._RELOAD_SECONDS", 0)
    (tmp_path / "token").write_text(cluster.admin_token)
    async with connect(with_user(cluster, tmp_path, {"tokenFile": "token"})) as api:
        (tmp_path / "token").write_text("")
        assert await admitted(api)


async def test_a_kubeconfig_that_is_slow_to_read_does_not_stop_the_event_loop(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("citadel.kube.client._RELOAD_SECONDS", 0)
    token, opened, loop_ran = tmp_path / "token", threading.Event(), threading.Event()
    token.write_text(cluster.admin_token)

    def write_once_the_loop_has_run():
        with token.open("w") as pipe:  # This returns when Citadel has opened the other end.
            opened.set()
            in_time = loop_ran.wait(5)
            pipe.write(cluster.admin_token)
        return in_time

    async with connect(with_user(cluster, tmp_path, {"tokenFile": "token"})) as api:
        token.unlink()
        os.mkfifo(token)
        writing = asyncio.get_running_loop().run_in_executor(None, write_once_the_loop_has_run)
        request = asyncio.create_task(admitted(api))
        try:
            await until(opened.is_set)
            loop_ran.set()
            assert (await writing, await request) == (True, True)
        finally:
            os.close(os.open(token, os.O_RDONLY | os.O_NONBLOCK))  # Frees the writer if Citadel never read.


def plugin(folder, code):
    (folder / "plugin.py").write_text(code)
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": [str(folder / "plugin.py")]}}


def printing(**status):
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    return f"print({json.dumps(credential)!r})"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise SystemExit('hunter2')", "exited with status 1"),
        ("print('hunter2')", "gave no credentials"),
        (printing(), "gave no credentials"),
        (printing(clientCertificateData="hunter2"), "gave no credentials"),
    ],
)
async def test_a_plugin_that_fails_at_start_is_named_and_never_quoted(cluster, tmp_path, caplog, code, cause):
    with pytest.raises(ApiError, match=f"exec plugin '{sys.executable}' {cause}") as caught:
        await connect(with_user(cluster, tmp_path, plugin(tmp_path, code))).__aenter__()
    assert "hunter2" not in str(caught.value) + caplog.text


async def test_a_plugin_that_is_not_installed_is_named(cluster, tmp_path):
    user = plugin(tmp_path, "")
    user["exec"]["command"] = str(tmp_path / "absent")
    with pytest.raises(ApiError, match="absent' cannot be run"):
        await connect(with_user(cluster, tmp_path, user)).__aenter__()


async def test_a_plugin_that_fails_later_leaves_its_last_token_in_use(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("citadel.kube.client._RELOAD_SECONDS", 0)
    async with connect(with_user(cluster, tmp_path, plugin(tmp_path, printing(token=cluster.admin_token)))) as api:
        assert await admitted(api)
        plugin(tmp_path, "raise SystemExit(1)")
        assert await admitted(api)


async def test_a_client_certificate_from_a_plugin_is_loaded(cluster, tmp_path):
    pair = {
        "clientCertificateData": cluster.certificate_file.read_text(),
        "clientKeyData": private_pem(ec_key()).decode(),
    }
    with pytest.raises(ApiError, match="KEY_VALUES_MISMATCH"):
        await connect(with_user(cluster, tmp_path, plugin(tmp_path, printing(**pair)))).__aenter__()
