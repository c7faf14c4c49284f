"""Subjects as operators type them."""

import pytest

from citadel.errors import CitadelError
from citadel.pki.subjects import parse_subject

PLAIN = "CN=Mesh CA,O=Example,C=DE"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (PLAIN, PLAIN),
        (" CN = Mesh CA, O = Example, C = DE\n", PLAIN),
        ("cn=Mesh CA,o=Example,c=DE", PLAIN),
        ("/C=DE/O=Example/CN=Mesh CA/", PLAIN),
        ("/O=Example, Inc./CN=A\\/B + C", "CN=A/B \\+ C,O=Example\\, Inc."),
        ("CN=Mesh,O=Example\\, Inc.", "CN=Mesh,O=Example\\, Inc."),
        ("CN=Müller CA,emailAddress=pki@example.com", "CN=Müller CA,1.2.840.113549.1.9.1=pki@example.com"),
    ],
)
def test_each_usual_form_gives_the_same_name(typed, meant):
    assert parse_subject(typed).rfc4514_string() == meant


@pytest.mark.parametrize(
    "typed", ["", "/", "Mesh CA", "CN=", "CN=Mesh,O=Example, Inc.", "XY=1", "C=Germany", "CN=" + 65 * "x"]
)
def test_anything_else_is_refused_with_an_example(typed):
    with pytest.raises(CitadelError, match="write it like"):
        parse_subject(typed)
