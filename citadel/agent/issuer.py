"""Chooses what to show the CA, and which roots to check it against."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog
from cryptography import x509

from citadel.addresses import Address
from citadel.agent.client import read_token, request_identity
from citadel.agent.identity import Identity, check_successor
from citadel.agent.output import CHAIN, read_identity
from citadel.agent.settings import AgentSettings
from citadel.agent.watch import WatchedFiles
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.pki.pem import read_certificates
from citadel.tasks import off_loop

log = structlog.get_logger()
Roots = frozenset[x509.Certificate]


class Issuer:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._root_file = WatchedFiles([settings.ca_root], partial(_read_roots, str(settings.ca_root)))
        self._root_file_is_news = True
        self._token_written: int | None = None
        self._token_is_news = False

    async def poll_roots(self) -> Roots | None:
        """The root file's roots, if they have changed."""
        if not await self._root_file.refresh():
            return None
        self._root_file_is_news = True
        return self._root_file.value

    async def poll_token(self) -> bool:
        """Whether a VM has been given a token since it last got a certificate, as to move it to a new trust domain."""
        settings = self._settings
        if not settings.mtls_addr:
            return False
        written = await off_loop(settings.token_file, partial(_written, settings.token_file))
        before, self._token_written = self._token_written, written
        if before is None:
            folder = settings.output_certs
            stored = await off_loop(folder, partial(_written, folder / CHAIN)) if folder else 0
            self._token_is_news = written > stored > 0
        else:
            self._token_is_news = written not in (0, before)
        return self._token_is_news

    async def stored(self) -> Identity | None:
        """What --output-certs holds. Files that cannot be used are an error."""
        folder = self._settings.output_certs
        return await off_loop(folder, partial(read_identity, folder, utc_now())) if folder else None

    async def issue(self, current: Identity | None) -> Identity:
        """Tries each certificate that we hold, if the CA takes those, and then the token. A new token goes first."""
        if self._token_is_news and current:
            try:
                check_successor(current, identity := await self._ask_by_token(current))
            except CitadelError as error:
                log.warning("new_token_unusable", cause=str(error))
            else:
                return identity
        problems = []
        if mtls_addr := self._settings.mtls_addr:
            for held in dict.fromkeys(await self._certificates(current)):
                try:
                    return await self._ask(mtls_addr, held, held)
                except CitadelError as error:
                    problems.append(f"by certificate: {error}")
            clock = f"this machine's clock says {format_time(utc_now())}"
            problems = problems or [f"there is no valid certificate to renew with ({clock}), so a new token is needed"]
        try:
            return await self._ask_by_token(current)
        except CitadelError as error:
            if not problems:
                raise
            raise CitadelError("; ".join([*problems, f"by token: {error}"])) from None

    async def _certificates(self, current: Identity | None) -> list[Identity]:
        held = []
        # The files come first, since an operator may have replaced them. Another workload's would renew only its own.
        with suppress(CitadelError):
            if (stored := await self.stored()) and (current is None or stored.workload == current.workload):
                held.append(stored)
        if current and utc_now() < current.expires:
            held.append(current)
        return held

    async def _ask_by_token(self, current: Identity | None) -> Identity:
        token = await off_loop(self._settings.token_file, partial(read_token, self._settings.token_file))
        return await self._ask(self._settings.ca_addr, token, current)

    async def _ask(self, address: Address, credential: str | Identity, last: Identity | None) -> Identity:
        identity = await request_identity(self._settings, address, self._trusted(last), credential)
        self._root_file_is_news = False
        return identity

    def _trusted(self, last: Identity | None) -> Roots:
        from_file = self._root_file.value or frozenset()
        if self._settings.mtls_addr and last:
            # Nothing refreshes a VM's root file, so it would go on vouching for a root that the mesh has dropped.
            return frozenset(last.roots) | (from_file if self._root_file_is_news else frozenset())
        if not from_file:
            raise CitadelError(self._root_file.problem)
        return from_file


def _read_roots(name: str, data: bytes) -> Roots:
    return frozenset(read_certificates(name, data))


def _written(path: Path) -> int:
    """When a file was last written, or 0 if it cannot be seen."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
