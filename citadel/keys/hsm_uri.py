"""PKCS#11 URIs (RFC 7512), which name an HSM or a key in one. The standard calls the HSM a token."""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote, unquote_to_bytes

from citadel.errors import CitadelError
from citadel.pki.keys import HSM_SCHEME

_TOKEN_ATTRIBUTES = ("token", "serial", "manufacturer", "model")
_EXAMPLE = "pkcs11:token=NAME;object=KEY?module-path=/path/to/module.so&pin-source=/path/to/pin"


@dataclass(frozen=True, slots=True)
class HsmUri:
    """Where an HSM is, how to log in to it, and perhaps which key is meant."""

    token: tuple[tuple[str, str], ...]
    module_path: str
    pin_file: str
    label: str | None = None
    id: bytes | None = None

    @classmethod
    def parse(cls, text: str) -> "HsmUri":
        """Reads a URI. Its errors quote no value, since a PIN may have been put anywhere by mistake."""
        if not text.startswith(HSM_SCHEME):
            raise CitadelError(f"that is not a PKCS#11 URI: write it like {_EXAMPLE}")
        path_text, _, query_text = "".join(text.removeprefix(HSM_SCHEME).splitlines()).partition("?")
        path = _attributes(path_text, ";", (*_TOKEN_ATTRIBUTES, "object", "id", "type"))
        query = _attributes(query_text, "&", ("module-path", "pin-source"))
        if path.get("type", "private") != "private":
            raise CitadelError("the PKCS#11 URI must name a private key: use type=private")
        if len(query) < 2 or not path.keys() & _TOKEN_ATTRIBUTES:
            raise CitadelError(f"a PKCS#11 URI needs a token, a module-path and a pin-source: write it like {_EXAMPLE}")
        uri = cls(
            token=tuple((name, unquote(path[name])) for name in _TOKEN_ATTRIBUTES if name in path),
            module_path=unquote(query["module-path"]),
            pin_file=unquote(query["pin-source"]).removeprefix("file:").removeprefix("//"),
            label=unquote(path["object"]) if "object" in path else None,
            id=unquote_to_bytes(path["id"]) if "id" in path else None,
        )
        if not all(file.startswith("/") for file in (uri.module_path, uri.pin_file)):
            raise CitadelError("other processes use the PKCS#11 URI too: make module-path and pin-source absolute")
        return uri

    def for_new_key(self, purpose: str, key_id: bytes) -> "HsmUri":
        return replace(self, label=f"citadel-{purpose}-{key_id.hex()}", id=key_id)

    @property
    def was_made_by_citadel(self) -> bool:
        return bool(self.id and re.fullmatch(rf"citadel-\w+-{self.id.hex()}", self.label or ""))

    def without_key(self) -> "HsmUri":
        return replace(self, label=None, id=None)

    def __str__(self) -> str:
        path = [f"{name}={quote(value, safe='')}" for name, value in self.token]
        if self.label is not None:
            path.append(f"object={quote(self.label, safe='')}")
        if self.id is not None:
            path.append("id=" + "".join(f"%{byte:02X}" for byte in self.id))
        return f"{HSM_SCHEME}{';'.join(path)}?module-path={quote(self.module_path)}&pin-source={quote(self.pin_file)}"


def _attributes(text: str, separator: str, known: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, _, value in (part.strip().partition("=") for part in text.split(separator) if part.strip()):
        if name == "pin-value":
            raise CitadelError("the PKCS#11 URI is stored and shown, so it may not hold a PIN: use pin-source=FILE")
        if name not in known or name in found:
            raise CitadelError(f"that part of a PKCS#11 URI takes {', '.join(known)}, each once: remove the rest")
        if not value or not (value if name == "id" else unquote(value)).isprintable():
            raise CitadelError(f"{name} in the PKCS#11 URI is empty, or holds a control character: correct it")
        found[name] = value
    return found
