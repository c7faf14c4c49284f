"""Making keys in SoftHSM while it reports their public points as another module might."""

import os
import subprocess
import sys

import pytest

from tests.testbed.softhsm import SoftHsm

pytestmark = pytest.mark.slow

# In a process of its own, since a module reads its configuration once.
GENERATE = """
import sys
from types import SimpleNamespace
from pkcs11 import Attribute
from tests.testbed.builders import make_root
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.keys import hsm
from datetime import timedelta

uri, key_type, skipped = sys.argv[1], sys.argv[2], int(sys.argv[3])

class Public:
    def __init__(self, real):
        self.real, self.destroy = real, real.destroy
    def __getitem__(self, name):
        return self.real[name][skipped if name == Attribute.EC_POINT else 0:]

def altered(session):
    def generate_keypair(*args, **options):
        public, private = session.generate_keypair(*args, **options)
        return Public(public), private
    return SimpleNamespace(generate_keypair=generate_keypair)

generate = hsm._generate
hsm._generate = lambda session, *args: generate(altered(session), *args)
try:
    root = make_root(hsm.HsmKeys().generate(uri, key_type)[1], "cluster.local", utc_now(), timedelta(1))
except CitadelError as error:
    print(error)
else:
    root.verify_directly_issued_by(root)
    print("signed")
"""


def generate(hsm, key_type, bytes_skipped):
    command = [sys.executable, "-c", GENERATE, hsm.uri(), key_type, str(bytes_skipped)]
    result = subprocess.run(command, env=os.environ | hsm.env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("key_type", ["P-256", "P-384"])
@pytest.mark.parametrize("bytes_skipped", [0, 2], ids=["wrapped", "raw"])
def test_a_new_key_signs_whichever_form_its_point_has(tmp_path, key_type, bytes_skipped):
    assert generate(SoftHsm(tmp_path), key_type, bytes_skipped) == "signed\n"


def test_a_key_whose_point_cannot_be_read_is_not_left_in_the_token(tmp_path):
    hsm = SoftHsm(tmp_path)
    assert "unreadable" in generate(hsm, "P-256", 5)
    assert hsm.private_keys() == {}


@pytest.mark.parametrize(
    ("pin", "cause"),
    [(SoftHsm.PIN.encode("cp1252"), "save it as UTF-8"), (f"{SoftHsm.PIN} \n".encode(), "the spaces around it")],
    ids=["legacy encoding", "stray space"],
)
def test_a_pin_file_that_was_saved_wrongly_is_told_the_cause(tmp_path, pin, cause):
    hsm = SoftHsm(tmp_path)
    hsm.pin_file.write_bytes(pin)
    assert cause in generate(hsm, "P-256", 0)
