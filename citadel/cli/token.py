"""`citadel token`."""

import asyncio
from datetime import timedelta
from typing import Annotated

import typer

from citadel.auth.join import mint_join_token
from citadel.cli.options import duration_default, duration_option, with_option_groups
from citadel.cli.state_options import StateOptions
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.pki.spiffe import SpiffeId


@with_option_groups
def token(
    account: Annotated[str, typer.Argument(metavar="NAMESPACE/ACCOUNT", help="The identity that the token proves.")],
    where: StateOptions,
    ttl: Annotated[
        timedelta, duration_option("--ttl", envvar="CITADEL_TOKEN_TTL", help="How long the token can be used.")
    ] = duration_default("1h"),
) -> None:
    """Print a join token for a workload outside Kubernetes."""
    if account.count("/") != 1:
        raise CitadelError(f"{account!r} is not NAMESPACE/ACCOUNT: write it like default/web")
    if ttl < timedelta(seconds=1):
        raise CitadelError("--ttl is under a second: give the token time to be used")
    state = asyncio.run(where.load())
    identity = SpiffeId(state.policy.trust_domain, *account.split("/"))
    print(mint_join_token(state.join_key, identity, ttl, utc_now()))
