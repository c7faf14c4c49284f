from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel.errors import CitadelError
from citadel.keys.hsm_uri import HsmUri

QUERY = "?module-path=/lib/hsm.so&pin-source=/run/pin"
NAMES = st.text(min_size=1).filter(str.isprintable)


def test_a_uri_is_read_with_its_escapes_and_line_breaks():
    text = "pkcs11:token=My%20CA;\n  object=a%3Bb;id=%00%FF;type=private\n?module-path=/m.so&pin-source=file:///run/pin"
    assert HsmUri.parse(text) == HsmUri((("token", "My CA"),), "/m.so", "/run/pin", "a;b", b"\x00\xff")


@pytest.mark.parametrize(
    "text",
    [
        f"pkcs11:token=a{QUERY}&pin-value=hunter2",
        f"pkcs11:token=a;pin-value=hunter2{QUERY}",
        f"pkcs11:token=a;hunter2{QUERY}",
        f"pkcs11:token=a;token=hunter2{QUERY}",
        f"pkcs11:token=a;type=hunter2{QUERY}",
        f"pkcs11:token=a;object={QUERY}",
        f"pkcs11:object=hunter2{QUERY}",
        f"pkcs11:token=a{QUERY}%00",
        "pkcs11:token=a?module-path=/lib/hsm.so&pin-source=hunter2",
        "pkcs11:token=a?module-path=hsm.so&pin-source=/run/pin",
        "pkcs11:token=hunter2",
        "hunter2",
    ],
)
def test_a_uri_with_a_pin_or_a_mistake_is_refused_without_being_quoted(text):
    with pytest.raises(CitadelError) as refused:
        HsmUri.parse(text)
    assert "hunter2" not in str(refused.value)


@given(NAMES, NAMES, st.none() | NAMES, st.none() | st.binary(min_size=1))
def test_a_stored_uri_reads_back_as_it_was(token, path, label, key_id):
    uri = HsmUri((("token", token),), f"/lib/{path}", f"/run/{path}", label, key_id)
    assert HsmUri.parse(str(uri)) == uri


@given(st.sampled_from(["", "token=", "token=a;id=", "token=a;object="]), st.text(st.characters()), st.text())
def test_any_text_gives_a_uri_that_can_be_shown_or_a_refusal(start, middle, end):
    with suppress(CitadelError):
        assert str(HsmUri.parse(f"pkcs11:{start}{middle}{QUERY}{end}")).isascii()
