"""`citadel serve`, and `citadel dev`, which runs a CA and one agent with no cluster."""

import asyncio
import os
import shlex
import shutil
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

from citadel.agent.run import running_agent
from citadel.agent.settings import AgentSettings
from citadel.auth.join import mint_join_token
from citadel.auth.settings import parse_list
from citadel.cli.beyond_options import FederationOptions, NameOptions
from citadel.cli.options import (
    LogLevel,
    LogLevelOption,
    duration_default,
    duration_option,
    output_option,
    plain_option,
    with_option_groups,
)
from citadel.cli.server_options import (
    AuthOptions,
    LedgerOptions,
    ListenOptions,
    PortOptions,
    PublishOptions,
    TrustOptions,
    parse_hostnames,
)
from citadel.cli.state_options import (
    StateOptions,
)
from citadel.cli.upstream_options import UpstreamOptions
from citadel.durations import format_duration, utc_now
from citadel.errors import CitadelError
from citadel.files import make_folder, write_file
from citadel.logs import LogBuffer, configure_logs
from citadel.pki.spiffe import SpiffeId
from citadel.replica.reconciler import Reconciler
from citadel.server.recording import LedgerSettings
from citadel.server.run import ServerSettings, running_ca
from citadel.store.folder import ROOTS_FILE
from citadel.store.locations import RootNames
from citadel.tasks import background, off_loop, run_until_signalled
from citadel.trust.state import SharedSettings


