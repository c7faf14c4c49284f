"""Finds the DER inside a file, however it was saved, pasted or exported."""

import base64
import binascii
import codecs
import re
from dataclasses import dataclass, field

# Editors turn runs of hyphens into dashes, and wrapping may break a marker's words over two lines.
_DASHES = r"[-\u2010-\u2015\u2212]"
_MARKER = re.compile(rf"{_DASHES}{{1,8}} ?(BEGIN|END)\s+([A-Z0-9#]+(?:\s+[A-Z0-9#]+){{0,4}}) ?{_DASHES}{{1,5}}")
_CIPHER_HEADERS = re.compile(r"Proc-Type:\s*4,ENCRYPTED\W+DEK-Info:\s*([A-Za-z0-9-]+,[0-9A-Fa-f]+)")
_JSON_ESCAPE = re.compile(r"\\+(?:u([0-9A-Fa-f]{4})|([nrt])|(/))")
# What carries no base64: spaces of every kind, quoting marks, line continuations and invisible characters.
_FILLER = re.compile(r"""[\s>"'`,\\\x1a\u00ad\u200b-\u200f\u2060\ufeff]""")
_DER_SEQUENCE = b"\x30"


@dataclass(frozen=True, slots=True)
class Block:
    number: int
    label: str
    """From the BEGIN line; empty when the file had none."""
    der: bytes = field(default=b"", repr=False)
    cipher: str = ""
    """The DEK-Info header of a key that is encrypted in OpenSSL's traditional way."""
    damage: str = ""


def find_blocks(data: bytes) -> list[Block]:
    """Text around the blocks is ignored. A block that cannot be decoded is returned too, with its damage."""
    text = _as_text(data)
    if blocks := _marked_blocks(text):
        return blocks
    bare = _FILLER.sub("", text)
    if not bare:
        return []
    # Bare base64 is DER that lost its markers, or a whole file as a Kubernetes Secret shows it.
    if decoded := _from_base64(bare):
        if blocks := _marked_blocks(_as_text(decoded)):
            return blocks
        data = decoded
    if data.startswith(_DER_SEQUENCE):
        return [Block(1, "", data)]
    return [Block(1, "", damage="it is neither PEM nor DER")]


def _as_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and data.count(0) > len(data) // 3:
        text = data.decode("utf-16", errors="ignore")
    else:
        text = data.decode(errors="ignore")
    # Dropping NULs reads the ASCII in wide text that has no byte-order mark, or was appended to narrow text.
    return _JSON_ESCAPE.sub(_unescape, text.replace("\0", ""))


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 16)) if match[1] else match[3] or "\n"


def _marked_blocks(text: str) -> list[Block]:
    blocks: list[Block] = []
    begin: re.Match[str] | None = None
    for marker in _MARKER.finditer(text):
        number = len(blocks) + 1
        if begin and marker[1] == "END" and _label(marker) == _label(begin):
            blocks.append(_decode(number, _label(begin), text[begin.end() : marker.start()]))
        elif begin:
            blocks.append(Block(number, _label(begin), damage="its END line is missing"))
        elif marker[1] == "END":
            blocks.append(Block(number, _label(marker), damage="its BEGIN line is missing"))
        begin = marker if marker[1] == "BEGIN" else None
    if begin:
        blocks.append(Block(len(blocks) + 1, _label(begin), damage="its END line is missing"))
    return blocks


def _label(marker: re.Match[str]) -> str:
    return " ".join(marker[2].split())


def _decode(number: int, label: str, body: str) -> Block:
    headers = _CIPHER_HEADERS.search(body)
    der = _from_base64(_FILLER.sub("", body[headers.end() :] if headers else body).strip("-"))
    if not der:
        return Block(number, label, damage="its text is not base64")
    return Block(number, label, der, cipher=headers[1] if headers else "")


def _from_base64(text: str) -> bytes:
    unpadded = text.rstrip("=")
    try:
        return base64.b64decode(unpadded + "=" * (-len(unpadded) % 4), validate=True)
    except (binascii.Error, ValueError):
        return b""
