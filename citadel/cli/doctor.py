"""`citadel doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from citadel.cli.auth_options import AuthOptions
from citadel.cli.listen_options import HostnameOption, parse_hostnames
from citadel.cli.options import Output, OutputOption, with_option_groups
from citadel.cli.publish_options import TrustBundleOption
from citadel.cli.state_options import RootConfigMapOption, StateOptions
from citadel.errors import CitadelError
from citadel.store.locations import RootNames

if TYPE_CHECKING:
    from citadel.diagnose.doctor import Finding

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


@with_option_groups
def doctor(
    where: StateOptions,
    auth: AuthOptions,
    hostname: HostnameOption = None,
    root_configmap: RootConfigMapOption = "istio-ca-root-cert",
    cluster_trust_bundle: TrustBundleOption = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Compare the CA with the live mesh. Give the server's settings. It changes nothing, and exits 1 on a failure."""
    import asyncio

    from citadel.cli.terminal import plain, print_checks, print_json
    from citadel.diagnose.census import take_census
    from citadel.diagnose.doctor import Checkup
    from citadel.diagnose.heartbeat import check_replicas
    from citadel.durations import utc_now
    from citadel.publish.objects import root_config_maps, trust_bundle
    from citadel.store.base import load

    settings, hostnames = auth.settings(), parse_hostnames(hostname)
    roots = trust_bundle(RootNames().trust_bundle) if cluster_trust_bundle else root_config_maps(root_configmap)

    async def examine() -> "list[Finding]":
        async with where.open() as (store, api):
            if api is None:
                raise CitadelError("the mesh is in a cluster: pass --kubeconfig FILE or --in-cluster")
            census = await take_census(api, settings.istio_namespace, roots)
            state = await load(store)
            findings = Checkup(census, state, settings, hostnames, roots, utc_now()).findings()
            return [*findings, await check_replicas(api, settings.istio_namespace, state)]

    findings = asyncio.run(examine())
    passed = all(finding.verdict != "failed" for finding in findings)
    if output is Output.JSON:
        print_json({"passed": passed, "checks": [asdict(finding) for finding in findings]})
    else:
        print_checks(
            (each.check, plain(each.verdict, _STYLES[each.verdict]), each.detail, each.fix) for each in findings
        )
    raise typer.Exit(0 if passed else 1)
