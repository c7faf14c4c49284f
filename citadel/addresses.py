"""Network addresses as flags give them."""

import re
from dataclasses import dataclass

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
