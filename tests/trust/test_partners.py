from dataclasses import replace
from datetime import timedelta
from itertools import pairwise

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from citadel.errors import CitadelError
from citadel.pki.bundles import Bundle, bundle_bytes, parse_bundle
from citadel.report.status import warnings
from citadel.trust.own_bundle import own_bundle
from citadel.trust.partners import MAX_PARTNERS, is_due, trusted_bundles, with_partner, with_poll, without_partner
from citadel.trust.recovery import restored_state
from citadel.trust.state import Partner, Restore
from tests.testbed.authorities import make_ca
from tests.testbed.builders import with_fields
from tests.trust.world import DAY, MINUTE, Holder

DOMAIN, URL = "partner.example", "https://partner.example/"


@pytest.fixture
def partner(world):
    world.start()
    added = Partner(DOMAIN, Bundle((world.ca("partner").certificate,), refresh_hint=5 * MINUTE), URL)
    world.change(lambda state, now: with_partner(state, added, now))
    return world.state.federation.partners[0]


def test_a_partners_roots_never_reach_the_flat_bundle_or_our_own(world, partner):
    world.sync()
    assert world.state.federation.partners == (partner,)
    assert partner.bundle.roots[0] not in (*world.issue().bundle, *own_bundle(world.state).roots)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"domain": "cluster.local"}, "own trust domain"),
        ({"endpoint_id": "spiffe://other.example/endpoint"}, "not a SPIFFE ID in partner.example"),
        ({"domain": "new.example", "bundle": None, "endpoint_id": "spiffe://new.example/e"}, "--bundle"),
    ],
)
def test_a_partner_that_cannot_be_followed_safely_is_refused(world, partner, changes, cause):
    with pytest.raises(CitadelError, match=cause):
        with_partner(world.state, replace(partner, **changes), world.now)


def test_partners_past_the_limit_are_refused(world, partner):
    state = world.state
    for number in range(MAX_PARTNERS - 1):
        state = with_partner(state, replace(partner, domain=f"p{number}"), world.now)
    with pytest.raises(CitadelError, match="at most 16"):
        with_partner(state, replace(partner, domain="more"), world.now)


def test_a_partner_whose_domain_becomes_ours_is_ignored(world, partner):
    state = replace(world.state, policy=replace(world.policy, aliases=(DOMAIN,)))
    assert trusted_bundles(state) == {}
    assert any("is also a name of this mesh" in warning for warning in warnings(state, world.now))


def test_a_failed_poll_or_a_bad_bundle_keeps_the_last_good_one_and_warns(world, partner):
    for result, cause in (
        (CitadelError("it is down"), "it is down"),
        (Bundle((world.issue().leaf,)), "cannot be a root"),
    ):
        state = with_poll(world.state, partner, result, world.now)
        assert trusted_bundles(state) == {DOMAIN: partner.bundle}
        assert any(cause in warning for warning in warnings(state, world.now))
        assert not is_due(state.federation.partners[0], state.policy, world.now + 4 * MINUTE)
        assert is_due(state.federation.partners[0], state.policy, world.now + 5 * MINUTE)


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ({"name": "a", "more": [x509.SubjectAlternativeName([x509.UniformResourceIdentifier("a b")])]}, "malformed"),
        ({"name": "a", "key": ec.generate_private_key(ec.SECP256K1())}, "secp256k1"),
    ],
    ids=["Go cannot parse it", "Envoy cannot use it"],
)
def test_a_partners_root_that_could_stop_our_own_workloads_is_refused(world, partner, root, cause):
    state = with_poll(world.state, partner, Bundle((make_ca(**root).certificate,)), world.now)
    assert trusted_bundles(state) == {DOMAIN: partner.bundle}
    assert cause in state.federation.partners[0].problem


def test_partners_whose_names_would_crowd_each_handshake_are_refused(world, partner):
    long, state = [make_ca(f"{number},OU={'b' * 3100}").certificate for number in range(16)], world.state
    state = with_partner(state, Partner("other.example", Bundle(tuple(long[:8]))), world.now)
    state = with_poll(state, partner, Bundle(tuple(long[8:])), world.now)
    assert trusted_bundles(state)[DOMAIN] == partner.bundle
    assert "names of all partners' roots would be over the limit" in state.federation.partners[0].problem


def test_an_empty_bundle_withdraws_all_trust_and_warns(world, partner):
    state = with_poll(world.state, partner, Bundle(), world.now)
    assert trusted_bundles(state) == {DOMAIN: Bundle()}
    assert any("has no key" in warning for warning in warnings(state, world.now))


