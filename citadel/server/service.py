"""Istio's CreateCertificate call: the wire, admission, and the one place where a refusal becomes a status."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import grpc
import structlog
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.message import DecodeError

from citadel._proto.ca_pb2 import IstioCertificateRequest, IstioCertificateResponse
from citadel.auth.caller import Credentials
from citadel.ca.audit import about_grant, audit_refusal, check_audit_log
from citadel.ca.issuance import Issuance, Issued, Request
from citadel.errors import CannotSign, InvalidRequest, Overloaded, Refusal, Unauthenticated, Unavailable
from citadel.logs import log_written
from citadel.server.metrics import RequestMetrics
from citadel.server.scheduler import Scheduler

SERVICE = "istio.v1.auth.IstioCertificateService"
# No Istio client sets a deadline. A call has the first to send its request and again to be worked on, and the second
# to wait for its turn.
MAX_CALL_SECONDS = 10.0
MAX_WAIT_SECONDS = 120.0

# Each status, and what the caller is told. Only its own mistakes and our limits are explained to it.
_STATUS: dict[type[Refusal], tuple[grpc.StatusCode, str]] = {
    Unauthenticated: (grpc.StatusCode.UNAUTHENTICATED, "request authenticate failure"),
    InvalidRequest: (grpc.StatusCode.INVALID_ARGUMENT, "{refusal}"),
    Overloaded: (grpc.StatusCode.RESOURCE_EXHAUSTED, "{refusal}"),
    Unavailable: (grpc.StatusCode.UNAVAILABLE, "the CA cannot answer just now"),
    CannotSign: (grpc.StatusCode.INTERNAL, "the CA cannot sign"),
}

log = structlog.get_logger()
_Context = grpc.aio.ServicerContext[Any, Any]


class CertificateService:
    """Takes signing calls from gRPC, and gives each to `Issuance` within the limits."""

    def __init__(
        self, issuance: Issuance, scheduler: Scheduler, metrics: RequestMetrics, record: Callable[[Issued], None]
    ) -> None:
        self._issuance, self._scheduler, self._metrics, self._record = issuance, scheduler, metrics, record

    def handlers(self, *, client_certificates: bool) -> dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]:
        async def create_certificate(_: object, context: _Context) -> bytes:
            reply = await self._call(context, client_certificates)
            await log_written()  # A caller who is refused can then look its request ID up.
            return reply

        # On the wire this is a unary call. As a stream, its handler starts at the headers, so a call that never sends
        # its request is counted and ended too. It takes bytes, so that one which does not parse is audited.
        return {"CreateCertificate": grpc.stream_unary_rpc_method_handler(create_certificate)}

    async def _call(self, context: _Context, client_certificates: bool) -> bytes:
        started, request_id, connection = time.perf_counter(), os.urandom(8).hex(), context.peer()
        peer = _peer_address(connection)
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
                        credentials = _credentials(asked, context, peer, client_certificates)
                        request = Request(request_id, credentials, asked.csr, asked.validity_duration)
                        issued = await self._issuance.issue(request)
            # While the log keeps up, no certificate leaves before its audit line is written.
            await log_written()
            check_audit_log()
        except asyncio.CancelledError:
            self._refused(request_id, peer, Unavailable("abandoned", "the caller went away"), request, started)
            raise
        except Exception as error:
            refusal = _as_refusal(error, request_id)
            self._refused(request_id, peer, refusal, request, started)
            code, text = next(_STATUS[kind] for kind in type(refusal).__mro__ if kind in _STATUS)
            context.set_code(code)
            context.set_details(f"{text.format(refusal=refusal)} (request {request_id})")
            return b""
        self._metrics.issued(time.perf_counter() - started)
        self._record(issued)
        chain = (issued.leaf.public_bytes(Encoding.PEM).decode(), *issued.reply_tail)
        return IstioCertificateResponse(cert_chain=chain).SerializeToString()

    def _refused(self, request_id: str, peer: str, refusal: Refusal, request: Request | None, started: float) -> None:
        self._metrics.refused(refusal, time.perf_counter() - started)
        about = about_grant(request.grant) if request and request.grant else {}
        audit_refusal(refusal, request_id=request_id, peer=peer, **about)


def _as_refusal(error: Exception, request_id: str) -> Refusal:
    if isinstance(error, tuple(_STATUS)) and isinstance(error, Refusal):
        return error
    if isinstance(error, TimeoutError):
        return Unavailable("timeout", "the call ran out of time", "check the load, the API server and the signer")
    log.error("unexpected failure", request_id=request_id, exc_info=error)
    return CannotSign("internal", f"unexpected {type(error).__name__}", "report the logged traceback")


def _deadline(context: _Context, seconds: float) -> float:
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


def _credentials(
    request: IstioCertificateRequest, context: _Context, peer: str, client_certificates: bool
) -> Credentials:
    asked = request.metadata.fields.get("ImpersonatedIdentity")
    certificate = None
    if client_certificates:
        (pem,) = context.auth_context()["x509_pem_cert"]
        certificate = x509.load_pem_x509_certificate(pem)
    return Credentials(
        headers=tuple(context.invocation_metadata() or ()),
        peer=peer,
        certificate=certificate,
        impersonate=asked.string_value if asked else "",
    )


def _peer_address(peer: str) -> str:
    """Returns the IP address in "ipv4:127.0.0.1:80" or "ipv6:%5B::1%5D:80"."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
