"""`citadel serve`."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from citadel.cli.auth_options import AuthOptions
from citadel.cli.key_options import KeyStoreOption, KeyTypeOption
from citadel.cli.ledger_options import LedgerOptions
from citadel.cli.listen_options import ListenOptions, parse_hostnames
from citadel.cli.options import (
    LogLevel,
    LogLevelOption,
    duration_default,
    duration_option,
    with_option_groups,
)
from citadel.cli.publish_options import PublishOptions
from citadel.cli.state_options import PassphraseOption, RootConfigMapOption, StateOptions, location_option
from citadel.store.locations import RootNames


@dataclass(frozen=True)
class TrustOptions:
    default_ttl: Annotated[
        timedelta,
        duration_option(
            "--default-ttl", envvar="DEFAULT_WORKLOAD_CERT_TTL", help="A leaf's life if none is asked for."
        ),
    ] = duration_default("24h")
    max_ttl: Annotated[
        timedelta, duration_option("--max-ttl", envvar="MAX_WORKLOAD_CERT_TTL", help="Refuse requests for longer.")
    ] = duration_default("2160h")
    cacerts: Annotated[
        Any,
        location_option("--cacerts", "CITADEL_CACERTS", "FILES", "Sign with these, and follow changes to them."),
    ] = None
    passphrase_file: PassphraseOption = None
    extra_roots: Annotated[
        Path | None,
        typer.Option(
            "--extra-roots", envvar="CITADEL_EXTRA_ROOTS", help="A file of roots to trust but not sign under."
        ),
    ] = None
    new_root: Annotated[
        bool,
        typer.Option(
            "--new-root",
            envvar="CITADEL_NEW_ROOT",
            help="If there is no state, start one even though a mesh exists that will not trust it.",
        ),
    ] = False
    root_configmap: RootConfigMapOption = "istio-ca-root-cert"
    root_ttl: Annotated[
        timedelta,
        duration_option(
            "--root-ttl", envvar="CITADEL_SELF_SIGNED_CA_CERT_TTL", help="The life of a root that it makes."
        ),
    ] = duration_default("87600h")
    key_type: KeyTypeOption = "P-256"
    key_store: KeyStoreOption = None
    rotation_margin: Annotated[
        timedelta,
        duration_option(
            "--rotation-margin",
            envvar="CITADEL_ROTATION_MARGIN",
            help="Added to each wait in a rotation, for clock skew and the kubelet's delay.",
        ),
    ] = duration_default("10m")
    hold_rotations: Annotated[
        bool,
        typer.Option(
            "--hold-rotations",
            envvar="CITADEL_HOLD_ROTATIONS",
            help="Wait for `citadel root release` at each step: other CAs share this root.",
        ),
    ] = False


@with_option_groups
def serve(
    where: StateOptions,
    listeners: ListenOptions,
    trust: TrustOptions,
    auth: AuthOptions,
    ledger: LedgerOptions,
    publishing: PublishOptions,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Run the CA."""
    import asyncio

    from citadel.logs import configure_logs
    from citadel.server.run import running_ca
    from citadel.server.settings import ServerSettings
    from citadel.tasks import run_until_signalled
    from citadel.trust.state import Policy

    renews_by_certificate = listeners.mtls_listen is not None
    auth_settings, publish = auth.settings(client_certificates=renews_by_certificate), publishing.settings()
    istiod_names = (f"istiod.{auth_settings.istio_namespace}.svc", *publish.istiod_hosts) if publish else ()
    settings = ServerSettings(
        state=where.location,
        listen=listeners.listen,
        monitoring=listeners.monitoring,
        mtls_listen=listeners.mtls_listen,
        hostnames=listeners.hostnames(),
        max_calls=listeners.max_calls,
        max_lifetime=trust.max_ttl,
        policy=Policy(
            trust_domain=auth_settings.trust_domain,
            aliases=auth_settings.trust_domain_aliases,
            lifetime=trust.default_ttl,
            margin=trust.rotation_margin,
            # istiod must be restarted before a VM shows it a chain under a new root.
            hold=trust.hold_rotations or renews_by_certificate,
            publishing=publish is not None,
            root_lifetime=trust.root_ttl,
            key_type=trust.key_type,
            key_store=trust.key_store or "",
            node_proxies=bool(auth_settings.trusted_node_accounts),
            server_names=tuple(sorted({*parse_hostnames(listeners.hostname), *istiod_names})),
        ),
        cacerts=trust.cacerts,
        passphrase_file=trust.passphrase_file,
        extra_roots=trust.extra_roots,
        new_root=trust.new_root,
        root_names=RootNames(auth_settings.istio_namespace, trust.root_configmap),
        auth=auth_settings,
        ledger=ledger.settings(),
        publish=publish,
    )

    async def main() -> None:
        async with where.connect() as api, running_ca(settings, api):
            await asyncio.Event().wait()

    configure_logs(log_level)
    run_until_signalled(main())