def test_a_partners_root_that_is_also_an_extra_root_is_warned_of(world, partner):
    states = world.state, with_fields(world.state, extra_roots=partner.bundle.roots)
    assert [any("also in --extra-roots" in each for each in warnings(state, world.now)) for state in states] == [
        False,
        True,
    ]


def test_a_poll_does_not_undo_what_an_operator_did_meanwhile(world, partner):
    fetched = Bundle((world.ca("stolen").certificate,))
    removed = without_partner(world.state, DOMAIN, world.now)
    replaced = with_partner(world.state, replace(partner, bundle=Bundle()), world.now)
    for state in (removed, replaced):
        assert with_poll(state, partner, fetched, world.now) == state


@pytest.mark.parametrize(
    ("hint", "pause"), [(timedelta(seconds=1), MINUTE), (None, 5 * MINUTE), (300 * DAY, 60 * MINUTE)]
)
def test_a_hint_is_obeyed_only_within_bounds(world, hint, pause):
    polled = Partner(DOMAIN, Bundle(refresh_hint=hint), URL, polled=world.now)
    assert not is_due(polled, world.policy, world.now + pause - timedelta(seconds=1))
    assert is_due(polled, world.policy, world.now + pause)


@pytest.mark.slow
@pytest.mark.parametrize("offline", [False, True], ids=["with a cross-certificate", "by the slow path"])
def test_a_partner_that_polls_late_accepts_every_leaf_through_a_rotation(world, offline):
    world.policy = replace(world.policy, lifetime=2 * MINUTE, margin=MINUTE / 6, refresh_hint=5 * MINUTE)
    world.start()
    if offline:
        world.rotate(world.intermediate("first"))
        for _ in range(80):
            world.wait(MINUTE)
    bundles = [own_bundle(world.state).roots]
    new_root = world.rotate(world.intermediate("second") if offline else None)
    for _ in range(80):
        world.sync()
        bundles.append(own_bundle(world.state).roots)
        late = Holder(None, (), bundles[-25:][0])
        assert late.accepts(world.issue(), world.now)
        world.now += MINUTE
    assert bundles[-1] == (new_root,)


def test_the_sequence_number_rises_with_the_contents_and_otherwise_stands_still(world):
    world.policy = replace(world.policy, refresh_hint=5 * MINUTE)
    world.start()
    backup, seen = world.state, [own_bundle(world.state)]
    world.rotate()
    for _ in range(30):
        world.wait(DAY / 8)
        seen.append(own_bundle(world.state))
    seen.append(own_bundle(restored_state(backup, {}, Restore(world.now))))
    for before, after in pairwise(seen):
        assert after.sequence > before.sequence if after.roots != before.roots else after.sequence == before.sequence
    assert len({bundle.sequence for bundle in seen}) == 4


def test_an_earlier_bundle_is_ignored_and_reported_until_the_partner_is_added_again(world, partner):
    dropped, kept = partner.bundle.roots, (world.ca("next").certificate,)

    def polled(roots, sequence):
        world.change(
            lambda state, now: with_poll(state, state.federation.partners[0], Bundle(roots, sequence=sequence), now)
        )
        return trusted_bundles(world.state)[DOMAIN].roots

    assert [polled(kept, 9), polled(dropped, 8)] == [kept, kept]
    assert any("went back from 9 to 8" in warning for warning in warnings(world.state, world.now))
    assert [polled(kept, None), polled(dropped, 0), polled(kept, 9)] == [kept] * 3
    assert world.state.federation.partners[0].problem == ""
    world.change(lambda state, now: with_partner(state, replace(partner, bundle=None), now))
    assert polled(dropped, 1) == dropped


def test_expired_roots_are_dropped_before_a_bundle_is_counted_and_stored(world, partner):
    expired = tuple(make_ca(str(number), now=world.now - 2 * DAY, life=DAY).certificate for number in range(70))
    served = parse_bundle("its reply", bundle_bytes(Bundle((*expired, *partner.bundle.roots))))
    [polled] = with_poll(world.state, partner, served, world.now).federation.partners
    assert (polled.problem, polled.bundle.roots) == ("", partner.bundle.roots)
    lapsed = with_poll(world.state, partner, Bundle(expired), world.now)
    assert any("every root of the partner" in warning for warning in warnings(lapsed, world.now))


def test_a_reply_whose_only_root_is_skipped_leaves_the_last_bundle_and_names_the_key(world, partner):
    served = parse_bundle("its reply", bundle_bytes(partner.bundle).replace(b'"EC"', b'"ec"'))
    [polled] = with_poll(world.state, partner, served, world.now).federation.partners
    assert (polled.bundle, "key 1 (use 'x509-svid', kty 'ec')" in polled.problem) == (partner.bundle, True)
