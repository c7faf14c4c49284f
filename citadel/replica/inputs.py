"""What operators supply to a replica: --cacerts, --extra-roots and --crls.

The files are read again on every pass and compared by content, which notices every way of replacing them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from citadel.errors import CitadelError, Unavailable
from citadel.files import read_file, read_secret
from citadel.pki.crl import Crls
from citadel.pki.material import CRL_FILE, Material, read_material
from citadel.pki.paths import Certificates, InvalidPath, check_ca
from citadel.pki.pem import BadFile, read_certificates, read_crls
from citadel.store.base import Files
from citadel.tasks import off_loop
from citadel.text import decode_text
from citadel.trust.extra_roots import with_extra_roots, without_barred
from citadel.trust.revocation.supplied import with_crls
from citadel.trust.state import CacertsStatus, State, Target
from citadel.trust.targets import with_offer

log = structlog.get_logger()
_READ_SECONDS = 3
_Raw = TypeVar("_Raw")
_Value = TypeVar("_Value")
_CaFiles = tuple[Mapping[str, bytes], bytes | None]
Prove = Callable[[Material, datetime], object]
"""Raises unless the files' key can be used. Only the signer can tell, as the key may be in an HSM."""


async def load_material(
    files: Files, passphrase_file: Path | None, trust_domain: str, now: datetime, *, emergency: bool = False
) -> Material:
    raw = await _read_ca_files(files, passphrase_file)
    return await asyncio.to_thread(_parse_ca_files, files, raw, trust_domain, now, emergency)


def load_extra_roots(path: Path | None) -> Certificates:
    return _parse_extra_roots(path, read_file(path)) if path else ()


def load_certificates(path: Path) -> Certificates:
    return read_certificates(str(path), read_file(path))


class InputFiles:
    """Follows the files, and applies what has changed in them to the state."""

    def __init__(
        self,
        cacerts: Files | None,
        passphrase_file: Path | None,
        extra_roots: Path | None,
        crls: Path | None,
        trust_domain: str,
        prove: Prove,
    ) -> None:
        async def read_roots() -> bytes:
            return await off_loop(extra_roots, partial(read_file, extra_roots)) if extra_roots else b""

        self._extra_roots = _Watched("--extra-roots", read_roots, lambda data, _: _parse_extra_roots(extra_roots, data))
        self._cacerts: _Watched[_CaFiles, Material] | None = None
        if cacerts:

            def parse(raw: _CaFiles, now: datetime) -> Material:
                material = _parse_ca_files(cacerts, raw, trust_domain, now)
                prove(material, now)
                return material

            self._cacerts = _Watched("--cacerts", partial(_read_ca_files, cacerts, passphrase_file), parse)
        self._crls: _Watched[bytes, Crls] | None = None
        if crls:
            read = partial(off_loop, crls, partial(read_file, crls))
            self._crls = _Watched("--crls", read, lambda data, _: read_crls(str(crls), data))
        self._watched = [watched for watched in (self._extra_roots, self._cacerts, self._crls) if watched]
        self._has_extra_roots = extra_roots is not None
        self._first = True
        self._refused_under: Target | None = None

    def rejected(self) -> dict[str, bool]:
        return {
            "cacerts": bool(self._cacerts and self._cacerts.problem),
            "extra-roots": bool(self._extra_roots.problem),
            **({"crls": bool(self._crls.problem)} if self._crls else {}),
        }

    async def read(self, now: datetime) -> None:
        for watched in self._watched:
            await watched.read(now)

    def disagree_with(self, state: State) -> bool:
        roots = self._extra_roots
        if roots.value is None or roots.problem or roots.is_news:
            return False
        return without_barred(state, roots.value) != state.inputs.extra_roots

    def apply(self, state: State, now: datetime, *, store_own_settings: bool) -> State:
        """Applies what this replica has seen change, and no more, so that two with different mounts take no turns."""
        roots, cacerts, crls = self._extra_roots, self._cacerts, self._crls
        # Refused CRLs are tried again: one may list a signer that an emergency is about to drop.
        if crls and crls.value is not None and (crls.is_news or crls.problem or store_own_settings):
            try:
                state = with_crls(state, crls.value, now)
                crls.is_news, crls.problem = True, ""
            except CitadelError as error:
                if (problem := str(error).replace(CRL_FILE, "--crls")) != crls.problem:
                    crls.reject(CitadelError(problem))
        # Refused roots are tried again, as what stood in their way may have gone: a missing CRL, or a namesake.
        if roots.value is not None and (roots.is_news or roots.problem or store_own_settings):
            try:
                state = with_extra_roots(state, roots.value, now)
                state = state.having(replace(state.inputs, extra_roots_empty=self._has_extra_roots and not roots.value))
                roots.is_news, roots.problem = True, ""
            except CitadelError as error:
                if str(error) != roots.problem:
                    roots.reject(error)
        if cacerts is None:
            return state.having(replace(state.inputs, cacerts=None)) if self._first else state
        material = cacerts.value
        # A refusal may lapse, as when a start date arrives. By then it must not overrule what was asked for since.
        if material and (cacerts.is_news or (cacerts.problem and state.target == self._refused_under)):
            try:
                state = with_offer(state, material, now, witnessed=not self._first)
                cacerts.is_news, cacerts.problem = True, ""
            except CitadelError as error:
                self._refused_under = state.target
                if cacerts.is_news:
                    cacerts.reject(error)
        if cacerts.is_news:
            status = CacertsStatus(material.authority.digest if material else "", cacerts.problem)
            state = state.having(replace(state.inputs, cacerts=status))
        return state

    def stored(self) -> None:
        self._first = False
        for watched in self._watched:
            watched.is_news = False


