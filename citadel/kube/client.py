"""Sends plain JSON requests to one Kubernetes API server.

It uses the REST client of the `kubernetes` library but not its models, which cost six times the CPU of plain JSON.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import urlencode

import aiohttp
import structlog

from citadel.errors import CitadelError
from citadel.http_client import read_body
from citadel.kube.credentials import Access, CredentialsError, Endpoint, load_endpoint, load_own
from citadel.kube.decoding import Json as Json
from citadel.kube.decoding import decode_lines, decode_list, decode_object

T = TypeVar("T")

TIMEOUT = timedelta(seconds=5)
PAGE_TIMEOUT = timedelta(seconds=30)
# For one object, alone or in a list or a watch. The API server takes at most 3 MiB in a write, and JSON can
# spend six bytes on each of them.
MAX_REPLY_BYTES = 64 * 2**20
_LONGEST_RETRY_AFTER_SECONDS = 30
_DEFAULT_RETRY_AFTER_SECONDS = 0.25
_ATTEMPTS_WHILE_SHED = 10
# Older API servers serve these collections only as v1beta1.
_ONCE_BETA = ("/apis/certificates.k8s.io/v1/clustertrustbundles",)
_RELOAD_SECONDS = 60.0
_RELOAD_AFTER_401_SECONDS = 1.0
_NO_ANSWER = (OSError, ValueError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)

log = structlog.get_logger()


class ApiError(CitadelError):
    """A request failed. `status` is the HTTP status, or 0 when there was no answer."""

    def __init__(self, status: int, message: str, *, retry_after: float = 0, names_object: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        """The seconds for which the server asks to be left alone."""
        self.names_object = names_object
        """True of a 404 for a missing object, and false of one for a path that is not served."""


class PageCutShort(ApiError):
    """A page of a list began to arrive, but did not end. A smaller one might."""


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """One page of a list, and the resource version of the list."""

    items: list[T]
    version: str
    more: str
    """The token for the next page. It is empty on the last."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The body of a successful reply, and the time by the server's clock."""

    body: Json
    date: datetime | None


class Api:
    """One API server, with credentials that are read again every minute and after a 401.

    If `patient`, it repeats a request that the server sheds. That suits a command, while a replica has loops of its
    own for that, and must not send a write that it has decided on minutes ago.
    """

    def __init__(self, load: Callable[[], Awaitable[Access]], access: Access, *, patient: bool = False) -> None:
        self._patient = patient
        self._load = load
        self._access = access
        self._loaded_at = time.monotonic()
        self._reloading = asyncio.Lock()

    @property
    def host(self) -> str:
        return self._access.host

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: object = None,
        timeout: timedelta = TIMEOUT,
    ) -> Reply:
        """Sends one request. The body of a PATCH is a JSON merge patch."""

        async def attempt() -> Reply:
            with self._translating(method, path):
                async with asyncio.timeout(timeout.total_seconds()):
                    async with await self._send(method, path, params, body, timeout) as response:
                        return Reply(await decode_object(await read_body(response, MAX_REPLY_BYTES)), _date(response))

        return await (_while_shed(attempt) if self._patient else attempt())

    async def page(
        self, path: str, params: Mapping[str, str], keep: Callable[[Json], T], *, timeout: timedelta = PAGE_TIMEOUT
    ) -> Page[T]:
        """Reads one page of a list, and holds only `keep(item)`. `timeout` is the time for the reply to begin.

        A page that is shed is always asked for again. Even an idle server sheds lists while it fills its watch cache.
        """

        async def attempt() -> aiohttp.ClientResponse:
            with self._translating("GET", path):
                async with asyncio.timeout(timeout.total_seconds()):
                    return await self._send("GET", path, params, None, PAGE_TIMEOUT)

        response = await _while_shed(attempt)
        with self._translating("GET", path, PageCutShort):
            async with response:
                found = await decode_list(response.content.iter_any(), MAX_REPLY_BYTES, keep)
        return Page(found["items"] or [], found["metadata"]["resourceVersion"], found["metadata"].get("continue", ""))

    async def get_if_present(self, path: str) -> Reply | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def stream(self, path: str, *, params: Mapping[str, str], limit: timedelta) -> AsyncGenerator[Json, None]:
        """Yields the events of a watch. It is an error unless the server ends the watch cleanly within `limit`."""
        with self._translating("GET", path):
            async with await self._send("GET", path, params, None, limit) as response:
                async for event in decode_lines(response.content.iter_any(), MAX_REPLY_BYTES):
                    yield event

    async def close(self) -> None:
        await self._access.transport.close()

    async def _send(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        body: object,
        limit: timedelta,
    ) -> aiohttp.ClientResponse:
        try:
            return await self._send_once(method, path, params, body, limit)
        except ApiError as error:
            if error.status != 404 or error.names_object or not path.startswith(_ONCE_BETA):
                raise
        # Asking for v1 first each time follows a cluster through its upgrade.
        return await self._send_once(method, path.replace("/v1/", "/v1beta1/", 1), params, body, limit)

    async def _send_once(
        self, method: str, path: str, params: Mapping[str, str] | None, body: object, limit: timedelta
    ) -> aiohttp.ClientResponse:
        target = f"{path}?{urlencode(params)}" if params else path
        if not self._reloading.locked():  # During a reload, other requests go on with the old credentials.
            async with self._reloading:
                await self._reload(_RELOAD_SECONDS)
        used = self._access
        response = await _exchange(used, method, target, body, limit)
        if response.status == 401:
            async with self._reloading:
                await self._reload(_RELOAD_AFTER_401_SECONDS)
            if self._access != used:
                response.release()
                response = await _exchange(self._access, method, target, body, limit)
        if response.status < 300:
            return response
        async with response:
            data = await read_body(response, MAX_REPLY_BYTES)
        raise await _refusal(method, path, response, data)

    async def _reload(self, older_than: float) -> None:
        if time.monotonic() - self._loaded_at < older_than:
            return
        # This is set first, so that a load that fails or hangs is not repeated by every request.
        self._loaded_at = time.monotonic()
        try:
            new = await self._load()
            if self._access.has_credentials and not new.has_credentials:
                raise CredentialsError("the kubeconfig or its token file holds none now")
        except CredentialsError as error:
            log.warning("keeping the previous Kubernetes credentials", error=str(error))
            return
        old = self._access
        if new.fingerprint == old.fingerprint:
            self._access = replace(new, transport=old.transport)
        else:
            self._access = new
            await old.transport.close()

    @contextmanager
    def _translating(self, method: str, path: str, kind: type[ApiError] = ApiError) -> Iterator[None]:
        try:
            yield
        except _NO_ANSWER as error:
            # A response error prints the request's headers in its repr, so only str() is safe.
            cause = "timed out" if isinstance(error, TimeoutError) else str(error)
            raise kind(
                0,
                f"no answer from the Kubernetes API server at {self.host} "
                f"to {method} {path}: {cause or type(error).__name__}",
            ) from None


