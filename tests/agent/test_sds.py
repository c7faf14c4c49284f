import asyncio
from datetime import timedelta

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel._proto.discovery_pb2 import DeltaDiscoveryRequest, DiscoveryRequest
from citadel.agent import sds
from citadel.agent.sds import MAX_NAMES, Delta, StateOfTheWorld
from citadel.agent.secrets import TYPE_URL, Secret
from citadel.pki.pem import read_key
from tests.agent.clients import Sds, leaf_in, renew, roots_in, until
from tests.agent.scripted_ca import Root

BOTH = ["default", "ROOTCA"]


async def code_of(awaitable):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await awaitable
    return caught.value.code()


async def test_a_stream_gets_a_matching_key_and_chain_and_the_roots(ca, start, connect):
    await start()
    stream = await connect().subscribe(*BOTH)
    secrets = await stream.receive()
    key = read_key("key", secrets["default"].tls_certificate.private_key.inline_bytes)
    assert leaf_in(secrets["default"]).public_key() == key.public_key()
    assert roots_in(secrets["ROOTCA"]) == {ca.root.certificate}
    assert stream.last.type_url == stream.last.resources[0].type_url == TYPE_URL


async def test_a_stream_that_opens_before_the_ca_waits_for_it(ca, start, connect):
    ca.stop()
    agent = await start(wait=False)
    stream = await connect().subscribe("default")
    await until(lambda: agent.renewer.failures and agent.sds.names_in_use())
    assert "cannot reach the CA" in agent.unready()
    ca.start()
    assert list(await stream.receive()) == ["default"]
    assert agent.unready() is None


async def test_neither_an_ack_nor_a_nack_causes_a_push_or_a_signing(ca, start, connect, logs):
    agent = await start()
    stream = await connect().subscribe(*BOTH)
    await stream.receive()
    await stream.answer(resource_names=BOTH)
    await stream.answer(resource_names=BOTH, error_detail={"message": "KEY_VALUES_MISMATCH"})
    await stream.send(resource_names=BOTH)
    assert await stream.rest() == []
    assert (len(ca.calls), agent.sds.rejections) == (1, 1)
    assert [line["cause"] for line in logs("sds_rejected")] == ["KEY_VALUES_MISMATCH"]


async def test_a_renewal_pushes_only_what_changed_even_after_a_nack(start, connect):
    agent = await start()
    stream = await connect().subscribe(*BOTH)
    await stream.receive()
    await stream.answer(resource_names=BOTH, error_detail={"message": "no"})
    await renew(agent)
    pushed = await stream.receive()
    assert list(pushed) == ["default"]
    assert leaf_in(pushed["default"]) == agent.catalog.identity.chain[0]


async def test_names_follow_the_latest_request_and_a_stale_one_is_ignored(start, connect):
    agent = await start()
    stream = await connect().subscribe("default")
    await stream.receive()
    stale = stream.last.nonce
    await stream.answer(resource_names=BOTH)
    assert list(await stream.receive()) == ["ROOTCA"]
    await stream.answer(resource_names=[])
    await stream.send(resource_names=BOTH, response_nonce=stale)
    await until(lambda: not agent.sds.names_in_use())
    await renew(agent)
    assert await stream.rest() == []


@pytest.mark.parametrize("more", [{}, {"error_detail": {"message": "left over"}}])
async def test_a_reconnect_with_an_old_nonce_is_sent_the_same_version(start, connect, more):
    await start()
    first, second = await connect().subscribe("default"), connect().stream()
    await first.receive()
    await second.send(resource_names=["default"], response_nonce="17", version_info=first.last.version_info, **more)
    await second.receive()
    assert second.last.version_info == first.last.version_info


async def test_delta_sends_what_is_subscribed_and_not_what_a_reconnecting_client_has(start, connect):
    agent = await start()
    stream = connect().delta()
    await stream.send(resource_names_subscribe=BOTH)
    await stream.receive()
    versions = {item.name: item.version for item in stream.last.resources}
    await stream.answer()
    await stream.send(resource_names_subscribe=["ROOTCA"], resource_names_unsubscribe=["default"])
    assert list(await stream.receive()) == ["ROOTCA"]
    await renew(agent)
    assert await stream.rest() == []

    again = connect().delta()
    await again.send(resource_names_subscribe=BOTH, initial_resource_versions=versions)
    assert [list(secrets) for secrets in await again.rest()] == [["default"]]


@pytest.mark.parametrize("name", ["other", "", "*", "Default", "file-root:", "file-cert:a", "file-root:a\0b"])
async def test_an_unknown_name_yields_nothing_and_spares_the_stream(start, connect, logs, name):
    await start()
    stream = await connect().subscribe(name, "ROOTCA")
    assert [list(secrets) for secrets in await stream.rest()] == [["ROOTCA"]]
    assert len(logs("sds_not_served")) == 1
    assert await code_of(connect().fetch(name)) == grpc.StatusCode.NOT_FOUND


