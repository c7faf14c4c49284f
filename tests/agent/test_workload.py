from datetime import timedelta

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from citadel._proto.workload_pb2 import JWTSVIDRequest, X509BundlesResponse
from citadel.agent import workload
from tests.agent.clients import renew
from tests.agent.scripted_ca import Root

HEADER = (("workload.spiffe.io", "true"),)


def call(client, method, headers=HEADER, request=b""):
    kind = client.channel.unary_unary if method.endswith("JWTSVID") else client.channel.unary_stream
    return kind(f"/SpiffeWorkloadAPI/{method}")(request, metadata=headers, timeout=30)


@pytest.mark.parametrize("headers", [(), (("workload.spiffe.io", "TRUE"),), HEADER * 2])
async def test_a_call_without_the_header_is_refused(start, connect, headers):
    await start()
    for method in ("FetchX509SVID", "FetchX509Bundles", "FetchJWTBundles", "FetchJWTSVID", "ValidateJWTSVID"):
        refused = call(connect(), method, headers)
        assert await refused.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "send the header" in await refused.details()


async def test_no_certificate_is_unavailable(ca, start, connect, monkeypatch):
    monkeypatch.setattr(workload, "PATIENCE", timedelta(0))
    ca.stop()
    await start(wait=False)
    assert await call(connect(), "FetchX509SVID").code() == grpc.StatusCode.UNAVAILABLE
    assert await call(connect(), "FetchJWTBundles").code() == grpc.StatusCode.UNAVAILABLE
    assert await call(connect(), "FetchJWTSVID").code() == grpc.StatusCode.UNAVAILABLE


async def test_under_istiod_there_is_no_jwt_svid_and_the_workload_is_told_why(start, connect):
    await start()
    refused = call(connect(), "FetchJWTSVID", request=JWTSVIDRequest(audience=["vault"]).SerializeToString())
    assert await refused.code() == grpc.StatusCode.PERMISSION_DENIED
    assert "it is istiod" in await refused.details()


async def test_bundles_carry_the_crl_and_are_sent_only_when_they_change(ca, start, connect, tmp_path):
    crl = ca.root.crl(7).public_bytes(Encoding.DER)
    (tmp_path / "crl").write_bytes(crl)
    agent = await start(crl_file=tmp_path / "crl")
    stream = call(connect(), "FetchX509Bundles")
    assert X509BundlesResponse.FromString(await stream.read()).crl == [crl]
    await renew(agent)
    ca.bundle.append(Root())
    await renew(agent)
    both = b"".join(root.certificate.public_bytes(Encoding.DER) for root in ca.bundle)
    assert X509BundlesResponse.FromString(await stream.read()).bundles == {"spiffe://cluster.local": both}
