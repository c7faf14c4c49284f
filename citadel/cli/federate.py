"""`citadel federate add`, `list` and `remove`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from citadel.addresses import check_https_url
from citadel.cli.declared import with_flags
from citadel.cli.lists import print_csv
from citadel.cli.options import ListOutput, ListOutputOption
from citadel.cli.procedure import Procedure
from citadel.cli.root_report import describe_partner, print_certificates
from citadel.cli.state_options import StateOptions
from citadel.cli.terminal import print_json, say
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.flags import Flag, argument
from citadel.pki.bundles import Bundle, parse_bundle
from citadel.pki.certificates import name_of
from citadel.pki.pem import read_certificates
from citadel.pki.spiffe import check_trust_domain
from citadel.report.status_json import partner_json
from citadel.text import decode_text
from citadel.trust.partners import about_skipped, shared_roots, usable_bundle, with_partner, without_partner
from citadel.trust.state import Partner

_CSV_FIELDS = ("trust_domain", "profile", "url", "endpoint_id", "sequence", "polled", "refreshed", "problem")

federate = typer.Typer(no_args_is_help=True, help="Trust a partner's trust domain, for its own identities only.")


def _domain(text: str) -> str:
    return check_trust_domain(text.removeprefix("spiffe://").removesuffix("/"))


DomainArgument = Annotated[str, argument("DOMAIN", "The partner's trust domain.", _domain)]


@federate.command()
@with_flags
def add(
    domain: DomainArgument,
    where: StateOptions,
    procedure: Procedure,
    bundle: Annotated[
        Path | None, Flag("CITADEL_PARTNER_BUNDLE", "Its SPIFFE bundle, or its roots as PEM, from a safe channel.")
    ] = None,
    url: Annotated[
        str | None, Flag("CITADEL_PARTNER_URL", "Its bundle endpoint, for replicas to follow.", "URL")
    ] = None,
    endpoint_id: Annotated[
        str | None,
        Flag(
            "CITADEL_PARTNER_ENDPOINT_ID",
            "The ID that the endpoint must show under the partner's own roots (https_spiffe). Needs --bundle.",
            "SPIFFE-ID",
        ),
    ] = None,
    web_roots: Annotated[
        Path | None, Flag("CITADEL_PARTNER_WEB_ROOTS", "Check the endpoint's host name under these, not the system's.")
    ] = None,
) -> None:
    """Add a partner, or change how it is followed."""
    if not (bundle or url):
        raise CitadelError("nothing says where the partner's bundle is: give --bundle FILE, --url URL, or both")
    if (endpoint_id or web_roots) and not url:
        raise CitadelError("--endpoint-id and --web-roots say how to verify an endpoint: give its --url too")
    if endpoint_id and web_roots:
        raise CitadelError("--endpoint-id is for https_spiffe, and --web-roots for https_web: give only one")
    partner = Partner(
        domain,
        _read_bundle(bundle, domain) if bundle else None,
        check_https_url("--url", url) if url else "",
        endpoint_id or "",
        read_certificates(str(web_roots), read_file(web_roots)) if web_roots else (),
    )
    run = procedure.begin(where, "partner")
    proposal = run.attempt(lambda state, now: with_partner(state, partner, now))
    _print_plan(partner, utc_now())
    for root in shared_roots(partner, run.state.newest.config.bundle):
        cause = f"this mesh trusts {name_of(root)} for its own domain too"
        say(f"Warning: {cause}, so the partner's CA may be able to sign for it", "bold red")
    proposal.carry_out()
    say("Stored." + (" `citadel federate list` shows how the first poll went." if url else ""), "green")


@federate.command()
@with_flags
def remove(domain: DomainArgument, where: StateOptions, procedure: Procedure) -> None:
    """Stop trusting a partner."""
    proposal = procedure.begin(where, "partner").attempt(lambda state, now: without_partner(state, domain, now))
    say(f"Agents will refuse the SVIDs of {domain} within seconds. Open connections stay.", "bold")
    proposal.carry_out()
    say("Stored.", "green")


@federate.command("list")
@with_flags
def show(where: StateOptions, output: ListOutputOption = ListOutput.TEXT) -> None:
    """Show each partner, and when its bundle was last refreshed."""
    partners, now = where.look_at_state().federation.partners, utc_now()
    if output is ListOutput.CSV:
        print_csv(_CSV_FIELDS, map(partner_json, partners))
        return
    if output is ListOutput.JSON:
        print_json([partner_json(partner) for partner in partners])
        return
    if not partners:
        say("There is no partner.")
    for partner in partners:
        say(describe_partner(partner, now), "bold")
        if partner.url:
            say(f"  Endpoint: {partner.url} {partner.endpoint_id}".rstrip())
        if partner.problem:
            say(f"  The last poll failed: {partner.problem}", "red")


def _read_bundle(path: Path, domain: str) -> Bundle:
    text = decode_text(data := read_file(path))
    if not text.lstrip().startswith(("{", "[")):
        return usable_bundle(Bundle(read_certificates(str(path), data)), utc_now())
    bundle = usable_bundle(parse_bundle(str(path), text, domain), utc_now())
    if not (bundle.roots or bundle.jwt_keys):
        raise CitadelError(f"{path} has no key for SVIDs: ask for the partner's SPIFFE bundle")
    if bundle.skipped:
        say(f"Warning: {about_skipped(bundle)}", "bold red")
    return bundle


def _print_plan(partner: Partner, now: datetime) -> None:
    say(f"The keys of {partner.domain} will vouch for identities in that domain, and in no other.", "bold")
    if partner.bundle:
        print_certificates([("root", root) for root in partner.bundle.roots], now)
        say(f"JWT keys: {len(partner.bundle.jwt_keys)}")
    if partner.endpoint_id:
        say(f"Replicas follow {partner.url}, which must show {partner.endpoint_id} (https_spiffe).")
    elif partner.url:
        roots = "the given web roots" if partner.web_roots else "the system's roots"
        say(f"Replicas follow {partner.url}, whose host name is checked under {roots} (https_web).")
        say("If the endpoint shows a SPIFFE certificate instead, give --endpoint-id and --bundle.")
    else:
        say("Nothing refreshes this bundle: add it again before the partner changes its keys.")
    say("It reaches the Workload API, and Envoy behind an agent with --spiffe-validator.")
    say("Stock Istio proxies cannot keep trust domains apart, so they do not get it.")
