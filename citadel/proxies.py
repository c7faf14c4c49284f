"""The part of NO_PROXY that Go programs honour and Python's HTTP clients do not."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies_environment


def in_no_proxy_network(url: str) -> bool:
    """Whether the URL's host is an IP address inside a CIDR that NO_PROXY lists. As in Go, no name is resolved."""
    for entry in getproxies_environment().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False
