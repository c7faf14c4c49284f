"""Citadel's own drafts, signed with a test's key and without the signer's checks."""

import os
from dataclasses import fields, is_dataclass, replace

from citadel.ca.signer import meet
from citadel.pki.builders import LeafProfile, draft_copy, draft_root, root_name
from citadel.pki.keys import signature_hash
from citadel.trust import adoption, targets
from citadel.trust.state import JoinKey


def signed(draft, key):
    return draft.sign(key, signature_hash(key))


def make_root(key, trust_domain, now, lifetime):
    return signed(
        draft_root(root_name(key.public_key(), trust_domain, now), key.public_key(), now, now + lifetime), key
    )


def renew_root(root, key, now, lifetime):
    return signed(draft_copy(root, root, now, now + lifetime), key)


def cross_sign(root, issuer, issuer_key, now, end):
    return signed(draft_copy(root, issuer, now, end), issuer_key)


class LeafSigner:
    def __init__(self, certificate, key):
        self.profile, self.key = LeafProfile(certificate), key

    def sign_workload(self, identity, csr, validity):
        return signed(self.profile.workload(identity, csr, validity), self.key)

    def sign_server(self, hosts, key, validity):
        return signed(self.profile.server(hosts, key, validity), self.key)


def new_state(policy, now):
    """The state of a mesh that has just generated its root."""
    return adoption.generated_state(policy, meet(targets.first_root(policy, now)), (), JoinKey(os.urandom(32)), now)


def new_target(state, now):
    """A generated root to rotate to, and its key."""
    return targets.generated_target(meet(targets.successor(state, now)))


def with_fields(state, **values):
    """Sets fields of the state's sections, or of the state itself, by their names alone."""
    for name, value in values.items():
        sections = (getattr(state, each.name) for each in fields(state) if each.name != "policy")
        owners = [each for each in sections if is_dataclass(each) and name in each.__slots__]
        state = state.having(replace(owners[0], **{name: value})) if owners else replace(state, **{name: value})
    return state