class _Watched(Generic[_Raw, _Value]):
    def __init__(self, flag: str, read: Callable[[], Awaitable[_Raw]], parse: Callable[[_Raw, datetime], _Value]):
        self._flag, self._read, self._parse = flag, read, parse
        self._last: _Raw | str | None = None
        self._taken: _Raw | str | None = None
        self._retry = False
        self._reading: asyncio.Future[_Raw] | None = None
        self.value: _Value | None = None
        self.problem = ""
        self.is_news = False

    async def read(self, now: datetime) -> None:
        # A mount that hangs must not keep the replica from the state, so its one read goes on in the background.
        if self._reading is None:
            self._reading = asyncio.ensure_future(self._read())
            await asyncio.wait([self._reading], timeout=_READ_SECONDS)
        if not self._reading.done():
            return
        reading, self._reading = self._reading, None
        raw: _Raw | str
        try:
            raw = reading.result()
        except CitadelError as error:
            raw = str(error)
        # A change counts once it has stood for two readings: files may be copied in one by one.
        settled, self._last = self._last in (None, raw), raw
        if not settled or (raw == self._taken and not self._retry):
            return
        changed, self._taken, self._retry = raw != self._taken, raw, False
        try:
            if isinstance(raw, str):
                raise CitadelError(raw)
            self.value, self.problem, self.is_news = await asyncio.to_thread(self._parse, raw, now), "", True
        except CitadelError as error:
            self.value, self._retry = None, isinstance(error, Unavailable)
            if changed:
                self.is_news = True
                self.reject(error)

    def reject(self, error: CitadelError) -> None:
        self.problem = str(error)
        log.error("input refused; what was there stays in use", input=self._flag, problem=self.problem)


async def _read_ca_files(files: Files, passphrase_file: Path | None) -> _CaFiles:
    passphrase = await off_loop(passphrase_file, partial(read_secret, passphrase_file)) if passphrase_file else None
    return await files.read(), passphrase


def _parse_ca_files(files: Files, raw: _CaFiles, trust_domain: str, now: datetime, emergency: bool = False) -> Material:
    try:
        return read_material(raw[0], trust_domain, now, raw[1], emergency=emergency)
    except BadFile as error:
        raise BadFile(f"{files}: {error}") from None


def _parse_extra_roots(path: Path | None, data: bytes) -> Certificates:
    roots = read_certificates(str(path), data) if decode_text(data).strip() else ()
    try:
        for root in roots:
            check_ca(root)
    except InvalidPath as error:
        raise BadFile(f"{path}: {error}") from None
    return roots
