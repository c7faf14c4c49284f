"""Istio's CreateCertificate call: its messages, its admission and its time limits."""

import asyncio
import os
import time
from collections.abc import Callable

import grpc
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.message import DecodeError

from citadel._proto.ca_pb2 import IstioCertificateRequest, IstioCertificateResponse
from citadel.ca.audit import about_grant, audit_refusal, check_audit_log
from citadel.ca.issuance import Issuance, Issued, Request
from citadel.errors import InvalidRequest, Refusal, Unavailable
from citadel.logs import log_written
from citadel.server.feed import Feed
from citadel.server.metrics import RequestMetrics
from citadel.server.scheduler import Scheduler
from citadel.server.wire import Context, as_refusal, credentials_of, peer_address, set_status

SERVICE = "istio.v1.auth.IstioCertificateService"
# No Istio client sets a deadline. A call has the first to send its request and again to be worked on, and the second
# to wait for its turn.
MAX_CALL_SECONDS = 10.0
MAX_WAIT_SECONDS = 120.0


class CertificateService:
    """Takes signing calls from gRPC, and gives each to `Issuance` within the limits."""

    def __init__(
        self,
        issuance: Issuance,
        scheduler: Scheduler,
        metrics: RequestMetrics,
        record: Callable[[Issued], None],
        feed: Feed,
    ) -> None:
        self._issuance, self._scheduler, self._metrics, self._record = issuance, scheduler, metrics, record
        self._feed = feed

    def handlers(self, *, client_certificates: bool) -> dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]:
        async def create_certificate(_: object, context: Context) -> bytes:
            reply = await self._call(context, client_certificates)
            await log_written()  # A caller who is refused can then look its request ID up.
            return reply

        # On the wire this is a unary call. As a stream, its handler starts at the headers, so a call that never sends
        # its request is counted and ended too. It takes bytes, so that one which does not parse is audited.
        return {"CreateCertificate": grpc.stream_unary_rpc_method_handler(create_certificate)}

    def busy(self) -> bool:
        return self._metrics.in_progress > 0

    async def _call(self, context: Context, client_certificates: bool) -> bytes:
        started, request_id, connection = time.perf_counter(), os.urandom(8).hex(), context.peer()
        peer = peer_address(connection)
        request: Request | None = None
        self._metrics.started()
        try:
            with self._scheduler.admitted(peer):
                check_audit_log()
                async with asyncio.timeout_at(_deadline(context, MAX_CALL_SECONDS)) as limit:
                    message = await context.read()
                    limit.reschedule(_deadline(context, MAX_WAIT_SECONDS))
                    async with self._scheduler.turn(peer, connection):
                        limit.reschedule(_deadline(context, MAX_CALL_SECONDS))
                        asked = _parse(message)
                        credentials = credentials_of(context, peer, client_certificates, _impersonated(asked))
                        request = Request(request_id, credentials, asked.csr, asked.validity_duration)
                        issued = await self._issuance.issue(request)
            # An agent must never hold a signer or roots without the CRLs that cover them, even with its stream down.
            update = self._feed.update_of(issued.state, issued.at) if credentials.values("citadel-trust") else b""
            # While the log keeps up, no certificate leaves before its audit line is written.
            await log_written()
            check_audit_log()
        except asyncio.CancelledError:
            self._refused(request_id, peer, Unavailable("abandoned", "the caller went away"), request, started)
            raise
        except Exception as error:
            refusal = as_refusal(error, request_id)
            self._refused(request_id, peer, refusal, request, started)
            set_status(context, refusal, request_id)
            return b""
        self._metrics.issued(time.perf_counter() - started)
        self._record(issued)
        chain = (issued.leaf.public_bytes(Encoding.PEM).decode(), *issued.reply_tail)
        return IstioCertificateResponse(cert_chain=chain, trust_update=update).SerializeToString()

    def _refused(self, request_id: str, peer: str, refusal: Refusal, request: Request | None, started: float) -> None:
        self._metrics.refused(refusal, time.perf_counter() - started)
        about = about_grant(request.grant) if request and request.grant else {}
        audit_refusal(refusal, request_id=request_id, peer=peer, **about)


def _deadline(context: Context, seconds: float) -> float:
    """Returns when to give up: after `seconds`, or a little before the caller does, so that it hears why."""
    remaining = context.time_remaining()
    if remaining is not None and remaining <= 0:
        raise Unavailable("abandoned", "the caller's deadline passed while the call waited")
    return asyncio.get_running_loop().time() + (seconds if remaining is None else min(seconds, 0.9 * remaining))


def _parse(message: object) -> IstioCertificateRequest:
    if not isinstance(message, bytes):
        raise InvalidRequest("request_malformed", "the call ended without a message")
    try:
        return IstioCertificateRequest.FromString(message)
    except DecodeError:
        raise InvalidRequest("request_malformed", "the message is not an IstioCertificateRequest") from None


def _impersonated(request: IstioCertificateRequest) -> str:
    asked = request.metadata.fields.get("ImpersonatedIdentity")
    return asked.string_value if asked else ""
