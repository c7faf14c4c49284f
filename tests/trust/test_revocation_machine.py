"""The mesh of `test_state_machine.py`, with revocations: each set of CRLs handed out covers every live leaf."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache

import pytest
from cryptography.exceptions import InvalidSignature
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from citadel.errors import CitadelError, Refusal
from citadel.report import status
from citadel.trust import holds
from citadel.trust.revocation import entries, supplied
from citadel.trust.revocation.coverage import CrlSet, crls_for_agents, crls_to_publish
from tests.trust import test_state_machine as plain
from tests.trust.revoking import WAIT, revoke
from tests.trust.world import DAY, HOUR, MINUTE

pytestmark = pytest.mark.slow


class UncoveredLeaf(AssertionError):
    pass


@lru_cache(maxsize=4096)
def signed_by(certificate, issuer):
    with suppress(ValueError, InvalidSignature):
        certificate.verify_directly_issued_by(issuer)
        return True
    return False


def cas_above(peer, bundle):
    """The path that Envoy builds, which takes a trusted root as soon as there is one."""
    path, below = [], peer.leaf
    while below not in bundle:
        below = next(ca for ca in (*bundle, *peer.chain) if ca not in path and signed_by(below, ca))
        path.append(below)
    return path


def has_crl(handout, ca, now):
    current = (crl for crl in handout.crls if crl.last_update_utc <= now < crl.next_update_utc)
    return any(crl.issuer == ca.subject and crl.is_signature_valid(ca.public_key()) for crl in current)


class RevokingMesh(plain.Mesh):
    def __init__(self):
        super().__init__()
        self.world.policy = replace(self.world.policy, publish_revocations=True)
        self.slowest_agent = CrlSet()
        self.stolen = []

    @initialize(
        origin=st.sampled_from(["generated", "generated", "root", "intermediate", "upstream"]),
        fault=plain.FAULTS,
        store_has_clock=st.booleans(),
    )
    def start(self, origin, fault, store_has_clock):
        super().start(origin, 10, fault, store_has_clock)
        self.world.settle()
        self.operator_revokes(0, 5 * DAY, in_ledger=True, sole_issuer=True)
        self.agents_are_served(4 * MINUTE)
        assert self.slowest_agent.crls, "with no set out, the run would show nothing"

    @rule(number=plain.REPLICAS, ttl=plain.LIFETIMES, in_ledger=st.booleans(), sole_issuer=st.booleans())
    def operator_revokes(self, number, ttl, in_ledger, sole_issuer):
        world = self.world
        with suppress(Refusal):
            holder = world.issue(world.replicas[number], ttl)
            listed = entries.unknown_serial(world.state, holder.leaf.serial_number, world.now)
            if not in_ledger:
                world.change(lambda state, now: entries.with_revoked(state, listed, now, "Revoked"))
            revoke(world, *[holder] * in_ledger, sole_issuer=sole_issuer)
            self.stolen.append(holder)

    @rule(span=st.sampled_from([4 * MINUTE, WAIT, WAIT + 4 * MINUTE]))
    def agents_are_served(self, span):
        """After any other rule, agents have not reconnected yet."""
        world = self.world
        for _ in range(span // (4 * MINUTE)):
            world.wait(4 * MINUTE)
            self._everyone_issues(HOUR)
            self.every_set_covers_every_live_leaf()
            for replica in world.replicas:
                if not replica.problem:
                    self.slowest_agent = crls_for_agents(replica.snapshot.state, world.now)

    @invariant()
    def every_set_covers_every_live_leaf(self):
        world, now = self.world, self.world.now
        if not world.document:
            return
        sets = [self.slowest_agent, CrlSet(crls_to_publish(world.state))]
        for replica in world.replicas:
            with suppress(CitadelError):
                sets.append(crls_for_agents(replica.current(now).state, now))
        live = [holder for holder in self.holders.values() if now < holder.end]
        paths = {tuple(cas_above(peer, verifier.bundle)) for peer in live for verifier in live}
        for handout in (each for each in sets if each.crls and (each.until is None or now < each.until)):
            for ca in {ca for path in paths for ca in path[: 1 if handout.leaf_only else None]}:
                if not has_crl(handout, ca, now):
                    self.finished = True
                    raise UncoveredLeaf(f"at {now}, {handout} has no CRL of {ca.subject}")

    @invariant()
    def no_revocation_is_lost(self):
        """Only a revocation that some replica has read can be written back, and the rules see to that."""
        world = self.world
        if world.document and not any(replica.problem for replica in world.replicas[:2]):
            for holder in self.stolen:
                assert world.now >= holder.end or entries.is_revoked(world.state, holder.leaf.serial_number)

    def _rotation_ends_on_time(self):
        """With replicas that keep running, no wait for a CRL lasts."""
        world = self.world
        for link in world.links:
            link.fault = None
        world.policy = replace(world.policy, publishing=False, upstream="")
        for number in range(3):
            self.replica_crashes(number)
        world.wait(2 * HOUR)
        world.change(lambda state, now: holds.mark_published(state, state.newest.number, now))
        self.agents_are_served(2 * WAIT)
        assert "crl" not in [blocker.obstacle for blocker in status.blockers(world.state, world.now)]


def explore(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=20, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(RevokingMesh, settings=limits)


def test_every_set_of_crls_that_is_handed_out_covers_every_live_leaf():
    explore(20)


@pytest.mark.parametrize("wait", [4 * MINUTE, WAIT + 8 * MINUTE], ids=["before it signs", "after it has signed"])
def test_the_set_stays_out_and_covers_every_leaf_when_a_renewed_intermediate_is_aborted(wait):
    mesh = RevokingMesh()
    with closing(mesh.world):
        mesh.start("upstream", None, store_has_clock=False)
        first = mesh.world.state.newest.config.authority
        mesh.upstream_renews(None, new_root=False, asked=True)
        mesh.agents_are_served(wait)
        assert len(mesh.slowest_agent.crls) == 2
        assert (mesh.world.state.newest.config.authority != first) == (wait > WAIT)

        mesh.operator_aborts(0)
        mesh.every_set_covers_every_live_leaf()
        mesh.agents_are_served(WAIT)
        assert mesh.world.state.newest.config.authority == first
        assert has_crl(mesh.slowest_agent, first.signer, mesh.world.now)


def test_the_search_finds_an_uncovered_leaf_if_a_new_signer_does_not_wait(monkeypatch):
    monkeypatch.setattr(supplied, "awaits_own_crl", lambda _: False)
    with pytest.raises(UncoveredLeaf):
        explore(300)
