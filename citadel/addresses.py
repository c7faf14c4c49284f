"""Network addresses as flags give them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from citadel.errors import CitadelError

_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or int(match[3]) > 65535:
            raise CitadelError(f"{text!r} is not HOST:PORT: write it like 127.0.0.1:15012, 0.0.0.0:15012 or [::]:15012")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def check_https_url(name: str, url: str) -> str:
    """The message does not quote the URL, since its user part may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch("[!-~]{1,2048}", url) and "@" not in parts.netloc
        if is_plain and parts.scheme == "https" and parts.hostname and parts.port != 0:
            return url
    raise CitadelError(f"{name} is not an https URL with a host and no user name: write it like https://example.com/")
