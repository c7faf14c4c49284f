"""The flags that say how to ask a CA for a certificate."""

import re
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from citadel.addresses import Address
from citadel.cli.options import address_option, duration_default, duration_option, parsed_by
from citadel.errors import CitadelError

if TYPE_CHECKING:
    from citadel.agent.settings import CaSettings
    from citadel.pki.keys import KeyType


class Algorithm(StrEnum):
    ECDSA = "ECDSA"


class Curve(StrEnum):
    P256 = "P256"
    P384 = "P384"


class RsaBits(StrEnum):
    BITS_2048 = "2048"
    BITS_3072 = "3072"
    BITS_4096 = "4096"


def _header_value(text: str) -> str:
    if not re.fullmatch("[!-~]{0,253}", text):
        raise CitadelError(f"{text!r} is not a name: use up to 253 ASCII characters, without spaces")
    return text


@dataclass(frozen=True)
class CaOptions:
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

    def settings(self) -> "CaSettings":
        from citadel.agent.settings import CaSettings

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
