"""The key that a one-time token is spent on. If the reply is lost, the CA answers again only for that key."""

import base64
import hashlib
import json
from pathlib import Path

from citadel.agent.output import JOIN_KEY_PREFIX, writing_to
from citadel.files import exists, read_file, write_file
from citadel.pki.keys import KeyType, PrivateKey, generate_key, key_pem
from citadel.pki.pem import read_key


class JoinKeys:
    """Keeps that key until its certificate has come: in memory and, to outlast a restart, in the output folder."""

    def __init__(self, key_type: KeyType, folder: Path | None) -> None:
        self._key_type, self._folder = key_type, folder
        self._kept: dict[str, PrivateKey] = {}

    def for_token(self, token: str) -> PrivateKey | None:
        """Returns None for any other kind of token. A folder that cannot be written fails here, before the spend."""
        if not _works_once(token):
            return None
        name = JOIN_KEY_PREFIX + hashlib.sha256(token.encode()).hexdigest()[:12]
        if name not in self._kept:
            self._kept = {name: self._stored(self._folder / name) if self._folder else generate_key(self._key_type)}
        return self._kept[name]

    def forget(self) -> None:
        self._kept = {}

    def _stored(self, path: Path) -> PrivateKey:
        with writing_to(path.parent):
            if not exists(path):
                write_file(path, key_pem(generate_key(self._key_type)), for_folder_owner=True)
            return read_key(str(path), read_file(path))


def _works_once(token: str) -> bool:
    try:
        header = json.loads(base64.urlsafe_b64decode(token.partition(".")[0] + "=="))
    except (ValueError, RecursionError):
        return False
    return isinstance(header, dict) and header.get("kid") == "once"
