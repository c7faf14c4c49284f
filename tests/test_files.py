import pytest

from citadel.errors import CitadelError
from citadel.files import read_secret
from citadel.pki.keys import generate_key
from citadel.pki.pem import read_key
from tests.testbed.authorities import private_pem


@pytest.mark.parametrize("newline", ["", "\n", "\r\n", "\n  \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_passphrase_or_pin_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "secret").write_bytes(f" s3cret pïn {newline}".encode(encoding))
    assert read_secret(tmp_path / "secret") == " s3cret pïn ".encode()


@pytest.mark.parametrize("secret", ["pässword".encode("latin-1"), "пароль".encode("cp1251"), bytes(range(200, 256))])
def test_a_passphrase_that_is_not_unicode_keeps_its_bytes(tmp_path, secret):
    (tmp_path / "secret").write_bytes(secret + b"\n")
    assert read_secret(tmp_path / "secret") == secret


def test_a_stray_space_after_a_passphrase_is_named_as_the_likely_cause(tmp_path):
    (tmp_path / "secret").write_text("s3cret \n")
    with pytest.raises(CitadelError, match="the spaces around it count"):
        read_key("key", private_pem(generate_key(), password=b"s3cret"), read_secret(tmp_path / "secret"))
