"""One call to the CA, which is Citadel or istiod: it makes a key, sends a CSR and checks the reply."""

import asyncio
import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path

import grpc
from cryptography import x509

from citadel._proto.ca_pb2 import IstioCertificateRequest, IstioCertificateResponse
from citadel.addresses import Address
from citadel.agent.identity import Identity
from citadel.agent.settings import CaSettings
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.pki.certificates import certificates_pem
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key, key_pem
from citadel.pki.spiffe import SpiffeId
from citadel.text import decode_text

METHOD = "/istio.v1.auth.IstioCertificateService/CreateCertificate"
DEADLINE_SECONDS = 10
MAX_TOKEN_BYTES = 16 * 1024
_MAX_REPLY_BYTES = 1 << 20


def read_token(path: Path) -> str:
    token = decode_text(read_file(path)).strip()
    if len(token) > MAX_TOKEN_BYTES:
        raise CitadelError(f"{path} is over the {MAX_TOKEN_BYTES // 1024} KiB limit: check that it is the right file")
    if not re.fullmatch("[!-~]+", token):
        found = "holds more than a token" if token else "is empty"
        raise CitadelError(f"{path} {found}: put one token there, such as the output of `citadel token`")
    return token


async def request_identity(
    settings: CaSettings,
    address: Address,
    roots: Iterable[x509.Certificate],
    credential: str | Identity,
    impersonate: SpiffeId | None = None,
) -> Identity:
    """Gets a new identity. `roots` authenticate the CA, and `credential` authenticates us."""
    if settings.key_type.startswith("RSA"):
        key = await asyncio.to_thread(generate_key, settings.key_type)
    else:
        key = generate_key(settings.key_type)
    request = IstioCertificateRequest(csr=make_csr(key), validity_duration=int(settings.ttl.total_seconds()))
    if impersonate:
        request.metadata["ImpersonatedIdentity"] = str(impersonate)
    reply = await _call(settings, address, certificates_pem(roots), credential, request)
    try:
        identity = Identity.from_reply(key, reply.cert_chain, utc_now())
        if impersonate not in (None, identity.spiffe_id):
            raise CitadelError(f"it names {identity.spiffe_id}, not {impersonate}")
    except CitadelError as error:
        raise CitadelError(f"the reply from the CA at {address} is unusable: {error}") from None
    return identity


async def _call(
    settings: CaSettings, address: Address, roots: bytes, credential: str | Identity, request: IstioCertificateRequest
) -> IstioCertificateResponse:
    headers = [("clusterid", settings.cluster_id)] if settings.cluster_id else []
    if isinstance(credential, Identity):
        tls = grpc.ssl_channel_credentials(roots, key_pem(credential.key), certificates_pem(credential.chain))
    else:
        tls = grpc.ssl_channel_credentials(roots)
        headers.append(("authorization", f"Bearer {credential}"))
    local = _is_loopback(address.host)
    name = settings.ca_server_name or ("localhost" if local else address.host)
    options: list[tuple[str, str | int]] = [
        ("grpc.max_receive_message_length", _MAX_REPLY_BYTES),
        ("grpc.enable_http_proxy", int(not local)),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if name != address.host:
        options.append(("grpc.ssl_target_name_override", name))
    # Each call gets a new channel, which has the current roots and address, and no backoff left from a failure.
    async with grpc.aio.secure_channel(f"dns:///{address}", tls, options) as channel:
        call = channel.unary_unary(
            METHOD, IstioCertificateRequest.SerializeToString, IstioCertificateResponse.FromString
        )
        try:
            reply: IstioCertificateResponse | None = await call(
                request, metadata=tuple(headers), timeout=DEADLINE_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            raise CitadelError(_explain(error, address, name)) from None
    if reply is None:
        raise CitadelError(f"the reply from {address} is not a certificate response: check the CA's address")
    return reply


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _explain(error: grpc.aio.AioRpcError, address: Address, name: str) -> str:
    code, details = error.code(), (error.details() or "")[:500]
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return f"the CA at {address} refused this caller ({details!r}): its log has the reason and the fix"
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"the CA at {address} did not answer within {DEADLINE_SECONDS} s: check it and the network"
    if dates := re.search("certificate (has expired|is not yet valid)", details):
        fix = "correct whichever of this machine's clock and the CA's is wrong"
        if dates[1] == "has expired":
            fix += "; if neither is, renew the CA's certificate or its root"
        clock = f"this machine's clock, which says {format_time(utc_now())}"
        return f"the certificate of the CA at {address} {dates[1]} by {clock}: {fix}"
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return f"the certificate of the CA at {address} is not under our roots: check --ca-root"
    if re.search("Hostname Verification|Peer name", details):
        return f"the certificate of the CA at {address} does not name {name}: give its name with --ca-server-name"
    if re.search("Socket closed|Broken pipe|reset by peer|handshake failed|SSL|TSI_", details):
        fix = "check the port: tokens go to the CA's --listen, and certificates that it issued to its --mtls-listen"
        return f"cannot reach the CA at {address}, as the connection was ended ({details!r}): {fix}"
    if re.search("failed to connect|resolving|DNS", details):
        return f"cannot reach the CA at {address} ({details!r}): check the address and that the CA is running"
    return f"the CA at {address} answered {code.name}: {details!r}"
