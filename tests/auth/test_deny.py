import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from citadel.auth import deny
from citadel.auth.caller import Grant
from citadel.errors import CitadelError, Unauthenticated
from citadel.pki.spiffe import SpiffeId
from citadel.trust import denials as deny_list
from citadel.trust.codec import decode, encode, stored_size
from citadel.trust.emergency import after_emergency
from citadel.trust.state import Denial, JoinKey, NewSigner, SharedSettings
from tests.testbed.builders import new_state, new_target, with_fields

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(hours=1)
CART, ZTUNNEL = SpiffeId("cluster.local", "shop", "cart"), SpiffeId("cluster.local", "istio-system", "ztunnel")
GRANTS = {
    "sidecar": Grant(CART, CART, "token", node="n1"),
    "ambient": Grant(CART, ZTUNNEL, "token", node="n1"),
    "ztunnel": Grant(ZTUNNEL, ZTUNNEL, "token", node="n1"),
    "elsewhere": Grant(CART, ZTUNNEL, "token", node="n2"),
    "vm": Grant(CART, CART, "client-certificate"),
}


def denial(kind, value, reason="stolen", expires=None):
    return Denial(kind, str(value), reason, NOW, expires)


def refused(*denials, now=NOW):
    names = set()
    for name, grant in GRANTS.items():
        try:
            deny.check_not_denied(denials, grant, now)
        except Unauthenticated:
            names.add(name)
    return names


@pytest.fixture
def state():
    return new_state(SharedSettings(), NOW)


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("identity", CART, {"sidecar", "ambient", "elsewhere", "vm"}),
        ("identity", replace(CART, trust_domain="ns"), {"sidecar", "ambient", "elsewhere", "vm"}),
        ("identity", ZTUNNEL, {"ambient", "ztunnel", "elsewhere"}),
        ("identity", replace(CART, account="car"), set()),
        ("namespace", "shop", {"sidecar", "ambient", "elsewhere", "vm"}),
        ("namespace", "istio-system", {"ambient", "ztunnel", "elsewhere"}),
        ("namespace", "n1", set()),
        ("node", "n1", {"sidecar", "ambient", "ztunnel"}),
        ("node", "shop", set()),
    ],
)
def test_a_denial_covers_the_identity_the_caller_and_the_callers_node(kind, value, expected):
    assert refused(denial(kind, value)) == expected


def test_a_denial_ends_at_its_expiry():
    expiring = denial("node", "n2", expires=LATER)
    assert refused(expiring, now=LATER - timedelta(microseconds=1)) == {"elsewhere"}
    assert refused(expiring, now=LATER) == set()
    assert refused(denial("node", "n2"), expiring, now=LATER) == {"elsewhere"}


def test_a_list_is_read_once_however_many_requests_it_judges():
    class Counted(tuple):
        readings = 0

        def __iter__(self):
            self.readings += 1
            return super().__iter__()

    denials = Counted(denial("node", f"other{number}") for number in range(1000))
    for grant in GRANTS.values():
        deny.check_not_denied(denials, grant, NOW)
    assert denials.readings == 1


def test_a_change_replaces_the_same_target_and_prunes_what_has_expired(state):
    state = with_fields(state, denials=(denial("identity", CART), denial("node", "n1", expires=LATER)), written=LATER)
    again = denial("identity", replace(CART, trust_domain="alias"), "again")
    state = deny_list.with_denial(state, again, LATER)
    assert [replace(denial, added=again.added) for denial in state.access.denials] == [again]
    target = deny_list.denial_key("identity", str(CART))
    state = deny_list.without_denial(state, target, LATER)
    assert state.access.denials == ()
    with pytest.raises(CitadelError, match="not on the deny list"):
        deny_list.without_denial(state, target, LATER)


def test_the_list_may_fill_256_kib_and_not_a_byte_more(state):
    state = with_fields(state, denials=tuple(denial("node", f"n{number}") for number in range(1500)))
    room = 256 * 1024 - stored_size(deny_list.with_denial(state, denial("node", "last", ""), NOW).access.denials)
    full = deny_list.with_denial(state, denial("node", "last", "x" * room), NOW)
    assert decode(encode(full), "a test").access.denials == full.access.denials
    with pytest.raises(CitadelError, match="limit of 256 KiB"):
        deny_list.with_denial(state, denial("node", "last", "x" * (room + 1)), NOW)
    assert len(deny_list.without_denial(full, ("node", "n1"), NOW).access.denials) == 1500


def test_denials_outlast_an_emergency_rotation(state):
    state = deny_list.with_denial(state, denial("node", "n1"), NOW)
    assert (
        after_emergency(state, NewSigner(*new_target(state, NOW)), JoinKey(os.urandom(32)), NOW).access.denials
        == state.access.denials
    )
