"""`citadel explain`."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from citadel.cli.auth_options import AuthOptions
from citadel.cli.options import ClusterOptions, Output, OutputOption, with_option_groups
from citadel.cli.state_options import location_option
from citadel.errors import CitadelError

if TYPE_CHECKING:
    from citadel.diagnose.explain import Diagnosis

_POD = re.compile(r"([a-z0-9][a-z0-9-]{0,62})/([a-z0-9][a-z0-9.-]{0,252})")


@with_option_groups
def explain(
    pod: Annotated[str, typer.Argument(metavar="NAMESPACE/POD", help="The pod that needs a certificate.")],
    cluster: ClusterOptions,
    auth: AuthOptions,
    state: Annotated[Any, location_option("--state", "CITADEL_STATE", "STATE", "Check its deny list too.")] = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Say whether a pod, or the ztunnel on its node, would get its certificate. Give the server's settings."""
    import asyncio

    from citadel.cli.terminal import print_json
    from citadel.diagnose.explain import diagnose
    from citadel.durations import utc_now
    from citadel.store.base import load
    from citadel.store.locations import open_store

    if not (names := _POD.fullmatch(pod)):
        raise CitadelError(f"{pod!r} is not NAMESPACE/POD: write it like default/web-0")
    namespace, name, settings = names[1], names[2], auth.settings()

    async def run() -> "Diagnosis":
        async with cluster.connect() as api:
            if api is None:
                raise CitadelError("the pod is in a cluster: pass --kubeconfig FILE or --in-cluster")
            denials = (await load(open_store(state, api))).denials if state else None
            return await diagnose(api, namespace, name, settings, denials, utc_now())

    report = asyncio.run(run())
    if output is Output.JSON:
        print_json(asdict(report) | {"pod": pod, "identity": str(report.identity), "passed": report.passed})
    else:
        _show(pod, report)
    raise typer.Exit(0 if report.passed else 1)


def _show(pod: str, report: "Diagnosis") -> None:
    from citadel.cli.terminal import plain, print_checks, say

    print_checks(
        (check.name, plain("ok", "green") if check.passed else plain(check.reason, "red"), check.detail, check.fix)
        for check in report.checks
    )
    route = f" through the node proxy {report.caller}" if report.caller not in ("", pod) else ""
    say()
    say(f"{pod} would {'get' if report.passed else 'not get'} {report.identity}{route}.", "bold")
