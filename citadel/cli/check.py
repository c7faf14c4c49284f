"""`citadel check`."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from citadel.cli.options import (
    ClusterOptions,
    Output,
    OutputOption,
    TrustDomainOption,
    parsed_by,
    plain_option,
    with_option_groups,
)
from citadel.cli.server_options import HostnameOption, checked_hostnames
from citadel.cli.state_options import LOCATION_HELP, PassphraseOption, location_option
from citadel.errors import CitadelError
from citadel.store.locations import parse_location


@with_option_groups
def check(
    files: Annotated[Any, typer.Argument(metavar="FILES", parser=parsed_by(parse_location), help=LOCATION_HELP)],
    cluster: ClusterOptions,
    state: Annotated[
        Any, location_option("--state", "CITADEL_STATE", "STATE", "Also print the plan for this CA.")
    ] = None,
    passphrase_file: PassphraseOption = None,
    trust_domain: TrustDomainOption = "cluster.local",
    hostname: HostnameOption = None,
    trusted_node_accounts: Annotated[
        str,
        plain_option(
            "--trusted-node-accounts",
            "CA_TRUSTED_NODE_ACCOUNTS",
            "Node proxies, which may have the identities of the pods on their own node.",
            "NAMESPACE/ACCOUNT,...",
        ),
    ] = "",
    output: OutputOption = Output.TEXT,
) -> None:
    """Check CA files. Exits with 0 only if they can sign."""
    import asyncio

    from cryptography import x509

    from citadel.ca.signer import prepare_issuer
    from citadel.cli.root_report import print_certificates, print_plan
    from citadel.cli.terminal import print_json, say
    from citadel.durations import format_time, utc_now
    from citadel.pki.certificates import name_of
    from citadel.pki.names import constrains
    from citadel.pki.paths import check_dates
    from citadel.store.base import load
    from citadel.store.inputs import load_material
    from citadel.store.locations import open_files, open_store
    from citadel.trust import status, targets
    from citadel.trust.adoption import adopted_state
    from citadel.trust.report import certificate_json
    from citadel.trust.revocation import crl_cautions, crl_problems
    from citadel.trust.state import Policy, SigningConfig

    async def main() -> None:
        now = utc_now()
        async with cluster.connect() as api:
            before = await load(open_store(state, api)) if state else None
            policy = before.policy if before else Policy(trust_domain)
            policy = replace(
                policy,
                node_proxies=policy.node_proxies or bool(trusted_node_accounts.strip()),
                server_names=(*policy.server_names, *checked_hostnames(hostname)),
            )
            domain = policy.trust_domain
            material = await load_material(open_files(files, api), passphrase_file, domain, now)
        authority = material.authority
        if authority.is_root and now >= authority.expiry:
            raise CitadelError(
                f"{name_of(authority.root)} expired at {format_time(authority.expiry)}: replace it, or let "
                "`citadel serve` adopt it, which renews it with its own key"
            )
        check_dates(authority.path, now)
        alone = adopted_state(policy, material, (), {}, now)
        prepare_issuer(SigningConfig(authority), material.key, domain, now)
        warnings = [*material.damage, *material.warnings]
        for ca in authority.path if not policy.server_names else ():
            if constrains(ca, x509.DNSName) or constrains(ca, x509.IPAddress):
                warnings.append(f"{name_of(ca)} constrains host names: give --hostname to have the CA's own checked")
        after = None
        if before and authority.digest in before.seen and authority != before.wanted.authority:
            warnings.append("these files have been at --cacerts before, so only `citadel root rotate --to` takes them")
        if before:
            after = targets.want(
                before, targets.supplied_target(before, material), material.key, material.crls, now, "Check"
            )
        if material.crls:
            warnings += [*crl_problems(after or alone, now), *crl_cautions(after or alone)]
        roles: list[tuple[str, Any]] = [("intermediate", each) for each in authority.intermediates]
        roles += [("root", each) for each in authority.roots]

        if output is Output.JSON:
            certificates = [{"role": role, **certificate_json(each)} for role, each in roles]
            plan = [asdict(step) for step in status.forecast(after, now)] if after else None
            print_json({"can_sign": True, "certificates": certificates, "warnings": warnings, "plan": plan})
            return
        say(f"{name_of(authority.signer)} can sign for {domain}.", "green")
        print_certificates(roles, now)
        for warning in warnings:
            say(f"Warning: {warning}", "bold red")
        if before and after:
            print_plan(before, after, now)

    try:
        asyncio.run(main())
    except CitadelError as error:
        if output is Output.JSON:
            print_json({"can_sign": False, "problem": str(error)})
        raise
