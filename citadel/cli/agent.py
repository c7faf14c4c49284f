"""`citadel agent` and `citadel request`, which get certificates from a CA."""

import asyncio
import re
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from citadel.addresses import Address
from citadel.agent.client import read_token, request_identity, request_jwt
from citadel.agent.join_key import JoinKeys
from citadel.agent.output import write_identity
from citadel.agent.run import running_agent
from citadel.agent.settings import AgentSettings, CaSettings
from citadel.cli.options import (
    LogLevel,
    LogLevelOption,
    address_option,
    duration_default,
    duration_option,
    output_option,
    parsed_by,
    with_option_groups,
)
from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.files import make_output_private, read_file
from citadel.logs import configure_logs
from citadel.pki.jwt_svid import check_audiences
from citadel.pki.keys import KeyType
from citadel.pki.pem import read_certificates
from citadel.pki.spiffe import SpiffeId
from citadel.tasks import run_until_signalled


class Algorithm(StrEnum):
    """The values of Istio's ECC_SIGNATURE_ALGORITHM."""

    ECDSA = "ECDSA"


class Curve(StrEnum):
    """The values of Istio's ECC_CURVE."""

    P256 = "P256"
    P384 = "P384"


class RsaBits(StrEnum):
    """The sizes that a workload's RSA key can have."""

    BITS_2048 = "2048"
    BITS_3072 = "3072"
    BITS_4096 = "4096"


def _header_value(text: str) -> str:
    if not re.fullmatch("[!-~]{0,253}", text):
        raise CitadelError(f"{text!r} is not a name: use up to 253 ASCII characters, without spaces")
    return text


@dataclass(frozen=True)
class CaOptions:
    """The flags that say how to ask a CA for a certificate."""

    ca_addr: Annotated[Address, address_option("--ca-addr", envvar="CA_ADDR", help="Where the CA listens.")]
    ca_root: Annotated[
        Path,
        typer.Option(
            "--ca-root", envvar="CA_ROOT_CA", readable=False, help="The roots that the CA's certificate is under."
        ),
    ]
    token_file: Annotated[
        Path,
        typer.Option(
            "--token-file", envvar="CITADEL_TOKEN_FILE", readable=False, help="A service-account or join token."
        ),
    ]
    ca_server_name: Annotated[
        str | None,
        typer.Option(
            "--ca-server-name",
            envvar="ISTIOD_SAN",
            parser=parsed_by(_header_value),
            metavar="NAME",
            help="The name in the CA's certificate, if it is not the host in --ca-addr.",
        ),
    ] = None
    cluster_id: Annotated[
        str | None,
        typer.Option(
            "--cluster-id",
            envvar="ISTIO_META_CLUSTER_ID",
            parser=parsed_by(_header_value),
            metavar="NAME",
            help="The cluster that made the token, if it is not the CA's own.",
        ),
    ] = None
    ttl: Annotated[timedelta, duration_option("--ttl", envvar="SECRET_TTL", help="The lifetime to ask for.")] = (
        duration_default("24h")
    )
    ecc_curve: Annotated[Curve, typer.Option("--ecc-curve", envvar="ECC_CURVE", help="The key's curve.")] = Curve.P256
    rsa_key_size: Annotated[
        RsaBits | None,
        typer.Option("--rsa-key-size", envvar="WORKLOAD_RSA_KEY_SIZE", help="Use an RSA key, of this many bits."),
    ] = None
    ecc_signature_algorithm: Annotated[
        Algorithm | None,
        typer.Option(
            "--ecc-signature-algorithm",
            envvar="ECC_SIGNATURE_ALGORITHM",
            help="Use an elliptic-curve key even if an RSA size is set.",
        ),
    ] = None

    def settings(self) -> CaSettings:
        if self.ttl < timedelta(seconds=1):
            raise CitadelError("--ttl (SECRET_TTL) is under a second: give a lifetime such as 24h")
        rsa = self.rsa_key_size and not self.ecc_signature_algorithm
        return CaSettings(
            ca_addr=self.ca_addr,
            ca_root=self.ca_root,
            token_file=self.token_file,
            ca_server_name=self.ca_server_name,
            cluster_id=self.cluster_id,
            ttl=self.ttl,
            key_type=cast("KeyType", f"RSA-{self.rsa_key_size}" if rsa else self.ecc_curve.replace("P", "P-")),
        )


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
        Path | None,
        typer.Option("--socket", envvar="CITADEL_SOCKET", help="The Unix socket for SDS and the Workload API."),
    ] = None,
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
            help="Make Envoy accept each root for its own trust domain only, and give it partners' roots.",
        ),
    ] = False,
    monitoring: Annotated[
        Address | None,
        address_option("--monitoring", envvar="CITADEL_AGENT_MONITORING", help="Serve /ready, /healthz and /metrics."),
    ] = None,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Keep one workload supplied with a certificate: over SDS, over the SPIFFE Workload API, and as files."""
    if not (socket or output_certs):
        raise typer.BadParameter("nothing would get the certificate: give --socket, --output-certs or both")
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


@with_option_groups
def request(
    ca: CaOptions,
    out: Annotated[
        Path | None,
        output_option("--out", envvar="CITADEL_OUT", help="The folder for key.pem, cert-chain.pem and root-cert.pem."),
    ] = None,
    jwt: Annotated[
        list[str] | None,
        typer.Option(
            "--jwt",
            envvar="CITADEL_JWT_AUDIENCE",
            metavar="AUDIENCE",
            help="Print a JWT-SVID for this audience instead.",
        ),
    ] = None,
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
    """Get one certificate and write it to files, or print one JWT-SVID."""
    if bool(out) == bool(jwt):
        raise typer.BadParameter("give one: --out FOLDER for a certificate, or --jwt AUDIENCE for a token")
    if jwt and impersonate:
        raise CitadelError("a JWT-SVID is only for the caller's own identity: leave --impersonate out")
    settings = ca.settings()
    roots = read_certificates(str(settings.ca_root), read_file(settings.ca_root))
    token = read_token(settings.token_file)
    if out is None:
        make_output_private()
        print(asyncio.run(request_jwt(settings, settings.ca_addr, roots, token, check_audiences(jwt or ()))))
        return
    key = JoinKeys(settings.key_type, out).for_token(token)
    identity = asyncio.run(request_identity(settings, settings.ca_addr, roots, token, impersonate, key=key))
    write_identity(out, identity)
    print(f"{identity.spiffe_id}\nserial {identity.serial}, valid until {format_time(identity.expires)}, in {out}")
