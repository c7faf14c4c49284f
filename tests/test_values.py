"""The small parsers behind flags: any text gives a value or a message."""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel.addresses import Address
from citadel.durations import format_duration, parse_duration
from citadel.errors import CitadelError
from citadel.pki.spiffe import InvalidIdentity, SpiffeId
from citadel.store.locations import SecretName, parse_location


@pytest.mark.parametrize(
    ("text", "seconds"), [("90m", 5400), ("1h30m", 5400), ("1.5h", 5400), ("500ms", 0.5), ("0", 0), (" 24h\n", 86400)]
)
def test_durations_are_read_as_go_reads_them(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


def test_a_day_is_24_hours():
    assert [*map(parse_duration, ("7d", "1d12h", "0.5d"))] == [timedelta(hours=hours) for hours in (168, 36, 12)]


@pytest.mark.parametrize("text", ["", "24", "1w", "-1h", "h", "1h 30m", "1H", "9" * 400 + "h", "٣h"])
def test_other_durations_are_refused(text):
    with pytest.raises(CitadelError, match=r"not a duration|over 100 years"):
        parse_duration(text)


@given(st.integers(0, 10**9))
def test_a_formatted_duration_reads_back(seconds):
    assert parse_duration(format_duration(timedelta(seconds=seconds))).total_seconds() == seconds


@pytest.mark.parametrize("text", ["127.0.0.1:15012", "[::1]:1", "citadel.istio-system.svc:443"])
def test_an_address_reads_back(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["15012", ":15012", "host", "host:65536", "::1:80", "https://host:1"])
def test_other_addresses_are_refused(text):
    with pytest.raises(CitadelError, match="not HOST:PORT"):
        Address.parse(text)


def test_a_mistyped_secret_is_never_taken_for_a_folder():
    assert (parse_location("secret://a/b.c"), parse_location("./secret")) == (SecretName("a", "b.c"), Path("secret"))
    for text in (
        "secret://a",
        "secret:/a/b",
        "secrets://a/b",
        "Secret://a/b",
        "secret://a/b/c",
        "secret:a/b",
        "k8s://a/b",
    ):
        with pytest.raises(CitadelError, match="neither a folder nor"):
            parse_location(text)


@pytest.mark.parametrize(
    "text",
    [
        "spiffe:///ns/a/sa/b",
        "spiffe://Cluster.local/ns/a/sa/b",
        "spiffe://td:1/ns/a/sa/b",
        "spiffe://u@td/ns/a/sa/b",
        "spiffe://td/ns/../sa/b",
        "spiffe://td/ns/a/sa/",
        "spiffe://td/ns/a/sa/b/",
        "spiffe://td/ns/a/sa/b\n",
        "spiffe://td/ns/a/sa/b,evil.example",
        "spiffe://td/ns/a%2F/sa/b",
        "spiffe://td/sa/a/ns/b",
        "td/ns/a/sa/b",
        f"spiffe://{'t' * 256}/ns/a/sa/b",
        "spiffe://td/ns/a/sa/".ljust(2049, "b"),
    ],
)
def test_identities_are_parsed_strictly(text):
    with pytest.raises(InvalidIdentity):
        SpiffeId.parse(text)


@given(st.text() | st.from_regex(r"spiffe://.{0,5}/ns/.{0,5}/sa/.{0,5}", fullmatch=True))
def test_an_identity_that_parses_is_written_back_unchanged(text):
    with suppress(InvalidIdentity):
        assert str(SpiffeId.parse(text)) == text


@given(st.text() | st.text("0123456789.hms:[]/secrt~"))
def test_any_text_gives_a_value_or_a_message(text):
    for parse, kind in ((parse_duration, timedelta), (Address.parse, Address), (parse_location, Path | SecretName)):
        with suppress(CitadelError):
            assert isinstance(parse(text), kind)
