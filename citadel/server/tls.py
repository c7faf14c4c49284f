"""The CA's own TLS certificate. It is renewed from the last known state, so it never waits for the store."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from functools import partial

import grpc
import structlog

from citadel.ca.signer import ServerCertificate, sign_server
from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.certificates import certificates_pem
from citadel.trust.crossing import servable_hosts, serving_chain
from citadel.trust.state import State

log = structlog.get_logger()

# pilot-agent checks for istiod's name whenever it dials localhost. Those that name constraints forbid are left out.
_ALWAYS = ("localhost", "127.0.0.1", "::1", "istiod.istio-system.svc")
_KEY_WAIT_SECONDS = 5


class OwnCertificate:
    """Keeps the certificate that the listeners show, and the roots for client certificates."""

    def __init__(self, hostnames: Sequence[str], purpose: str = "ca-tls", spiffe_id: str = "") -> None:
        self._purpose, self._spiffe_id = purpose, spiffe_id
        self._hosts = tuple(dict.fromkeys((*hostnames, *_ALWAYS)))
        self._made_from: object = None
        self._client_roots = b""
        self._failing = False
        self._exists = asyncio.Event()
        self.current: ServerCertificate | None = None

    async def first(self) -> None:
        await self._exists.wait()

    def unready(self, now: datetime) -> str | None:
        if self.current is None:
            return "the CA has no TLS certificate yet"
        expiry = self.current.leaf.not_valid_after_utc
        return f"the CA's TLS certificate expired at {format_time(expiry)}" if now >= expiry else None

    async def refresh(self, state: State, now: datetime) -> None:
        epochs = state.live(now)
        self._client_roots = certificates_pem(dict.fromkeys(epoch.config.authority.root for epoch in epochs))
        hosts = servable_hosts(state, self._hosts, now)
        made_from = (state.newest.config.authority.path, serving_chain(state, now), hosts)
        if made_from == self._made_from and not self._due(state, now):
            return
        try:
            async with asyncio.timeout(_KEY_WAIT_SECONDS):
                sign = partial(sign_server, state, self._purpose, hosts, state.policy.lifetime, now, self._spiffe_id)
                self.current = await asyncio.to_thread(sign)
        except (CitadelError, TimeoutError) as error:
            if not self._failing:
                problem = str(error) or "the key did not answer"
                log.error("cannot renew the CA's TLS certificate", kind=self._purpose, problem=problem)
            self._failing = True
        else:
            self._made_from, self._failing = made_from, False
            self._exists.set()

    def credentials(self, *, client_certificates: bool) -> grpc.ServerCredentials:
        served: object = None

        def if_changed() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls this, from its own thread, before each handshake."""
            nonlocal served
            own, roots = self.current, self._client_roots if client_certificates else None
            if own is None or served == (own, roots):
                return None
            served = (own, roots)
            return grpc.ssl_server_certificate_configuration([(own.key_pem, own.chain_pem)], roots)

        first = if_changed()
        assert first is not None, "listeners open only once there is a certificate"
        return grpc.dynamic_ssl_server_credentials(first, if_changed, client_certificates)  # type: ignore[arg-type]

    def _due(self, state: State, now: datetime) -> bool:
        if self.current is None:
            return True
        start, end = self.current.leaf.not_valid_before_utc, self.current.leaf.not_valid_after_utc
        # One that ends with its signer cannot be bettered.
        return now < start or (now >= start + (end - start) / 2 and end < state.newest.config.authority.expiry)
