"""Runs the bundle endpoint with its certificate, which is the CA's own (https_spiffe) or supplied (https_web)."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import structlog

from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.federation.endpoint import serving_bundle
from citadel.federation.settings import EndpointSettings
from citadel.pki.certificates import certificates_pem
from citadel.pki.keys import key_pem
from citadel.pki.pem import read_certificates, read_key
from citadel.pki.spiffe import BUNDLE_ENDPOINT_PATH
from citadel.replica.reconciler import Reconciler
from citadel.server.tls import OwnCertificate
from citadel.tasks import background
from citadel.watched_files import WatchedFiles

log = structlog.get_logger()
_LOOK_SECONDS = 0.5
_PIPE_BYTES = 16 * 1024  # what a pipe holds on the common systems before its writer has to wait


@asynccontextmanager
async def running_endpoint(
    settings: EndpointSettings, hostnames: Sequence[str], trust_domain: str, reconciler: Reconciler
) -> AsyncIterator[None]:
    certificate = (
        _SuppliedCertificate(*settings.files)
        if settings.files
        else _SignedCertificate(hostnames, trust_domain, reconciler)
    )
    await certificate.refresh()
    if isinstance(certificate, _SuppliedCertificate) and not certificate.value:
        raise CitadelError(f"the bundle endpoint has no certificate: {certificate.problem}")
    async with (
        background(_repeat(certificate.refresh)),
        serving_bundle(settings.address, reconciler, lambda: certificate.value),
    ):
        yield


class _SuppliedCertificate(WatchedFiles[ssl.SSLContext]):
    """The last good pair of the operator's files."""

    def __init__(self, chain: Path, key: Path) -> None:
        super().__init__([chain, key], partial(_supplied_context, chain, key))


class _SignedCertificate:
    """An SVID from this CA, with an ID that no workload can get."""

    def __init__(self, hostnames: Sequence[str], trust_domain: str, reconciler: Reconciler) -> None:
        self._own = OwnCertificate(hostnames, "bundle-endpoint", f"spiffe://{trust_domain}{BUNDLE_ENDPOINT_PATH}")
        self._reconciler = reconciler
        self.value: ssl.SSLContext | None = None

    async def refresh(self) -> None:
        before = self._own.current
        if snapshot := self._reconciler.snapshot:
            await self._own.refresh(snapshot.state, utc_now())
        if (signed := self._own.current) and signed is not before:
            try:
                self.value = _context(signed.chain_pem, signed.key_pem)
            except CitadelError as error:
                log.error("the bundle endpoint cannot use its new certificate", problem=str(error))


async def _repeat(step: Callable[[], Awaitable[object]]) -> None:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        await step()


def _supplied_context(chain_path: Path, key_path: Path, chain_data: bytes, key_data: bytes) -> ssl.SSLContext:
    chain, key = read_certificates(str(chain_path), chain_data), read_key(str(key_path), key_data)
    if chain[0].public_key() != key.public_key():
        raise CitadelError(f"{key_path} is not the key of the first certificate in {chain_path}: replace both together")
    return _context(certificates_pem(chain), key_pem(key))


def _context(chain: bytes, key: bytes) -> ssl.SSLContext:
    """The library loads only from paths. Pipes give it some, and keep the key off the disk."""
    if len(chain) > _PIPE_BYTES:
        raise CitadelError(f"the bundle endpoint's chain is over the limit of {_PIPE_BYTES // 1024} KiB")
    context, paths = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    with ExitStack() as stack:
        for data in (chain, key):
            readable, writable = os.pipe()
            stack.callback(os.close, readable)
            with os.fdopen(writable, "wb") as pipe:
                pipe.write(data)
            paths.append(f"/dev/fd/{readable}")
        try:
            context.load_cert_chain(paths[0], paths[1])
        except ssl.SSLError as error:
            raise CitadelError(f"OpenSSL refuses the bundle endpoint's certificate: {error.reason}") from None
    return context