async def test_no_names_is_not_a_wildcard_and_other_types_get_no_secret(start, connect):
    await start()
    stream = await connect().subscribe()
    await stream.send(type_url="type.googleapis.com/envoy.config.cluster.v3.Cluster", resource_names=["default"])
    assert await stream.rest() == []
    assert await code_of(connect().fetch()) == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_fetch_says_when_there_is_nothing_yet(ca, start, connect, monkeypatch):
    monkeypatch.setattr(sds, "PATIENCE", timedelta(0))
    ca.stop()
    await start(wait=False)
    assert await code_of(connect().fetch("default")) == grpc.StatusCode.UNAVAILABLE


async def test_a_broken_client_loses_only_its_own_stream(start, connect):
    agent = await start()
    client = connect()
    good, garbled = await client.subscribe("default"), client.stream()
    await good.receive()
    await garbled.call.write(b"\xff\xff\xff")
    assert await code_of(garbled.receive()) == grpc.StatusCode.INVALID_ARGUMENT
    names = ["ROOTCA", *map(str, range(MAX_NAMES))]
    assert await (await client.subscribe(*names[:-1])).receive()
    assert await code_of((await client.subscribe(*names)).receive()) == grpc.StatusCode.INVALID_ARGUMENT
    await renew(agent)
    assert leaf_in((await good.receive())["default"]) == agent.catalog.identity.chain[0]


async def test_a_client_that_never_reads_delays_no_other_and_is_forgotten_when_it_leaves(ca, start, connect, settings):
    agent = await start()
    small_window = [("grpc.http2.lookahead_bytes", 1), ("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(f"unix:{settings.socket}", small_window) as channel:
        await Sds(channel).subscribe("default")
        stream = await connect().subscribe("default")
        await stream.receive()
        for _ in range(200):
            agent.catalog.publish(ca.root.identity())
            assert leaf_in((await stream.receive())["default"]) == agent.catalog.identity.chain[0]
        assert min(each._responses for each in agent.sds.subscriptions) < 200, "the slow stream never blocked"
    await until(lambda: len(agent.sds.subscriptions) == 1)


async def test_when_root_and_leaf_change_together_both_arrive_in_a_safe_order(ca, start, connect, monkeypatch):
    monkeypatch.setattr(sds, "_ANSWER_PATIENCE", timedelta(minutes=1))
    agent = await start()
    leaves, roots = await connect().subscribe("default"), await connect().subscribe("ROOTCA")
    for stream, name in ((leaves, "default"), (roots, "ROOTCA")):
        await stream.receive()
        await stream.answer(resource_names=[name])
    old, ca.root = ca.root, Root()
    ca.bundle = [ca.root]
    renewing = asyncio.create_task(renew(agent))

    assert roots_in((await roots.receive())["ROOTCA"]) == {old.certificate, ca.root.certificate}
    assert leaf_in((await connect().fetch("default"))["default"]).issuer == old.certificate.subject
    await roots.answer(resource_names=["ROOTCA"])
    assert leaf_in((await leaves.receive())["default"]).issuer == ca.root.certificate.subject
    assert old.certificate in roots_in((await connect().fetch("ROOTCA"))["ROOTCA"])
    await leaves.answer(resource_names=["default"])
    assert roots_in((await roots.receive())["ROOTCA"]) == {ca.root.certificate}
    await renewing


async def test_a_client_that_never_answers_cannot_stop_a_change_of_roots(ca, start, connect):
    agent = await start()
    await (await connect().subscribe("ROOTCA")).receive()
    ca.bundle.append(Root())
    await renew(agent)
    assert len(roots_in((await connect().fetch("ROOTCA"))["ROOTCA"])) == 2


names = st.lists(st.sampled_from([*BOTH, "other"]), max_size=3)
nonces = st.sampled_from(["", "0", "1", "2", "old"])
conversations = st.one_of(
    st.tuples(
        st.builds(StateOfTheWorld), st.lists(st.builds(DiscoveryRequest, resource_names=names, response_nonce=nonces))
    ),
    st.tuples(
        st.builds(Delta),
        st.lists(
            st.builds(
                DeltaDiscoveryRequest,
                resource_names_subscribe=names,
                resource_names_unsubscribe=names,
                response_nonce=nonces,
            )
        ),
    ),
)


@given(conversations)
def test_any_request_gets_at_most_one_response_and_only_names_that_were_asked_for(conversation):
    subscription, requests = conversation
    secrets, asked = [Secret(name, "v1", b"") for name in BOTH], set()
    for request in requests:
        asked.update(getattr(request, "resource_names", None) or getattr(request, "resource_names_subscribe", ()))
        subscription.receive(request)
        if lacking := subscription.lacking(secrets):
            assert {secret.name for secret in lacking} <= asked
            subscription.respond(lacking)
        assert subscription.lacking(secrets) == []
