"""The flags that say who may have a certificate."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from citadel.cli.options import TrustDomainOption, duration_default, duration_option

if TYPE_CHECKING:
    from citadel.server.authentication import AuthSettings


@dataclass(frozen=True)
class AuthOptions:
    trust_domain: TrustDomainOption = "cluster.local"
    max_staleness: Annotated[
        timedelta,
        duration_option(
            "--max-staleness",
            envvar="CITADEL_MAX_STALENESS",
            help="Sign nothing from a trust state or a cluster cache that was last confirmed longer ago than this.",
        ),
    ] = duration_default("10m")
    istio_namespace: Annotated[
        str, typer.Option("--istio-namespace", envvar="CITADEL_ISTIO_NAMESPACE", help="Where istiod runs.")
    ] = "istio-system"

    def settings(self, *, client_certificates: bool = False) -> "AuthSettings":
        """`client_certificates` says that --mtls-listen is on."""
        from citadel.server.authentication import AuthSettings

        return AuthSettings(self.trust_domain, self.max_staleness, self.istio_namespace)
