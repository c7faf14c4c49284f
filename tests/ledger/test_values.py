from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from citadel.cli import options as values
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.ledger.entry import stored_time
from tests.testbed.ledger import HOUR


@pytest.mark.parametrize("text", ["a3f", "0A3F", "0a:3f", "0x0a3f", "serial=0A3F\n"])
def test_a_serial_is_taken_as_openssl_envoy_or_the_audit_log_prints_it(text):
    assert values.parse_serial(text) == "a3f"


def test_a_fingerprint_keeps_its_leading_zeros_and_may_keep_its_brackets():
    assert values.parse_fingerprint("[00A1b2]") == "00a1b2"


def test_times_are_utc_unless_they_say_otherwise_and_durations_count_from_now():
    noon = datetime(2030, 1, 31, 12, tzinfo=UTC)
    for text in ("2030-01-31T12:00:00Z", "2030-01-31 12:00", "2030-01-31T14:00+02:00"):
        assert values.parse_past(text) == noon
    assert values.parse_past("2h") <= utc_now() - 2 * HOUR < values.parse_past("119m")
    assert values.parse_future("2h") <= utc_now() + 2 * HOUR < values.parse_future("121m")
    with pytest.raises(CitadelError, match="not in the future"):
        values.parse_future("2001-01-01")


@given(st.text() | st.from_regex(r"[0-9]{4}-[01][0-9]-[0-3][0-9](T[0-2][0-9]:00([+-][0-2][0-9]:00)?)?", fullmatch=True))
@example("0001-01-01T00:00+10:00")
@example("9999-12-31T23:00-10:00")
def test_any_text_gives_a_plain_value_or_a_refusal(text):
    names = values.parse_identity, values.parse_namespace, values.parse_node
    for parse in (*names, values.parse_serial, values.parse_fingerprint):
        with suppress(CitadelError):
            assert parse(text).isprintable()
    for parse in (values.parse_past, values.parse_future):
        with suppress(CitadelError):
            assert abs(stored_time(parse(text))) < 2**63
