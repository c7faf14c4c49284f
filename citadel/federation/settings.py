"""What an operator can choose about the bundle endpoint and JWT-SVIDs."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from citadel.addresses import Address, check_https_url
from citadel.durations import format_duration
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.trust.state import DEFAULT_REFRESH_HINT, JwtPolicy, SharedSettings

_USUAL = JwtPolicy(issuer="")


@dataclass(frozen=True)
class EndpointSettings:
    """Where the bundle endpoint listens, and what it shows."""

    address: Address
    files: tuple[Path, Path] | None = None
    """A supplied chain and its key. Without them, the CA signs the endpoint's certificate itself."""


@dataclass(frozen=True)
class FederationSettings:
    """The flags that publish this domain's bundle, and that turn JWT-SVIDs on."""

    bundle_endpoint: Annotated[
        Address | None, Flag("CITADEL_BUNDLE_ENDPOINT", "Serve the SPIFFE bundle and OIDC discovery here, over HTTPS.")
    ] = None
    bundle_endpoint_cert: Annotated[
        Path | None,
        Flag(
            "CITADEL_BUNDLE_ENDPOINT_CERT",
            "Show this chain there (https_web), and not one of the CA's own (https_spiffe).",
        ),
    ] = None
    bundle_endpoint_key: Annotated[Path | None, Flag("CITADEL_BUNDLE_ENDPOINT_KEY", "The key of that chain.")] = None
    bundle_refresh_hint: Annotated[
        timedelta | None,
        Flag(
            "CITADEL_BUNDLE_REFRESH_HINT",
            "How often others fetch the bundle. Changes of roots and JWT keys wait five times this. Default: 5m.",
        ),
    ] = None
    jwt_issuer: Annotated[str | None, Flag("CITADEL_JWT_ISSUER", "Issue JWT-SVIDs, with this as their iss.", "URL")] = (
        None
    )
    jwt_ttl: Annotated[timedelta, Flag("CITADEL_JWT_TTL", "The life of a JWT-SVID.")] = _USUAL.lifetime
    jwt_algorithm: Annotated[Literal["RS256", "ES256"], Flag("CITADEL_JWT_ALGORITHM", "How JWT-SVIDs are signed.")] = (
        "RS256"
    )
    jwt_key_ttl: Annotated[timedelta, Flag("CITADEL_JWT_KEY_TTL", "How long each JWT key signs.")] = _USUAL.key_lifetime

    def endpoint(self) -> EndpointSettings | None:
        chain, key = self.bundle_endpoint_cert, self.bundle_endpoint_key
        if (chain or key) and not (chain and key and self.bundle_endpoint):
            raise CitadelError(
                "--bundle-endpoint-cert and --bundle-endpoint-key need each other, and --bundle-endpoint"
            )
        files = (chain, key) if chain and key else None
        return EndpointSettings(self.bundle_endpoint, files) if self.bundle_endpoint else None

    def refresh_hint(self) -> timedelta | None:
        hint = self.bundle_refresh_hint
        if hint is None:
            return DEFAULT_REFRESH_HINT if self.bundle_endpoint or self.jwt_issuer else None
        if not timedelta(seconds=1) <= hint <= timedelta(hours=24):
            raise CitadelError("--bundle-refresh-hint is out of range: set it between 1s and 24h")
        return hint

    def jwt(self) -> JwtPolicy | None:
        if not self.jwt_issuer:
            return None
        if set("?#") & set(check_https_url("--jwt-issuer", self.jwt_issuer)):
            raise CitadelError("--jwt-issuer has a query or a fragment, which OIDC forbids: leave it out")
        if not timedelta(seconds=2) <= self.jwt_ttl <= timedelta(hours=24):
            raise CitadelError("--jwt-ttl is out of range: set it between 2s and 24h")
        # Otherwise keys would pile up, waiting to sign or for their last tokens to end.
        shortest = max(self.jwt_ttl, 2 * SharedSettings(refresh_hint=self.refresh_hint()).partner_wait)
        if not shortest <= self.jwt_key_ttl <= timedelta(days=3650):
            raise CitadelError(f"--jwt-key-ttl is out of range: set it between {format_duration(shortest)} and 87600h")
        key_type: Literal["RSA-2048", "P-256"] = "RSA-2048" if self.jwt_algorithm == "RS256" else "P-256"
        return JwtPolicy(self.jwt_issuer, self.jwt_ttl, key_type, self.jwt_key_ttl)
