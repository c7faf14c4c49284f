"""`citadel token`."""

import asyncio
import sys
from datetime import timedelta
from typing import Annotated

import typer

from citadel.auth.join import mint_join_token
from citadel.auth.naming import is_reserved, stored_hosts
from citadel.auth.settings import parse_list
from citadel.cli.options import duration_default, duration_option, plain_option, with_option_groups
from citadel.cli.state_options import IstioNamespaceOption, StateOptions
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.pki.spiffe import SpiffeId
from citadel.pki.templates import parse_dns_name
from citadel.trust.state import State
from citadel.trust.status import format_warning
from citadel.trust.vm_names import with_vm_names

_MAX_NAMES = 16


@with_option_groups
def token(
    account: Annotated[str, typer.Argument(metavar="NAMESPACE/ACCOUNT", help="The identity that the token proves.")],
    where: StateOptions,
    ttl: Annotated[
        timedelta, duration_option("--ttl", envvar="CITADEL_TOKEN_TTL", help="How long the token can be used.")
    ] = duration_default("1h"),
    dns_name: Annotated[
        list[str] | None,
        plain_option(
            "--dns-name",
            "CITADEL_TOKEN_DNS_NAME",
            "A name for this VM's certificates, kept through renewals. Repeat it, or separate with commas.",
            "NAME",
        ),
    ] = None,
    istio_namespace: IstioNamespaceOption = "istio-system",
) -> None:
    """Print a join token for a workload outside Kubernetes."""
    if account.count("/") != 1:
        raise CitadelError(f"{account!r} is not NAMESPACE/ACCOUNT: write it like default/web")
    if ttl < timedelta(seconds=1):
        raise CitadelError("--ttl is under a second: give the token time to be used")
    state = asyncio.run(where.load())
    identity = SpiffeId(state.policy.trust_domain, *account.split("/"))
    names = tuple(dict.fromkeys(map(parse_dns_name, parse_list(",".join(dns_name or ())))))
    if names:
        state = _give_names(where, state, account, names, istio_namespace)
    print(mint_join_token(state.join_key, identity, ttl, utc_now(), names))


def _give_names(where: StateOptions, state: State, owner: str, names: tuple[str, ...], istio_namespace: str) -> State:
    if len(names) > _MAX_NAMES:
        raise CitadelError(f"a token carries at most {_MAX_NAMES} names: give fewer")
    for name in names:
        if is_reserved(name, stored_hosts(state), istio_namespace):
            raise CitadelError(
                f"{name} is reserved, as its holder could pose as the CA or a server like it: use another"
            )
    changed = asyncio.run(where.update(lambda latest: with_vm_names(latest, owner, names, utc_now())))
    for warning in format_warning(state, changed):
        print(f"warning: {warning}", file=sys.stderr)
    return changed
