"""`citadel doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from citadel.auth.settings import parse_list
from citadel.cli.auth_options import AuthOptions
from citadel.cli.options import Output, OutputOption, with_option_groups
from citadel.cli.publish_options import TrustBundleOption
from citadel.cli.state_options import RootConfigMapOption, StateOptions
from citadel.errors import CitadelError
from citadel.server.places import RootNames

if TYPE_CHECKING:
    from citadel.kube.checkup import Finding

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


@with_option_groups
def doctor(
    where: StateOptions,
    auth: AuthOptions,
    hostname: Annotated[
        list[str] | None,
        typer.Option("--hostname", envvar="CITADEL_HOSTNAME", help="The names that clients should reach the CA by."),
    ] = None,
    root_configmap: RootConfigMapOption = "istio-ca-root-cert",
    cluster_trust_bundle: TrustBundleOption = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Compare the CA with the live mesh. Give the server's settings. It changes nothing, and exits 1 on a failure."""
    import asyncio

    from citadel.cli.terminal import print_json
    from citadel.durations import utc_now
    from citadel.kube.census import take_census
    from citadel.kube.checkup import Checkup
    from citadel.kube.publish.objects import root_config_maps, trust_bundle
    from citadel.trust.store import load

    settings, hostnames = auth.settings(), parse_list(",".join(hostname or ()))
    roots = trust_bundle(RootNames().trust_bundle) if cluster_trust_bundle else root_config_maps(root_configmap)

    async def examine() -> "list[Finding]":
        async with where.open() as (store, api):
            if api is None:
                raise CitadelError("the mesh is in a cluster: pass --kubeconfig FILE or --in-cluster")
            census = await take_census(api, settings.istio_namespace, roots)
            return Checkup(census, await load(store), settings, hostnames, roots, utc_now()).findings()

    findings = asyncio.run(examine())
    passed = all(finding.verdict != "failed" for finding in findings)
    if output is Output.JSON:
        print_json({"passed": passed, "checks": [asdict(finding) for finding in findings]})
    else:
        _show(findings)
    raise typer.Exit(0 if passed else 1)


def _show(findings: "list[Finding]") -> None:
    from citadel.cli.terminal import console, plain, table

    rows = table("Check", "Verdict", "Detail")
    for finding in findings:
        rows.add_row(finding.check, plain(finding.verdict, _STYLES[finding.verdict]), plain(finding.detail))
        if finding.fix:
            rows.add_row("", "", plain(f"Fix: {finding.fix}", "bold"))
    console.print(rows)
