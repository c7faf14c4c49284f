"""The flags of `citadel serve` for peers outside the mesh: names in leaves, the bundle endpoint, and JWT-SVIDs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

import typer

from citadel.addresses import Address, check_https_url
from citadel.auth.naming import Naming
from citadel.auth.settings import parse_list
from citadel.cli.options import address_option, duration_default, duration_option, parse_namespace, plain_option
from citadel.durations import format_duration
from citadel.errors import CitadelError
from citadel.federation.settings import EndpointSettings
from citadel.pki.templates import Template
from citadel.trust.state import DEFAULT_REFRESH_HINT, JwtPolicy, SharedSettings

_MAX_TEMPLATES = 16


@dataclass(frozen=True)
class NameOptions:
    """The flags that add names to workloads' leaves."""

    dns_name: Annotated[
        list[str] | None,
        plain_option(
            "--dns-name",
            "CITADEL_DNS_NAME",
            "Add a name such as {account}.{namespace}.svc to each leaf. Repeat it, or separate with commas.",
            "TEMPLATE",
        ),
    ] = None
    common_name: Annotated[
        str | None,
        plain_option(
            "--common-name",
            "CITADEL_COMMON_NAME",
            "Give each leaf a subject such as {namespace}/{account}.",
            "TEMPLATE",
        ),
    ] = None
    dns_namespace: Annotated[
        list[str] | None,
        plain_option(
            "--dns-namespace",
            "CITADEL_DNS_NAMESPACE",
            "Apply those templates only in this namespace. Repeat it, or separate with commas.",
            "NAME",
        ),
    ] = None

    def naming(self, own_hosts: Sequence[str], istio_namespace: str) -> Naming:
        texts, namespaces = (parse_list(",".join(values or ())) for values in (self.dns_name, self.dns_namespace))
        if len(texts) > _MAX_TEMPLATES:
            raise CitadelError(f"--dns-name is given over {_MAX_TEMPLATES} times, which is the limit")
        if self.dns_namespace and not (namespaces and (texts or self.common_name)):
            raise CitadelError("--dns-namespace narrows --dns-name or --common-name: give it a name, and one of those")
        return Naming(
            dns_names=tuple(dict.fromkeys(_template("--dns-name", Template.for_dns, text) for text in texts)),
            common_name=_template("--common-name", Template.for_common_name, self.common_name)
            if self.common_name
            else None,
            namespaces=frozenset(map(parse_namespace, namespaces)),
            own_hosts=tuple(own_hosts),
            istio_namespace=istio_namespace,
        )


def _template(flag: str, parse: Callable[[str], Template], text: str) -> Template:
    try:
        return parse(text)
    except CitadelError as error:
        raise CitadelError(f"{flag} {error}") from None


@dataclass(frozen=True)
class FederationOptions:
    """The flags that publish this domain's bundle, and that turn JWT-SVIDs on."""

    bundle_endpoint: Annotated[
        Address | None,
        address_option(
            "--bundle-endpoint",
            envvar="CITADEL_BUNDLE_ENDPOINT",
            help="Serve the SPIFFE bundle and OIDC discovery here, over HTTPS.",
        ),
    ] = None
    bundle_endpoint_cert: Annotated[
        Path | None,
        plain_option(
            "--bundle-endpoint-cert",
            "CITADEL_BUNDLE_ENDPOINT_CERT",
            "Show this chain there (https_web), and not one of the CA's own (https_spiffe).",
        ),
    ] = None
    bundle_endpoint_key: Annotated[
        Path | None, plain_option("--bundle-endpoint-key", "CITADEL_BUNDLE_ENDPOINT_KEY", "The key of that chain.")
    ] = None
    bundle_refresh_hint: Annotated[
        timedelta | None,
        duration_option(
            "--bundle-refresh-hint",
            envvar="CITADEL_BUNDLE_REFRESH_HINT",
            help="How often others fetch the bundle. Changes of roots and JWT keys wait five times this. Default: 5m.",
        ),
    ] = None
    jwt_issuer: Annotated[
        str | None,
        plain_option("--jwt-issuer", "CITADEL_JWT_ISSUER", "Issue JWT-SVIDs, with this as their iss.", "URL"),
    ] = None
    jwt_ttl: Annotated[
        timedelta, duration_option("--jwt-ttl", envvar="CITADEL_JWT_TTL", help="The life of a JWT-SVID.")
    ] = duration_default("5m")
    jwt_algorithm: Annotated[
        Literal["RS256", "ES256"],
        typer.Option("--jwt-algorithm", envvar="CITADEL_JWT_ALGORITHM", help="How JWT-SVIDs are signed."),
    ] = "RS256"
    jwt_key_ttl: Annotated[
        timedelta, duration_option("--jwt-key-ttl", envvar="CITADEL_JWT_KEY_TTL", help="How long each JWT key signs.")
    ] = duration_default("720h")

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
