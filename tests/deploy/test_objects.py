"""Comparing published objects, which anyone with a namespace can edit."""

import base64
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel.durations import utc_now
from citadel.publish.istiod import ISTIOD_TLS, istiod_files
from citadel.publish.objects import Desired, SyncStatus, digest_of, root_config_maps
from citadel.trust.state import SharedSettings
from tests.testbed.authorities import make_ca, pem
from tests.testbed.builders import new_state

ONE, OTHER = (pem(make_ca(name).certificate).decode() for name in ("One", "Other"))
ROOTS = root_config_maps("roots")
NOW = utc_now()
STATE = new_state(SharedSettings(), NOW)
HOSTS = ["istiod.istio-system.svc"]


def config_map(text, state="ours", generation="5"):
    annotations = {"citadel/state": state, "citadel/generation": generation}
    return {"metadata": {"resourceVersion": "1", "annotations": annotations}, "data": {"root-cert.pem": text}}


@pytest.mark.parametrize(
    ("item", "sync_status"),
    [
        (config_map(f"# theirs\n{OTHER}\n{ONE}{ONE}".replace("\n", "\r\n")), SyncStatus.CURRENT),
        (config_map(ONE + OTHER, generation="4"), SyncStatus.CURRENT),
        (config_map(ONE + OTHER, state="lost"), SyncStatus.UNSTAMPED),
        (config_map(ONE), SyncStatus.DIFFERENT),
        (config_map(ONE.rstrip() + OTHER), SyncStatus.DIFFERENT),
        (config_map(ONE, generation="6"), SyncStatus.AHEAD),
        (config_map(ONE, state="theirs", generation="6"), SyncStatus.DIFFERENT),
    ],
)
def test_an_object_is_judged_by_its_roots_and_then_by_its_stamp(item, sync_status):
    assert Desired(ROOTS, {"root-cert.pem": ONE + OTHER}, "ours", 5).sync_status(ROOTS.read(item)) is sync_status


def test_the_order_of_a_chain_counts():
    assert digest_of({"tls.crt": ONE + OTHER}) != digest_of({"tls.crt": OTHER + ONE})


def test_a_root_that_only_a_lenient_client_would_read_is_a_difference():
    odd = OTHER.replace("-----\n", "----- \n", 1)
    assert digest_of({"root-cert.pem": ONE + odd}) != digest_of({"root-cert.pem": ONE})


@given(st.text(), st.text(), st.text())
def test_no_text_in_a_config_map_passes_for_the_roots(text, state, generation):
    seen = ROOTS.read(config_map(text, state, generation))
    assert Desired(ROOTS, {"root-cert.pem": ONE}, "ours", 5).sync_status(seen) in (
        SyncStatus.DIFFERENT,
        SyncStatus.AHEAD,
    )


@given(st.sampled_from(["tls.crt", "tls.key"]), st.binary())
def test_istiod_tls_with_a_damaged_file_is_issued_again(name, damage):
    good = istiod_files(STATE, HOSTS, (), NOW)
    secret = ISTIOD_TLS.body(good)
    secret["data"][name] = base64.b64encode(damage).decode()
    renewed = istiod_files(STATE, HOSTS, [ISTIOD_TLS.files(secret)], NOW)
    assert renewed["tls.key"] != good["tls.key"]
    assert istiod_files(STATE, HOSTS, [renewed], NOW) == renewed


@pytest.mark.parametrize(("days", "kept"), [(14, True), (15, False), (-1, False)])
def test_istiod_tls_is_kept_until_half_its_life_is_gone(days, kept):
    files = istiod_files(STATE, HOSTS, (), NOW)
    assert (istiod_files(STATE, HOSTS, [files], NOW + timedelta(days)) == files) is kept


def test_istiod_tls_from_another_signer_or_with_another_key_is_not_kept():
    ours, again = istiod_files(STATE, HOSTS, (), NOW), istiod_files(STATE, HOSTS, (), NOW)
    theirs = istiod_files(new_state(SharedSettings(), NOW), HOSTS, (), NOW)
    assert istiod_files(STATE, HOSTS, [theirs, ours | {"tls.key": again["tls.key"]}, ours], NOW) == ours
