"""A SoftHSM token of a test's own, and the ways in which one fails."""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from tests.testbed.process import missing, tool

_INSTALL = "install Debian's softhsm2"
_MODULES = ("/usr/lib/softhsm/libsofthsm2.so", "/usr/lib64/pkcs11/libsofthsm2.so")
# In a process of its own, since a module reads its configuration once.
_LIST_KEYS = """
import json, sys, pkcs11
from pkcs11 import Attribute, ObjectClass
with pkcs11.lib(sys.argv[1]).get_token(token_label=sys.argv[2]).open(user_pin=sys.argv[3]) as session:
    keys = list(session.get_objects({Attribute.CLASS: ObjectClass.PRIVATE_KEY}))
    print(json.dumps({key.label: key[Attribute.NEVER_EXTRACTABLE] and key[Attribute.SENSITIVE] for key in keys}))
"""


class SoftHsm:
    """Give `env` to every process that is to see the token."""

    LABEL = "mesh"
    PIN = "s3cret pïn"

    def __init__(self, folder):
        self._util = tool("softhsm2-util", _INSTALL)
        self.module = next((path for path in _MODULES if Path(path).exists()), None) or missing("SoftHSM", _INSTALL)
        self._folder, self._tokens, self.pin_file = folder, folder / "tokens", folder / "pin"
        self._tokens.mkdir(parents=True)
        self.pin_file.write_text(f"{self.PIN}\n", encoding="utf-8")
        (folder / "softhsm2.conf").write_text(f"directories.tokendir = {self._tokens}\nlog.level = ERROR\n")
        self.env = {"SOFTHSM2_CONF": str(folder / "softhsm2.conf")}
        self._run(self._util, "--init-token", "--free", "--label", self.LABEL, "--pin", self.PIN, "--so-pin", "officer")

    def uri(self, key=None):
        path = f"token={self.LABEL}" + (f";object={key}" if key else "")
        return f"pkcs11:{path}?module-path={self.module}&pin-source={self.pin_file}"

    def import_key(self, label, key):
        file = self._folder / "import.pem"
        pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        file.write_bytes(key.private_bytes(*pkcs8))
        names = "--token", self.LABEL, "--label", label, "--id", label.encode().hex()
        self._run(self._util, "--import", file, *names, "--pin", self.PIN)
        file.unlink()
        return self.uri(label)

    def private_keys(self):
        """By label: whether the key has never been able to leave the token."""
        return json.loads(self._run(sys.executable, "-c", _LIST_KEYS, self.module, self.LABEL, self.PIN))

    @contextmanager
    def unplugged(self):
        (token,) = self._tokens.iterdir()
        aside = token.rename(self._folder / "unplugged")
        try:
            yield
        finally:
            aside.rename(token)

    @contextmanager
    def hanging(self):
        """SoftHSM waits, inside the PKCS#11 call, for a lock on each file that it reads."""
        with ExitStack() as stack:
            for path in self._tokens.glob("*/*.object"):
                fcntl.lockf(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX)
            yield

    def _run(self, *command):
        result = subprocess.run(command, env={**os.environ, **self.env}, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout
