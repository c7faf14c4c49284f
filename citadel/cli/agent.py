"""`citadel agent`."""

import asyncio
import re
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from citadel.addresses import Address
from citadel.agent.run import running_agent
from citadel.agent.settings import AgentSettings
from citadel.cli.ca_options import CaOptions
from citadel.cli.options import LogLevel, LogLevelOption, address_option, output_option, parsed_by, with_option_groups
from citadel.errors import CitadelError
from citadel.logs import configure_logs
from citadel.tasks import run_until_signalled

_PRIVATE = cast(int, "0600")  # typer passes defaults through the parser too


def _mode(text: str) -> int:
    if not re.fullmatch("0?[4-7][0-7]{2}", text):
        raise CitadelError(f"{text!r} is not a file mode that its owner can read: write it in octal, like 0660")
    return int(text, 8)


def _ratio(text: str) -> float:
    if not re.fullmatch(r"0|1(\.0*)?|0?\.[0-9]+", text):
        raise CitadelError(f"{text!r} is not a ratio: give a number from 0 to 1, like 0.5")
    return float(text)


def _mode_option(flag: str, envvar: str, text: str) -> Any:
    return typer.Option(flag, envvar=envvar, help=text, parser=parsed_by(_mode), metavar="MODE")


def _ratio_option(flag: str, envvar: str, text: str) -> Any:
    return typer.Option(flag, envvar=envvar, help=text, parser=parsed_by(_ratio), metavar="RATIO")


@with_option_groups
def agent(
    ca: CaOptions,
    socket: Annotated[
        Path, typer.Option("--socket", envvar="CITADEL_SOCKET", help="The Unix socket for SDS and the Workload API.")
    ],
    socket_mode: Annotated[
        int, _mode_option("--socket-mode", "CITADEL_SOCKET_MODE", "Whoever may connect gets the private key.")
    ] = _PRIVATE,
    mtls_addr: Annotated[
        Address | None,
        address_option(
            "--mtls-addr", envvar="CITADEL_MTLS_ADDR", help="Renew by certificate here: the CA's --mtls-listen."
        ),
    ] = None,
    grace_ratio: Annotated[
        float, _ratio_option("--grace-ratio", "SECRET_GRACE_PERIOD_RATIO", "Renew with this much of the life left.")
    ] = 0.5,
    grace_jitter: Annotated[
        float,
        _ratio_option("--grace-jitter", "SECRET_GRACE_PERIOD_RATIO_JITTER", "Vary that by up to this, either way."),
    ] = 0.01,
    output_certs: Annotated[
        Path | None,
        output_option(
            "--output-certs", envvar="OUTPUT_CERTS", help="Keep the key, chain and roots in this folder too."
        ),
    ] = None,
    key_mode: Annotated[int, _mode_option("--key-mode", "CITADEL_KEY_MODE", "The mode of key.pem there.")] = _PRIVATE,
    on_change: Annotated[
        str | None,
        typer.Option(
            "--on-change", envvar="CITADEL_ON_CHANGE", metavar="COMMAND", help="Run this after those files change."
        ),
    ] = None,
    secret_folders: Annotated[
        list[Path] | None,
        typer.Option(
            "--secret-folder",
            envvar="CITADEL_SECRET_FOLDERS",
            help="Serve file-cert: and file-root: names from this folder. May be repeated.",
        ),
    ] = None,
    crl_file: Annotated[
        Path | None,
        typer.Option("--crl-file", envvar="CITADEL_CRL_FILE", help="Send the CRLs in this file with the roots."),
    ] = None,
    spiffe_validator: Annotated[
        bool,
        typer.Option(
            "--spiffe-validator",
            envvar="CITADEL_SPIFFE_VALIDATOR",
            help="Make Envoy accept the roots for this trust domain only.",
        ),
    ] = False,
    monitoring: Annotated[
        Address | None,
        address_option("--monitoring", envvar="CITADEL_AGENT_MONITORING", help="Serve /ready, /healthz and /metrics."),
    ] = None,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Keep one workload supplied with a certificate: over SDS, over the SPIFFE Workload API, and as files."""
    if on_change and not output_certs:
        raise CitadelError("--on-change runs after files are written: give --output-certs too")
    settings = AgentSettings(
        **vars(ca.settings()),
        socket=socket,
        socket_mode=socket_mode,
        mtls_addr=mtls_addr,
        grace_ratio=grace_ratio,
        grace_jitter=grace_jitter,
        output_certs=output_certs,
        key_mode=key_mode,
        on_change=on_change,
        secret_folders=tuple(secret_folders or ()),
        crl_file=crl_file,
        spiffe_validator=spiffe_validator,
        monitoring=monitoring,
    )

    async def main() -> None:
        async with running_agent(settings):
            await asyncio.Event().wait()

    configure_logs(log_level)
    run_until_signalled(main())
