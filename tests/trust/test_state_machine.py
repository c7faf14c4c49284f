"""Whatever replicas, clients and operators do, no two unexpired leaves reject each other."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from citadel.ca.signer import make_request, meet
from citadel.errors import CitadelError, Refusal
from citadel.pki.answers import SourcedCertificates
from citadel.report import status
from citadel.trust import holds, planner, renewal, requests, rules, targets
from citadel.trust.answers import rotate_to_signed
from citadel.trust.clock import ClockCheck
from citadel.upstream.base import Undecided
from tests.testbed.authorities import cross_certificate, sign_request
from tests.trust.world import DAY, HOUR, MINUTE, Holder, Mount, World

pytestmark = pytest.mark.slow

REPLICAS = st.integers(0, 2)
SPANS = st.sampled_from(
    [MINUTE, 9 * MINUTE, 11 * MINUTE, 12 * HOUR, DAY, DAY + 19 * MINUTE, DAY + 21 * MINUTE, 3 * DAY]
)
FAULTS = st.sampled_from(["cut off", None, "read only", "replies lost"])
CLOCK_ERRORS = st.sampled_from([365 * DAY, -2 * DAY, 2 * DAY, HOUR, -HOUR, 9 * 365 * DAY, 11 * 365 * DAY])
UPSTREAM_FAULTS = st.sampled_from([None, None, None, CitadelError("sealed"), Undecided("approval")])
LIFETIMES = st.sampled_from([HOUR, DAY, DAY, 5 * DAY])


def renewed(state, now):
    return targets.renewed_target(state, meet(targets.renewal(state, now)))


class BrokenHandshake(AssertionError):
    pass


class Mesh(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.holders = {}
        self.outside_roots = {}
        self.istiod = None
        self.finished = False

    @initialize(
        origin=st.sampled_from(["generated", "root", "intermediate", "upstream"]),
        staleness=st.sampled_from([10**6, 10]),
        fault=FAULTS,
        store_has_clock=st.sampled_from([False, False, True]),
    )
    def start(self, origin, staleness, fault, store_has_clock):
        world = self.world
        world.store_has_clock = store_has_clock
        self.options = {"max_staleness": staleness * MINUTE}
        if origin == "upstream":
            world.add_upstream(lifetime=8 * DAY, roots=world.pin(world.corporation.issuer))
        elif origin != "generated":
            root = self._outside_root()
            self.options["cacerts"] = Mount((root if origin == "root" else world.ca("first", root)).files())
        for _ in range(3):
            world.start(**self.options)
        if "cacerts" in self.options:
            self.istiod = world.replicas[0].snapshot.issuer
        self.link_changes(2, fault, 5 * DAY)

    @rule(span=SPANS, lagging=st.sets(REPLICAS, max_size=2))
    def time_passes(self, span, lagging):
        """Nobody renews: the latest that a client can be is never."""
        self.world.now += span
        self.world.sync(*(each for number, each in enumerate(self.world.replicas) if number not in lagging))
        self._everyone_issues(HOUR)

    @rule(number=REPLICAS, ttl=LIFETIMES)
    def client_renews(self, number, ttl):
        with suppress(Refusal):
            self._join(self.world.issue(self.world.replicas[number], ttl))

    @rule()
    def istiod_signs_until_released(self):
        if self.istiod:
            self._join(Holder.of(self.istiod, self.world.now, self.world.now + DAY))

    @rule(number=REPLICAS, fault=FAULTS, ttl=LIFETIMES)
    def link_changes(self, number, fault, ttl):
        self.world.links[number].fault = fault
        self.client_renews(number, ttl)

    @rule(error=CLOCK_ERRORS, restarting=st.sets(REPLICAS, max_size=2), calm=st.booleans())
    def clock_steps_and_comes_back(self, error, restarting, calm):
        """No client is served meanwhile: to one with the right time, the CA's own certificate is out of date."""
        world = self.world
        if not calm and not world.state.rotating:
            self.operator_rotates("generated", 0, None)
        world.clock_error = error
        for number in restarting:
            self.replica_crashes(number)
        world.sync()
        world.wait(MINUTE)
        world.clock_error = 0 * DAY
        world.sync()
        self._everyone_issues(DAY)

    @rule(number=REPLICAS)
    def replica_crashes(self, number):
        self.world.start(at=number, **self.options)

    @rule(
        kind=st.sampled_from(["generated", "other root", "crossed", "same root", "same key"]),
        first=REPLICAS,
        life=st.sampled_from([3650 * DAY, 3650 * DAY, 4 * DAY]),
    )
    def operator_rotates(self, kind, first, life):
        world = self.world
        ours = self.outside_roots.get(world.state.newest.config.authority.root)
        with suppress(CitadelError):
            if kind == "generated":
                world.rotate()
            elif kind == "same key":
                world.change(lambda state, now: targets.want(state, *renewed(state, now), None, now, "test"))
            else:
                root = ours if ours and kind == "same root" else self._outside_root()
                cross = (
                    cross_certificate(root, ours, now=world.now, life=4 * DAY) if ours and kind == "crossed" else None
                )
                world.rotate(world.ca(f"intermediate {world.version}", root, life=life), cross=cross)
        world.sync(world.replicas[first])
        self._everyone_issues(DAY)

    @rule(fault=UPSTREAM_FAULTS, new_root=st.booleans(), asked=st.booleans())
    def upstream_renews(self, fault, new_root, asked):
        """The first time, this also moves the mesh to the upstream."""
        world = self.world
        world.corporation.fault = fault
        if new_root:
            world.corporation.issuer = self._outside_root()
            world.pin(world.corporation.issuer)
        if not world.policy.upstream:
            self.options.pop("cacerts", None)
            world.add_upstream(lifetime=8 * DAY, roots=world.pin(world.corporation.issuer))
            self.replica_crashes(0), self.replica_crashes(1)
        elif asked and world.state.policy.upstream:
            world.change(renewal.ask)
        world.settle()
        self._everyone_issues(DAY)

    @rule(same_root=st.booleans())
    def operator_has_a_request_signed(self, same_root):
        world = self.world
        if world.state.policy.upstream:
            return
        request = make_request(requests.request_need(world.state, world.policy, world.now))
        world.change(lambda state, now: requests.with_request(state, request, now))
        ours = self.outside_roots.get(world.state.newest.config.authority.root)
        chain = sign_request(request.csr, ours if ours and same_root else self._outside_root(), now=world.now)
        material = requests.by_hand(world.state, SourcedCertificates("chain", chain), None, "cluster.local", world.now)
        with suppress(CitadelError):
            world.change(lambda state, now: rotate_to_signed(state, material, now))
        world.sync()
        self._everyone_issues(DAY)

    @rule(first=REPLICAS)
    def operator_aborts(self, first):
        with suppress(CitadelError):
            self.world.change(targets.abort)
        self.world.sync(self.world.replicas[first])
        self._everyone_issues(DAY)

    @rule()
    def operator_releases(self):
        self.istiod = None
        with suppress(CitadelError):
            self.world.change(holds.release)

    @rule()
    def state_is_deleted(self):
        """Replicas 0 and 1 are made current first: what no survivor has read, nobody can write back."""
        world = self.world
        for link in world.links[:2]:
            link.fault = None
        world.sync(*world.replicas[:2] * 2)
        world.document = None
        world.sync(*reversed(world.replicas))

    @rule(number=REPLICAS, hold=st.booleans(), publishing=st.booleans())
    def replica_restarts_with_other_flags(self, number, hold, publishing):
        self.world.policy = replace(self.world.policy, hold=hold, publishing=publishing)
        self.replica_crashes(number)

    @rule()
    def publisher_catches_up(self):
        self.world.change(lambda state, now: holds.mark_published(state, state.newest.number, now))

    @invariant()
    def state_is_bounded(self):
        if self.world.document:
            state = self.world.state
            assert len(state.rotation.epochs) <= targets.MAX_EPOCHS + 4
            # Commands add keys, and only a replica that can write drops them.
            assert len(state.rotation.keys) <= len(state.rotation.epochs) + 2 or any(
                each.problem for each in self.world.replicas
            )
            assert len(self.world.document) < 512 * 1024

    def teardown(self):
        try:
            if self.world.document and not self.finished:
                self._rotation_ends_on_time()
        finally:
            self.world.close()

    def _rotation_ends_on_time(self):
        world, policy = self.world, self.world.policy
        for link in world.links:
            link.fault = None
        self.istiod, world.policy = None, replace(policy, hold=False, publishing=False, upstream="")
        for number in range(3):
            self.replica_crashes(number)
        while holds.oldest_held(world.state, world.now):
            self.operator_releases()
        world.sync()
        # At worst the slow path: the leaves already out, then two more waits of a lifetime each.
        deadline = max(
            world.now + policy.lifetime + policy.slack, *(epoch.horizon for epoch in world.state.rotation.epochs)
        )
        deadline += policy.margin + 2 * policy.reach + HOUR  # the hour is for a replica to believe its clock
        if world.state.target.authority.expiry < world.now + 30 * DAY:
            return  # it may end before its turn, and then only the operator can help
        while world.state.rotating:
            dates = [blocker.until for blocker in status.blockers(world.state, world.now) if blocker.until]
            world.wait(min(max(dates, default=world.now + MINUTE) - world.now, 12 * HOUR))
            self.client_renews(0, DAY)
            assert world.now <= deadline
        world.wait(6 * DAY)
        assert (len(world.state.rotation.epochs), len(world.state.rotation.keys)) == (1, 1)

    def _outside_root(self):
        root = self.world.ca(f"root {len(self.outside_roots)}")
        return self.outside_roots.setdefault(root.certificate, root)

    def _everyone_issues(self, ttl):
        for number in range(3):
            self.client_renews(number, ttl)

    def _join(self, holder):
        now = self.world.now
        self.holders = {key: other for key, other in self.holders.items() if other.end > now}
        for other in (*self.holders.values(), holder):
            if not holder.gets_on_with(other, now):
                self.finished = True
                raise BrokenHandshake(f"at {now}, {holder} and {other}")
        # Of the leaves that were answered alike, only the longest-lived can add anything.
        key = (holder.leaf.issuer, holder.chain, holder.bundle)
        self.holders[key] = max(holder, self.holders.get(key, holder), key=lambda each: each.end)


def explore(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(Mesh, settings=limits)


def test_no_two_unexpired_leaves_reject_each_other_and_every_rotation_ends():
    explore(60)


def test_the_search_finds_a_broken_handshake_without_rule_1(monkeypatch):
    def past_the_horizon(state, requested, now):
        return now + rules.allowed_lifetime(state, requested)

    monkeypatch.setattr(rules, "leaf_end", past_the_horizon)
    with pytest.raises(BrokenHandshake):
        explore(300)


def test_the_search_finds_a_broken_handshake_without_rule_2(monkeypatch):
    monkeypatch.setattr(planner, "may_join", lambda *_: True)
    monkeypatch.setattr(rules, "acceptance_lapses", lambda *_: None)
    with pytest.raises(BrokenHandshake):
        explore(300)


def test_the_search_finds_a_broken_handshake_if_the_clock_is_always_believed(monkeypatch):
    monkeypatch.setattr(ClockCheck, "after", lambda *_, **__: ClockCheck())
    monkeypatch.setattr(Mesh, "_rotation_ends_on_time", lambda _: None)  # it would walk to a horizon years ahead
    with pytest.raises(BrokenHandshake):
        explore(300)
