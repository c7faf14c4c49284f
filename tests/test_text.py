import pytest

from citadel.text import decode_text


@pytest.mark.parametrize("text", ["x", "pässwörd\r\n", "eyJhbGciOi.e30.c2ln\n", "-----BEGIN CERTIFICATE-----\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_form_gives_the_same_text(text, mark, encoding):
    assert decode_text((mark + text).encode(encoding)) == text


def test_a_comment_in_a_legacy_encoding_spoils_nothing_else():
    assert decode_text("# für\nMIIB".encode("latin-1")) == "# f\ufffdr\nMIIB"
