"""Every TLS client takes the certificates that Go programs take, whichever Python runs it."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager
from datetime import timedelta
from ipaddress import ip_address

import grpc
import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from citadel.auth.settings import JwtRule
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.federation.fetch import fetch_bundle
from citadel.kube.credentials import Endpoint, load_endpoint
from citadel.pki.bundles import Bundle
from citadel.trust.state import Partner
from citadel.upstream.settings import VaultSettings
from citadel.upstream.vault import VaultUpstream
from tests.testbed.authorities import pem, private_pem
from tests.testbed.ca import Ca
from tests.testbed.gate import open_gate
from tests.testbed.kube import ec_key

ENDPOINT_ID = "spiffe://partner.example/bundles"


def bare(name, issuer, *extensions):
    """A certificate and its key, with no key usage and no key identifiers, as `openssl x509 -req` once made them."""
    key, subject = ec_key(), x509.Name.from_rfc4514_string(f"CN={name}")
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    start, end = utc_now() - timedelta(hours=1), utc_now() + timedelta(days=1)
    draft = x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number(), start, end)
    for extension in extensions or [x509.BasicConstraints(True, None)]:
        draft = draft.add_extension(extension, critical=not extensions)
    return draft.sign(issuer_key, hashes.SHA256()), key


@asynccontextmanager
async def serving(issuer, folder):
    """Yields an HTTPS address, and the requests that have reached it."""
    names = [x509.IPAddress(ip_address("127.0.0.1")), x509.UniformResourceIdentifier(ENDPOINT_ID)]
    leaf, key = bare("server", issuer, x509.SubjectAlternativeName(names))
    (folder / "server.pem").write_bytes(pem(leaf) + private_pem(key))
    context, app, requests = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), web.Application(), []
    context.load_cert_chain(folder / "server.pem")

    async def answer(request):
        requests.append(request.path)
        return web.Response(status=404)

    app.router.add_route("*", "/{path:.*}", answer)
    server = TestServer(app, host="127.0.0.1")
    await server.start_server(ssl=context)
    try:
        yield f"https://127.0.0.1:{server.port}", requests
    finally:
        await server.close()


async def vault(url, anchor, file, by_file=True):
    (token := file.with_name("token")).write_text("made-up")
    with pytest.raises(CitadelError):
        await VaultUpstream(VaultSettings(url, "pki", token, ca_file=file if by_file else None)).check()


async def partner(url, **fields):
    with pytest.raises(CitadelError):
        await fetch_bundle(Partner("partner.example", url=url, **fields))


async def oidc_issuer(url, anchor, file):
    async with open_gate(jwt_rule=JwtRule(url, ("mesh",))) as gate:
        await gate.verdict(jwt.encode({"iss": url}, ec_key(), "ES256"))


async def api_server(url, anchor, file):
    transport = (await load_endpoint(Endpoint(url, roots=pem(anchor).decode()))).transport
    try:
        await transport.request("GET", url)
    except ssl.SSLCertVerificationError:
        pass
    finally:
        await transport.close()


GIVEN_ROOTS = {
    "vault": vault,
    "https_web": lambda url, anchor, file: partner(url, web_roots=(anchor,)),
    "https_spiffe": lambda url, anchor, file: partner(url, endpoint_id=ENDPOINT_ID, bundle=Bundle((anchor,))),
    "api_server": api_server,
}
SYSTEM_ROOTS = {
    "vault_by_system": lambda *given: vault(*given, by_file=False),
    "https_web_by_system": lambda url, anchor, file: partner(url),
    "oidc_issuer": oidc_issuer,
}


@pytest.mark.slow
async def test_an_issuer_under_a_private_ca_is_explained_to_the_operator_and_not_to_the_caller(tmp_path):
    async with serving(bare("root", None), tmp_path) as (url, _):
        token = jwt.encode({"iss": url}, ec_key(), "ES256")

        def ask():
            rule = json.dumps({"issuer": url, "audiences": ["mesh"]})
            with Ca(tmp_path, env={"JWT_RULE": rule}) as ca, pytest.raises(grpc.RpcError) as caught:
                ca.sign(token)
            return caught.value.details(), ca.events("refused")

        told, (line,) = await asyncio.to_thread(ask)
    assert ("private CA" in str(line), "SSL_CERT_FILE" in str(line), "_ssl.c" in str(line)) == (True, True, False)
    assert (line["request_id"] in told, url in told, "SSL_CERT_FILE" in told) == (True, False, False)


@pytest.mark.parametrize("anchored_at", ["root", "intermediate", "stranger"])
@pytest.mark.parametrize("client", [*GIVEN_ROOTS, *SYSTEM_ROOTS])
async def test_every_client_takes_a_bare_private_ca_and_no_other(client, anchored_at, tmp_path, monkeypatch):
    root = bare("root", None)
    issuer = bare("intermediate", root) if anchored_at == "intermediate" else root
    anchor = (bare("root", None) if anchored_at == "stranger" else issuer)[0]
    (file := tmp_path / "anchor.pem").write_bytes(pem(anchor))
    # Roots that are given replace the system's, so there the system's would admit the server.
    (system := tmp_path / "system.pem").write_bytes(pem(anchor if client in SYSTEM_ROOTS else root[0]))
    monkeypatch.setenv("SSL_CERT_FILE", str(system))
    monkeypatch.setattr("citadel.auth.tokens._PAUSE_SECONDS", 0.05)
    async with serving(issuer, tmp_path) as (url, requests):
        await (GIVEN_ROOTS | SYSTEM_ROOTS)[client](url, anchor, file)
    assert bool(requests) == (anchored_at != "stranger")
