"""What aiohttp's client lacks: networks in NO_PROXY, which Go programs honour, and a limit on a reply's size."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import aiohttp


def in_no_proxy_network(url: str) -> bool:
    """Says whether the URL's host is an IP address in a CIDR that NO_PROXY lists. As in Go, no name is resolved."""
    for entry in getproxies_environment().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Reads a reply's body, and raises ValueError as soon as it is over `limit` bytes."""
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > limit:
            raise ValueError(f"the reply is over the limit of {limit // 2**20} MiB")
    return bytes(data)
