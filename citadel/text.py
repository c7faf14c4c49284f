"""Turns the bytes of a file that a person saved into text."""

import json


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Any other byte becomes U+FFFD."""
    # The standard library's rule for JSON suits PEM and tokens too. It never guesses from how the text looks.
    return data.decode(json.detect_encoding(data), errors="replace")
