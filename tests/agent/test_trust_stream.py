"""What the agent does with trust updates, in whatever order and state they come."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given
from hypothesis import strategies as st

from citadel._proto.secret_pb2 import SPIFFECertValidatorConfig
from citadel._proto.workload_pb2 import X509BundlesResponse, X509SVIDResponse
from citadel.agent import run, schedule, stream
from citadel.agent.output import read_identity, write_identity
from citadel.agent.trust import LatestUpdate, under_update, usable_revocations
from citadel.agent.update import Revocations, TrustUpdate
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.files import write_file
from citadel.pki.bundles import Bundle, bundle_bytes
from citadel.pki.crl import crls_pem
from citadel.pki.pem import parse_crls
from tests.agent.clients import renew, roots_in, until
from tests.agent.scripted_ca import DAY, Root, pem
from tests.agent.streaming_ca import StreamingCa, update

DOWN, ABSENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED


@pytest.fixture
def ca(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "HURRY", timedelta(milliseconds=20))
    scripted = StreamingCa(tmp_path / "ca-root.pem").start()
    yield scripted
    scripted.stop()


@pytest.fixture
def follow(start):
    async def follow(**changes):
        agent = await start(**changes)
        await until(lambda: agent.stream.connected)
        return agent

    return follow


def trusted(agent):
    return set(agent.catalog.identity.roots)


def certificates(*roots):
    return {root.certificate for root in roots}


def jwt_keys(*names):
    return bundle_bytes(Bundle(jwt_keys={name: Root().certificate.public_key() for name in names}))


def jwt_key_ids(identity):
    return set(identity.update.jwt_keys)


def crls_in(secret):
    return parse_crls(secret.validation_context.crl.inline_bytes)


async def test_pushed_crls_reach_sds_the_workload_api_and_files_and_leave_nothing_behind(ca, follow, connect, tmp_path):
    out, client = tmp_path / "out", connect()
    agent = await follow(output_certs=out)
    plain = (await client.fetch("ROOTCA"))["ROOTCA"]
    ca.move_to(2, [ca.root], crls=[crl := ca.root.crl(7)])
    await until(lambda: agent.unready() is None and (out / "ca-crl.pem").read_bytes())

    secret = (await client.fetch("ROOTCA"))["ROOTCA"]
    assert (crls_in(secret), secret.validation_context.only_verify_leaf_cert_crl) == ((crl,), False)
    for method, response in (("FetchX509SVID", X509SVIDResponse), ("FetchX509Bundles", X509BundlesResponse)):
        call = client.channel.unary_stream(f"/SpiffeWorkloadAPI/{method}", response_deserializer=response.FromString)
        assert (await call(b"", metadata=[("workload.spiffe.io", "true")]).read()).crl == [
            crl.public_bytes(Encoding.DER)
        ]
    assert [(out / name).read_bytes() for name in ("ca-crl.pem", "leaf-crl.pem")] == [crls_pem([crl])] * 2

    ca.move_to(3, [ca.root])
    await until(lambda: (out / "ca-crl.pem").read_bytes() == (out / "leaf-crl.pem").read_bytes() == b"")
    assert (await client.fetch("ROOTCA"))["ROOTCA"] == plain
    assert not plain.validation_context.HasField("crl")
    assert len(ca.calls) == 1


async def test_a_set_for_leaves_alone_goes_only_where_leaves_alone_are_checked(ca, follow, connect, tmp_path):
    ca.move_to(2, [ca.root], crls=[crl := ca.root.crl(7)], leaf_only=True)
    agent = await follow(output_certs=(out := tmp_path / "out"))
    await until(lambda: agent.unready() is None)
    assert (await connect().fetch("ROOTCA"))["ROOTCA"].validation_context.only_verify_leaf_cert_crl
    assert [(out / name).read_bytes() for name in ("ca-crl.pem", "leaf-crl.pem")] == [b"", crls_pem([crl])]


@pytest.mark.parametrize("leaf_only", [False, True])
async def test_the_spiffe_validator_gets_only_a_set_that_covers_whole_chains(ca, follow, connect, logs, leaf_only):
    ca.move_to(2, [ca.root], crls=[crl := ca.root.crl(7)], leaf_only=leaf_only)
    await follow(spiffe_validator=True)
    packed = (await connect().fetch("ROOTCA"))["ROOTCA"].validation_context.custom_validator_config.typed_config
    bundle = SPIFFECertValidatorConfig.FromString(packed.value).trust_domains[0].trust_bundle.inline_bytes
    assert bundle == pem(ca.root.certificate).encode() + (b"" if leaf_only else crls_pem([crl]))
    assert ["--spiffe-validator" in line["cause"] for line in logs("crls_withheld")] == [True] * leaf_only


async def test_beside_a_crl_file_whole_chains_are_checked_and_each_ca_has_one_crl(ca, follow, connect, tmp_path):
    other, pushed = Root().crl(9), ca.root.crl(7, 8)
    write_file(tmp_path / "crl.pem", crls_pem([ca.root.crl(7), other]))
    ca.move_to(2, [ca.root], crls=[pushed], leaf_only=True)
    await follow(crl_file=tmp_path / "crl.pem")
    secret = (await connect().fetch("ROOTCA"))["ROOTCA"]
    assert (crls_in(secret), secret.validation_context.only_verify_leaf_cert_crl) == ((pushed, other), False)


async def test_roots_from_a_file_never_get_the_meshs_crls(ca, follow, connect, tmp_path):
    write_file(public := tmp_path / "public.pem", pem(Root().certificate).encode())
    ca.move_to(2, [ca.root], crls=[ca.root.crl(7)])
    await follow(secret_folders=(tmp_path,))
    secrets = await connect().fetch("ROOTCA", f"file-root:{public}")
    assert [secret.validation_context.HasField("crl") for secret in secrets.values()] == [True, False]


async def test_a_new_root_arrives_with_its_crl_in_one_response_and_without_a_renewal(ca, follow, connect):
    old, new = ca.root, Root()
    ca.move_to(2, [old], crls=[old.crl(7)])
    await follow()
    envoy = await connect().subscribe("ROOTCA")
    await envoy.receive()
    await envoy.answer(resource_names=["ROOTCA"])
    ca.move_to(3, [old, new], crls=(crls := (old.crl(7), new.crl())))
    secret = (await envoy.receive())["ROOTCA"]
    assert (roots_in(secret), crls_in(secret), len(ca.calls)) == (certificates(old, new), crls, 1)


@pytest.mark.slow
async def test_a_renewal_with_the_stream_down_brings_the_crls_of_its_signer_before_its_leaf(ca, follow, connect):
    old, new = ca.root, Root()
    ca.move_to(2, [old], crls=[old.crl(7)])
    agent = await follow()
    envoy = await connect().subscribe("ROOTCA", "default")
    await envoy.receive()
    ca.pushed = DOWN
    await until(lambda: not agent.stream.connected)
    ca.reply_with(3, [new, old], crls=(crls := (old.crl(7), new.crl())))
    await renew_under_update(agent)
    first, second = await envoy.receive(), await envoy.receive()
    assert (list(first), list(second)) == (["ROOTCA"], ["default"])
    assert (roots_in(first["ROOTCA"]), crls_in(first["ROOTCA"])) == (certificates(old, new), crls)


async def renew_under_update(agent):
    before = agent.renewer.successes
    agent.renewer.hurry("the test says so")
    await until(lambda: agent.renewer.successes > before)
    await until(lambda: agent.catalog.identity.chain == agent.renewer.current.chain)


async def test_a_root_that_came_with_the_leaf_stays_until_the_early_renewal_works(ca, follow):
    old, new = ca.root, Root()
    agent = await follow()
    ca.signs = False
    ca.move_to(2, [new], signers=[new, old])
    await until(lambda: agent.renewer.failures)
    assert trusted(agent) == certificates(old, new)
    ca.signs = True
    await until(lambda: trusted(agent) == certificates(new))


@pytest.mark.parametrize("event", ["the signer is dropped", "the leaf is revoked"])
async def test_the_agent_renews_at_once_when_its_certificate_is_no_longer_good(ca, follow, logs, event):
    old, new = ca.root, Root()
    ca.move_to(2, [old, new])
    agent = await follow()
    leaf = agent.catalog.identity.chain[0]
    if event == "the signer is dropped":
        ca.move_to(3, [new, old], signers=[new])
    else:
        ca.move_to(3, [old, new], crls=[old.crl(leaf.serial_number), new.crl()])
    await until(lambda: agent.catalog.identity.chain[0] != leaf)
    assert (len(logs("renewing_early")), len(ca.calls)) == (1, 2)


async def test_after_an_emergency_the_announced_root_vouches_for_the_ca_until_the_root_file_changes(ca, follow):
    agent = await follow()
    ca.signs = False
    ca.move_to(2, [new := Root()])
    await until(lambda: agent.renewer.failures)
    ca.signs = True
    ca.start()
    await until(lambda: trusted(agent) == certificates(new) and agent.stream.connected)
    write_file(ca.root_file, pem(Root().certificate).encode())
    await until(lambda: "check --ca-root" in agent.renewer.problem and not agent.stream.connected)


async def test_all_that_hangs_on_a_root_goes_when_the_root_file_drops_it_and_returns_with_it(ca, follow, tmp_path):
    ca.move_to(2, [ca.root], jwt_keys=jwt_keys("old"))
    agent, given = await follow(output_certs=(out := tmp_path / "out")), Root().certificate
    await until(lambda: agent.unready() is None)
    write_file(ca.root_file, pem(given).encode())
    await until(lambda: (out / "root-cert.pem").read_text() == pem(given))
    assert (agent.catalog.identity.roots, agent.catalog.identity.update) == ((given,), None)
    assert agent.catalog.secret("default") is None
    write_file(ca.root_file, pem(ca.root.certificate).encode())
    await until(lambda: agent.unready() is None and "old" in agent.catalog.identity.jwt_keys["cluster.local"])


def test_an_agent_that_cannot_renew_after_an_emergency_keeps_the_crls_of_the_root_that_it_still_trusts():
    latest, old, new, now = LatestUpdate(), Root(), Root(), utc_now()
    identity, crl = old.identity(), old.crl(7)
    for message in update(1, [old], crls=[crl]), update(2, [new]), update(3, [new]):
        assert latest.offer_pushed(TrustUpdate.parse(message), identity, now)
        stored = TrustUpdate.parse(latest.update.message)
        assert usable_revocations(identity, stored, now, checks_whole_chain=False).crls == (crl,)


async def test_a_reply_from_a_lagging_replica_does_not_bring_a_dropped_root_back(ca, follow, logs):
    kept, dropped = ca.root, Root()
    ca.move_to(5, [kept], crls=[crl := kept.crl(7)])
    agent = await follow()
    ca.reply_with(4, [kept, dropped])
    await renew_until_failure(agent)
    assert "is behind another" in logs("renewal_failed")[0]["cause"]
    assert (trusted(agent), agent.catalog.crls) == (certificates(kept), (crl,))


async def renew_until_failure(agent):
    agent.renewer.hurry("the test says so")
    await until(lambda: agent.renewer.failures)


async def test_a_harmless_reply_from_a_lagging_replica_takes_no_root_or_crl_away(ca, follow):
    old, new = ca.root, Root()
    agent = await follow()
    ca.pushed = update(2, [old, new], crls=(crls := (old.crl(7), new.crl())))
    await until(lambda: agent.catalog.crls)
    await renew_under_update(agent)
    assert (trusted(agent), agent.catalog.crls) == (certificates(old, new), crls)


async def test_a_stream_from_a_lagging_replica_is_left_and_changes_nothing(ca, follow, logs):
    ca.move_to(5, [ca.root], crls=[crl := ca.root.crl(7)])
    agent = await follow()
    ca.pushed = update(4, [ca.root, Root()])
    await until(lambda: len(ca.streams) >= 3)
    assert (trusted(agent), agent.catalog.crls) == (certificates(ca.root), (crl,))
    assert ["is behind another" in line["cause"] for line in logs("trust_stream_lost")] == [True]


ROOTS = [Root() for _ in range(3)]
# A rotation and the start of the next: the signer, and the roots.
HISTORY = [[ROOTS[n] for n in epoch] for epoch in ([0], [0, 1], [1, 0], [1], [1, 2], [2, 1], [2])]
LEAVES = [
    replace(roots[0].identity(also_trusting=roots[1:]), update=TrustUpdate.parse(update(generation, roots)))
    for generation, roots in enumerate(HISTORY)
]


@pytest.mark.slow
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(LEAVES))))
def test_in_any_order_the_leafs_roots_and_the_newest_are_trusted_and_no_dropped_one_returns(arrivals):
    latest, current, now = LatestUpdate(), LEAVES[0], utc_now()
    latest.offer_reply(current, now)
    newest, before = current.update, set(current.roots)
    for pushed, arrival in arrivals:
        newest = max(newest, arrival.update, key=lambda each: each.generation)
        try:
            latest.offer_pushed(arrival.update, current, now) if pushed else latest.offer_reply(arrival, now)
            current = current if pushed else arrival
        except CitadelError:
            assert arrival.update.generation < newest.generation
        served = set(under_update(current, latest.update, Revocations()).roots)
        assert {*current.roots, *newest.roots} == served <= before | set(newest.roots)
        before = served


def test_an_older_state_is_believed_once_no_replica_could_still_be_lagging_and_another_state_at_once():
    latest, now, older = LatestUpdate(), utc_now(), LEAVES[1].update
    latest.offer(LEAVES[2].update, now)
    assert not latest.offer(older, now + older.max_staleness)
    assert latest.offer(older, now + older.max_staleness + timedelta(seconds=1))
    assert latest.offer(replace(LEAVES[0].update, state_id="another"), now + older.max_staleness)


async def test_the_crls_go_when_the_last_revoked_leaf_ends_even_with_the_ca_away(ca, follow, monkeypatch):
    ca.move_to(2, [ca.root], crls=[ca.root.crl(7)], until=utc_now() + DAY / 4)
    agent = await follow()
    ca.stop()
    await until(lambda: not agent.stream.connected)
    assert agent.catalog.crls
    monkeypatch.setattr(run, "utc_now", lambda: utc_now() + DAY / 4)
    await until(lambda: not agent.catalog.crls)


@pytest.mark.parametrize(
    ("days", "issuers", "cause"),
    [(2, [0, 1], "expired at"), (-2, [0, 1], "is not valid until"), (0, [0], "another key"), (0, [1], "another key")],
)
def test_crls_that_would_make_envoy_refuse_rightful_peers_are_not_passed_on(days, issuers, cause):
    given = TrustUpdate.parse(update(1, ROOTS[:2], crls=[ROOTS[n].crl(7) for n in issuers]))
    with pytest.raises(CitadelError, match=f"{cause}|add a CRL signed by" if days == 0 else cause):
        usable_revocations(LEAVES[1], given, utc_now() + days * DAY, checks_whole_chain=False)


async def test_a_damaged_update_changes_nothing(ca, follow, logs):
    ca.move_to(2, [ca.root], crls=[crl := ca.root.crl(7)])
    agent = await follow()
    ca.pushed = update(3, [ca.root]) + b"\x32\x01\n"  # one more CRL, which is a newline
    await until(lambda: logs("trust_stream_lost"))
    assert ("damaged" in logs("trust_stream_lost")[0]["cause"], agent.catalog.crls) == (True, (crl,))


async def test_an_agent_that_restarts_from_its_files_with_the_ca_away_keeps_its_crls(ca, settings, start, tmp_path):
    ca.move_to(2, [ca.root], crls=[crl := ca.root.crl(7)], leaf_only=True, until=utc_now() + DAY)
    async with run.running_agent(replace(settings, output_certs=tmp_path / "out")) as first:
        await until(lambda: first.unready() is None)
    ca.stop()
    agent = await start(output_certs=tmp_path / "out")
    assert (agent.catalog.identity, agent.catalog.crls) == (first.catalog.identity, (crl,))
    ca.move_to(3, [ca.root])
    ca.signs = False
    ca.start()
    await until(lambda: not agent.catalog.crls)


async def test_a_restart_with_the_ca_away_brings_no_dropped_jwt_key_back(ca, settings, start, tmp_path):
    ca.move_to(2, [ca.root], jwt_keys=jwt_keys("old"))
    async with run.running_agent(replace(settings, output_certs=(out := tmp_path / "out"))) as first:
        await until(lambda: first.unready() is None and first.stream.connected)
        written = (out / "..data").readlink()
        ca.move_to(3, [ca.root], jwt_keys=jwt_keys("new"))
        await until(lambda: (out / "..data").readlink() != written)
    ca.stop()
    assert jwt_key_ids((await start(output_certs=out)).catalog.identity) == {"new"}


def test_a_set_without_an_update_empties_the_crl_files_and_leaves_no_dead_link(tmp_path):
    write_identity(tmp_path, replace(LEAVES[0], revocations=Revocations((ROOTS[0].crl(7),))))
    write_identity(tmp_path, ROOTS[0].identity())
    assert [path.read_bytes() for path in tmp_path.glob("*-crl.pem")] == [b"", b""]
    assert read_identity(tmp_path, utc_now()).update is None


async def test_reconnecting_to_the_same_update_rewrites_no_file(ca, follow, tmp_path):
    agent = await follow(output_certs=(out := tmp_path / "out"))
    await until(lambda: agent.unready() is None)
    written, ca.pushed = (out / "..data").readlink(), DOWN
    await until(lambda: not agent.stream.connected)
    ca.move_to(9, [ca.root], margin_seconds=2)
    await until(lambda: agent.catalog.identity.update.generation == 9)
    await agent.renewer.step()
    assert (out / "..data").readlink() == written


@pytest.mark.slow
async def test_a_ca_that_is_rolled_back_withdraws_the_crls_by_a_reply_and_is_then_left_alone(ca, follow):
    ca.move_to(2, [ca.root], crls=[ca.root.crl(7)], staleness=1)
    agent = await follow()
    ca.pushed, ca.replied, ca.signs = ABSENT, b"", False
    await until(lambda: agent.renewer.failures)
    assert agent.catalog.crls, "a stale replica of the earlier release has no stream either, but it does not sign"
    ca.signs = True
    await until(lambda: not agent.catalog.crls)
    await renew(agent)
    tried = len(ca.streams)
    for _ in range(5):
        await renew(agent)
    assert len(ca.streams) <= tried + 1


@pytest.mark.slow
async def test_a_ca_without_a_stream_is_seldom_asked_and_is_followed_once_it_has_one(ca, start, logs, monkeypatch):
    monkeypatch.setattr(stream, "PROBE_INTERVAL", timedelta(seconds=1))
    later, ca.pushed, ca.replied = update(2, [ca.root], crls=[ca.root.crl(7)]), ABSENT, b""
    began = asyncio.get_running_loop().time()
    agent = await start()
    await until(lambda: len(ca.streams) >= 2)
    assert asyncio.get_running_loop().time() - began >= 1
    assert (logs("trust_stream_lost"), len(ca.calls)) == ([], 1)
    ca.pushed = later
    await until(lambda: agent.catalog.crls)


async def test_a_vm_opens_the_stream_with_its_certificate_and_others_with_their_token(ca, settings, follow):
    async with run.running_agent(replace(settings, cluster_id="east")):
        await until(lambda: ca.streams)
    (headers, shown), ca.streams = ca.streams[0], []
    assert (headers["authorization"], headers["clusterid"], shown) == ("Bearer shop/web", "east", None)
    agent = await follow(mtls_addr=ca.mtls_address)
    headers, shown = ca.streams[-1]
    assert ("authorization" in headers, shown) == (False, [pem(*agent.catalog.identity.chain).encode()])


@pytest.mark.parametrize("margin", [timedelta(seconds=2), timedelta(minutes=10), DAY])
def test_reconnections_back_off_with_wide_jitter_but_always_within_a_quarter_of_the_margin(margin):
    longest = [schedule.reconnection_delay(failures, margin, 0) for failures in range(100)]
    assert all(earlier <= later for earlier, later in pairwise(longest))
    assert longest[-1] == min(margin / 4, timedelta(seconds=30))
    assert schedule.reconnection_delay(0, margin, 1) < longest[0] / 5