def connect(kubeconfig: Path | None, *, patient: bool = False) -> AbstractAsyncContextManager[Api]:
    """Opens the cluster of a kubeconfig's current context or, given None, the pod's own cluster."""
    return _open(partial(load_own, kubeconfig), patient=patient)


def connect_to(endpoint: Endpoint) -> AbstractAsyncContextManager[Api]:
    """Opens a remote cluster."""
    return _open(partial(load_endpoint, endpoint))


@asynccontextmanager
async def _open(load: Callable[[], Awaitable[Access]], *, patient: bool = False) -> AsyncIterator[Api]:
    try:
        api = Api(load, await load(), patient=patient)
    except CredentialsError as error:
        raise ApiError(0, str(error)) from None
    try:
        yield api
    finally:
        await api.close()


async def _while_shed(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a request after each 429, when the server says to. A request that was shed has had no effect."""
    for _ in range(_ATTEMPTS_WHILE_SHED - 1):
        try:
            return await attempt()
        except ApiError as error:
            if error.status != 429:
                raise
            await asyncio.sleep(error.retry_after or _DEFAULT_RETRY_AFTER_SECONDS)
    return await attempt()


async def _exchange(access: Access, method: str, target: str, body: object, limit: timedelta) -> aiohttp.ClientResponse:
    # No Accept header: the signing keys are refused to a client that asks for application/json.
    headers = {"User-Agent": "citadel"}
    if access.authorization:
        headers["Authorization"] = access.authorization
    if method == "PATCH":
        headers["Content-Type"] = "application/merge-patch+json"
    timeout = aiohttp.ClientTimeout(total=limit.total_seconds())
    try:
        answer = await access.transport.request(  # type: ignore[no-untyped-call]
            method, access.host + target, headers=headers, body=body, _request_timeout=timeout
        )
    except (RuntimeError, AssertionError, asyncio.CancelledError):
        # aiohttp raises any of these, by how far a request had come, when its session is closed under it.
        task = asyncio.current_task()
        if access.transport.pool_manager and access.transport.pool_manager.closed and task and not task.cancelling():
            raise ConnectionAbortedError("the connection was closed on this side") from None
        raise
    response: aiohttp.ClientResponse = answer.response
    return response


def _date(response: aiohttp.ClientResponse) -> datetime | None:
    try:
        date = parsedate_to_datetime(response.headers.get("Date", ""))
    except ValueError:
        return None
    return date if date.tzinfo else None


async def _refusal(method: str, path: str, response: aiohttp.ClientResponse, data: bytes) -> ApiError:
    try:
        status = await decode_object(data)
    except ValueError:
        status = {}
    # For a 403 this names the account, the verb and the resource.
    cause = str(status.get("message") or response.reason or "no reason given")[:500]
    fix = {401: "; renew Citadel's credentials", 403: "; grant that permission"}.get(response.status, "")
    wait, details = response.headers.get("Retry-After", ""), status.get("details")
    return ApiError(
        response.status,
        f"the Kubernetes API server answered {response.status} to {method} {path}: {cause}{fix}",
        retry_after=min(float(wait), _LONGEST_RETRY_AFTER_SECONDS) if wait.isdecimal() else 0,
        names_object=isinstance(details, dict) and "name" in details,
    )
