"""Reads a distinguished name as operators type it."""

import re

from cryptography import x509

from citadel.errors import CitadelError

_OTHER_NAMES = {
    "emailAddress": x509.NameOID.EMAIL_ADDRESS,
    "E": x509.NameOID.EMAIL_ADDRESS,
    "serialNumber": x509.NameOID.SERIAL_NUMBER,
    "S": x509.NameOID.STATE_OR_PROVINCE_NAME,
}
_FORMS = "write it like 'CN=Mesh CA,O=Example,C=DE' or '/C=DE/O=Example/CN=Mesh CA'"


def parse_subject(text: str) -> x509.Name:
    """Takes RFC 4514, with or without spaces after its commas, or the form of `openssl -subj`."""
    text = text.strip()
    if text.startswith("/"):
        # This form lists the parts in the opposite order, and has no need to escape these characters.
        escaped = re.sub(r'(?<!\\)([,+";<>])', r"\\\1", text)
        parts = [part.replace("\\/", "/") for part in reversed(re.split(r"(?<!\\)/", escaped)) if part]
    else:
        parts = re.split(r"(?<!\\),", text)
    pairs = [part.partition("=") for part in parts]
    if not pairs or not all(name.strip() and value.strip() for name, _, value in pairs):
        raise CitadelError(
            f"{text!r} is not a list of NAME=VALUE: {_FORMS}, with a backslash before a comma in a value"
        )
    names = [name.strip() if name.strip() in _OTHER_NAMES else name.strip().upper() for name, _, _ in pairs]
    try:
        tidy = ",".join(f"{name}={value.strip()}" for name, (_, _, value) in zip(names, pairs, strict=True))
        return x509.Name.from_rfc4514_string(tidy, _OTHER_NAMES)
    except ValueError as error:
        cause = str(error) or "it has an unknown attribute, or a character that needs a backslash"
        raise CitadelError(f"{text!r} cannot be a subject ({cause}): {_FORMS}") from None
