"""The flags that say where the CA listens, and by which names."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated, cast

import typer

from citadel.addresses import Address
from citadel.auth.settings import parse_list
from citadel.cli.options import address_option
from citadel.errors import CitadelError

_DNS_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9-]{1,63}")

HostnameOption = Annotated[
    list[str] | None,
    typer.Option(
        "--hostname",
        envvar="CITADEL_HOSTNAME",
        metavar="NAME",
        help="A name or IP address that clients reach the CA by. Repeat it, or separate with commas.",
    ),
]


def parse_hostnames(values: list[str] | None) -> tuple[str, ...]:
    return parse_list(",".join(values or ()))


def checked_hostnames(values: list[str] | None) -> tuple[str, ...]:
    names = parse_hostnames(values)
    for name in names:
        if not _DNS_NAME.fullmatch(name) and not _is_ip_address(name):
            raise CitadelError(f"--hostname {name!r} is not a DNS name or an IP address: give it with no port")
    return names


@dataclass(frozen=True)
class PortOptions:
    listen: Annotated[
        Address, address_option("--listen", envvar="CITADEL_LISTEN", help="Where to serve signing requests.")
    ] = cast(Address, "127.0.0.1:15012")
    monitoring: Annotated[
        Address, address_option("--monitoring", envvar="CITADEL_MONITORING", help="For /ready, /healthz and /metrics.")
    ] = cast(Address, "127.0.0.1:15014")


@dataclass(frozen=True)
class ListenOptions(PortOptions):
    mtls_listen: Annotated[
        Address | None,
        address_option(
            "--mtls-listen",
            envvar="CITADEL_MTLS_LISTEN",
            help="Where VMs renew by client certificate. Implies --hold-rotations.",
        ),
    ] = None
    hostname: HostnameOption = None
    max_calls: Annotated[
        int, typer.Option("--max-calls", envvar="CITADEL_MAX_CALLS", min=1, help="The most calls in progress.")
    ] = 1000

    def hostnames(self) -> tuple[str, ...]:
        names = checked_hostnames(self.hostname)
        bound = [address.host for address in (self.listen, self.mtls_listen) if address]
        return (*names, *(host for host in bound if host not in ("0.0.0.0", "::")))


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
