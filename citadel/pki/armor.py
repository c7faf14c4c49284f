"""Finds the DER inside a file, however it was saved, pasted or exported."""

import base64
import binascii
import re
from dataclasses import dataclass, field, replace

from citadel.text import decode_text

# Editors turn runs of hyphens into dashes, and wrapping may break a marker's words over two lines.
# A dash that was saved in a legacy code page is read as U+FFFD.
_DASHES = r"[-\u2010-\u2015\u2212\ufffd]"
_MARKER = re.compile(rf"{_DASHES}{{1,8}} ?(BEGIN|END)\s+([A-Z0-9#]+(?:\s+[A-Z0-9#]+){{0,4}}) ?{_DASHES}{{1,5}}")
_CIPHER_HEADERS = re.compile(r"Proc-Type:\s*4,ENCRYPTED\W+DEK-Info:\s*([A-Za-z0-9-]+,[0-9A-Fa-f]+)")
_JSON_ESCAPE = re.compile(r"\\+(?:u([0-9A-Fa-f]{4})|([nrt])|(/))")
# What carries no base64: spaces of every kind, quoting marks, line continuations and invisible characters.
_FILLER = re.compile(r"""[\s>"'`,\\\x1a\u00ad\u200b-\u200f\u2060\ufeff\ufffd]""")
_COMMENT = re.compile(r"[\s\ufeff>]*(#|;|//)")
_ENDS_IN_COMMENT_MARK = re.compile(r"(#|;|//)\s*\Z")
_DER_SEQUENCE = b"\x30"


@dataclass(frozen=True, slots=True)
class Block:
    """One piece of DER that was found in a file, or the damage that kept it from being decoded."""

    number: int
    label: str
    """From the BEGIN line; empty when the file had none."""
    der: bytes = field(default=b"", repr=False)
    cipher: str = ""
    """The DEK-Info header of a key that is encrypted in OpenSSL's traditional way."""
    damage: str = ""
    fix: str = ""
    """What to do about the damage, if copying the block again would not help."""


def find_blocks(data: bytes) -> list[Block]:
    """Returns the blocks in a file, ignoring the text around them. A damaged block is returned with its damage."""
    text = _as_text(data)
    if blocks := _marked_blocks(text):
        if data.replace(b"\0", b"").count(b"-----BEGIN") > text.count("-----BEGIN"):
            # Appending to a UTF-16 file in another encoding must not lose a root unnoticed.
            blocks.append(Block(len(blocks) + 1, "", damage="the file mixes encodings", fix="save it all as UTF-8"))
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
    # NULs are padding, or come with the wide text that PowerShell appends to a narrow file.
    return _JSON_ESCAPE.sub(_unescape, decode_text(data).replace("\0", ""))


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 16)) if match[1] else match[3] or "\n"


def _marked_blocks(text: str) -> list[Block]:
    blocks: list[Block] = []
    begin: re.Match[str] | None = None
    lead, position = "", 0
    for marker in _MARKER.finditer(text):
        number = len(blocks) + 1
        if begin and marker[1] == "END" and _label(marker) == _label(begin):
            body = text[begin.end() : marker.start()]
            block, commented = _decode(number, _label(begin), body), _is_commented_out(lead, body)
            # OpenSSL and Go skip such a block, so whoever marked it takes it to be gone.
            fix = "delete the block, or the comment mark if it should be used"
            blocks.append(replace(block, der=b"", damage="it is commented out", fix=fix) if commented else block)
        elif begin:
            blocks.append(Block(number, _label(begin), damage="its END line is missing"))
        elif marker[1] == "END":
            blocks.append(Block(number, _label(marker), damage="its BEGIN line is missing"))
        begin = marker if marker[1] == "BEGIN" else None
        lead, position = re.split(r"[\r\n]", text[position : marker.start()])[-1], marker.end()
    if begin:
        blocks.append(Block(len(blocks) + 1, _label(begin), damage="its END line is missing"))
    return blocks


def _is_commented_out(lead: str, body: str) -> bool:
    """`lead` is the text before BEGIN on its line. In a file that lost its line breaks, that may be a mere heading."""
    return bool(_COMMENT.match(lead) and (re.search(r"[\r\n]", body) or _ENDS_IN_COMMENT_MARK.search(lead)))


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
