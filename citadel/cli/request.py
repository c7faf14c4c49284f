"""`citadel request`."""

from pathlib import Path
from typing import Annotated

import typer

from citadel.cli.ca_options import CaOptions
from citadel.cli.options import output_option, parsed_by, with_option_groups
from citadel.durations import format_time
from citadel.pki.spiffe import SpiffeId


@with_option_groups
def request(
    ca: CaOptions,
    out: Annotated[
        Path,
        output_option("--out", envvar="CITADEL_OUT", help="The folder for key.pem, cert-chain.pem and root-cert.pem."),
    ],
    impersonate: Annotated[
        SpiffeId | None,
        typer.Option(
            "--impersonate",
            envvar="CITADEL_IMPERSONATE",
            parser=parsed_by(SpiffeId.parse),
            metavar="SPIFFE-ID",
            help="Ask for a pod's identity, as the ztunnel on its node does.",
        ),
    ] = None,
) -> None:
    """Get one certificate and write it to files."""
    import asyncio

    from citadel.agent.client import read_token, request_identity
    from citadel.agent.output import write_identity
    from citadel.files import read_file
    from citadel.pki.pem import read_certificates

    settings = ca.settings()
    roots = read_certificates(str(settings.ca_root), read_file(settings.ca_root))
    token = read_token(settings.token_file)
    identity = asyncio.run(request_identity(settings, settings.ca_addr, roots, token, impersonate))
    write_identity(out, identity)
    print(f"{identity.spiffe_id}\nserial {identity.serial}, valid until {format_time(identity.expires)}, in {out}")
