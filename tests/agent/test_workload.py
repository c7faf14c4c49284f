from datetime import timedelta

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from citadel._proto.workload_pb2 import X509BundlesResponse
from citadel.agent import workload
from tests.agent.clients import renew
from tests.agent.scripted_ca import Root

HEADER = (("workload.spiffe.io", "true"),)


def call(client, method, headers=HEADER):
    return client.channel.unary_stream(f"/SpiffeWorkloadAPI/{method}")(b"", metadata=headers, timeout=30)


@pytest.mark.parametrize("headers", [(), (("workload.spiffe.io", "TRUE"),), HEADER * 2])
@pytest.mark.parametrize("method", ["FetchX509SVID", "FetchX509Bundles"])
async def test_a_call_without_the_header_is_refused(start, connect, method, headers):
    await start()
    assert await call(connect(), method, headers).code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_no_certificate_is_unavailable_and_jwts_are_unimplemented(ca, start, connect, monkeypatch):
    monkeypatch.setattr(workload, "PATIENCE", timedelta(0))
    ca.stop()
    await start(wait=False)
    assert await call(connect(), "FetchX509SVID").code() == grpc.StatusCode.UNAVAILABLE
    assert await call(connect(), "FetchJWTBundles").code() == grpc.StatusCode.UNIMPLEMENTED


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