@with_option_groups
def serve(
    where: StateOptions,
    listeners: ListenOptions,
    trust: TrustOptions,
    upstream: UpstreamOptions,
    auth: AuthOptions,
    ledger: LedgerOptions,
    publishing: PublishOptions,
    names: NameOptions,
    federation: FederationOptions,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Run the CA."""
    renews_by_certificate = listeners.mtls_listen is not None
    auth_settings, publish = auth.settings(client_certificates=renews_by_certificate), publishing.settings()
    istiod_names = (f"istiod.{auth_settings.istio_namespace}.svc", *publish.istiod_hosts) if publish else ()
    upstream_settings = upstream.settings()
    endpoint = federation.endpoint()
    hostnames = listeners.hostnames(*([endpoint.address] if endpoint else []))
    naming = names.naming((*hostnames, *parse_list(publishing.istiod_hosts)), auth_settings.istio_namespace)
    settings = ServerSettings(
        state=where.location,
        listen=listeners.listen,
        monitoring=listeners.monitoring,
        mtls_listen=listeners.mtls_listen,
        hostnames=hostnames,
        max_calls=listeners.max_calls,
        max_streams=listeners.max_streams,
        idle_timeout=listeners.idle_timeout,
        max_lifetime=trust.max_ttl,
        policy=SharedSettings(
            trust_domain=auth_settings.trust_domain,
            aliases=auth_settings.trust_domain_aliases,
            lifetime=trust.default_ttl,
            margin=trust.rotation_margin,
            # istiod must be restarted before a VM shows it a chain under a new root.
            hold=trust.hold_rotations or renews_by_certificate,
            publishing=publish is not None,
            publish_revocations=publishing.publish_revocations,
            crl_file=trust.crls is not None,
            root_lifetime=trust.root_ttl,
            key_type=trust.key_type,
            key_store=trust.key_store or "",
            node_proxies=bool(auth_settings.trusted_node_accounts),
            server_names=tuple(sorted({*parse_hostnames(listeners.hostname), *istiod_names})),
            upstream=upstream_settings.name if upstream_settings else "",
            refresh_hint=federation.refresh_hint(),
            jwt=federation.jwt(),
            name_templates=tuple(template.text for template in naming.templates),
        ),
        cacerts=trust.cacerts,
        passphrase_file=trust.passphrase_file,
        extra_roots=trust.extra_roots,
        crls=trust.crls,
        new_root=trust.new_root,
        root_names=RootNames(auth_settings.istio_namespace, trust.root_configmap),
        auth=auth_settings,
        ledger=LedgerSettings(ledger.ledger, ledger.ledger_retention),
        publish=publish,
        upstream=upstream_settings,
        naming=naming,
        endpoint=endpoint,
    )

    async def main() -> None:
        async with where.connect() as api, running_ca(settings, api):
            await asyncio.Event().wait()

    configure_logs(log_level)
    run_until_signalled(main())


_IDENTITY = SpiffeId("cluster.local", "default", "dev")
_TOKEN_LIFETIME = timedelta(hours=1)
_WELCOME = """
Citadel is running. Ctrl-C stops it.

  Identity   {identity}
  Socket     {socket}  (Envoy SDS and the SPIFFE Workload API)
  CA         {address}
  Metrics    http://{monitoring}/metrics
  Log        {log}

Try, in another terminal{activate}:

  openssl x509 -in {folder}/certs/cert-chain.pem -noout -text
  citadel root status --state {folder}/state
  citadel root rotate --state {folder}/state
  citadel token shop/cart --state {folder}/state > {folder}/cart.token
  citadel request --ca-addr {address} --ca-root {folder}/state/root-cert.pem \\
    --token-file {folder}/cart.token --ttl {ttl} --out {folder}/cart

examples/envoy/ in Citadel's repository connects Envoy to the socket.
"""


@with_option_groups
def dev(
    ports: PortOptions,
    folder: Annotated[
        Path, output_option("--dir", envvar="CITADEL_DEV_DIR", help="Holds the state, the socket and the certificates.")
    ] = Path(".citadel"),
    ttl: Annotated[
        timedelta,
        duration_option("--ttl", envvar="SECRET_TTL", help="A certificate's lifetime. Try 1m to watch rotations."),
    ] = duration_default("24h"),
    log_level: Annotated[
        LogLevel | None,
        plain_option("--log-level", "CITADEL_LOG_LEVEL", "Show the log, from this level up, and keep no file of it."),
    ] = None,
) -> None:
    """Run a CA and one agent, with no cluster."""
    if not timedelta(seconds=2) <= ttl <= timedelta(days=90):
        raise CitadelError("--ttl is out of range: set it between 2s and 90d")
    # One machine has one clock and no kubelet, so a rotation need not wait long for either.
    policy = SharedSettings(lifetime=ttl, margin=min(SharedSettings().margin, ttl / 10))
    server = ServerSettings(
        folder / "state", ports.listen, ports.monitoring, hostnames=(ports.listen.host,), policy=policy
    )
    token_file, socket = folder / "token", folder / "agent.sock"
    log_file = None if log_level else folder / "citadel.log"
    activate = "" if shutil.which("citadel") else f", after `. {shlex.quote(str(Path(sys.prefix, 'bin/activate')))}`"

    async def main() -> None:
        async with (
            running_ca(server, None, wait_for_state=False) as ca,
            background(_keep_token(ca.reconciler, token_file)),
        ):
            settings = AgentSettings(
                ca_addr=ca.address,
                ca_root=folder / "state" / ROOTS_FILE,
                token_file=token_file,
                socket=socket,
                ttl=ttl,
                output_certs=folder / "certs",
            )
            async with running_agent(settings) as agent:
                facts = {"identity": await agent.first_identity(), "address": ca.address, "monitoring": ca.monitoring}
                welcome = _WELCOME.format(
                    socket=socket,
                    log=log_file or "standard error",
                    folder=shlex.quote(str(folder)),
                    activate=activate,
                    ttl=format_duration(ttl),
                    **facts,
                )
                # Standard output is often the log's own pipe, and may be as stuck.
                LogBuffer(sys.stdout.fileno()).write(os.fsencode(f"{welcome}\n"))
                await asyncio.Event().wait()

    make_folder(folder)
    configure_logs(log_level or LogLevel.INFO, log_file)
    run_until_signalled(main())


async def _keep_token(reconciler: Reconciler, path: Path) -> None:
    """Keeps a fresh token in the agent's file, as a kubelet would. It goes by the wall clock, since laptops sleep."""
    key, minted = b"", utc_now()
    while True:
        now, snapshot = utc_now(), reconciler.snapshot
        if snapshot and (snapshot.state.access.join_key != key or abs(now - minted) > _TOKEN_LIFETIME / 2):
            key, minted = snapshot.state.access.join_key, now
            token = mint_join_token(key, _IDENTITY, _TOKEN_LIFETIME, now)
            await off_loop(path, partial(write_file, path, token.encode()))
        await asyncio.sleep(1)
