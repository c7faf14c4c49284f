"""Raw JSON requests to one Kubernetes API server.

This is the only module that touches the `kubernetes` library. It uses the configuration loaders
and the REST client, but not the models, which cost six times the CPU of plain JSON.
"""

import asyncio
import json
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import aiohttp
import structlog
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import incluster_config, kube_config
from kubernetes.aio.config.config_exception import ConfigException

from citadel.errors import CitadelError
from citadel.replies import read_body

Json = dict[str, Any]

TIMEOUT = timedelta(seconds=5)
# It only ends a reply that has no end, as it must leave room for a page of 100 objects the size of a full Secret.
MAX_REPLY_BYTES = 160 * 2**20
_RELOAD_SECONDS = 60.0
_RELOAD_AFTER_401_SECONDS = 1.0
# RecursionError is JSON nested too deeply.
_NO_ANSWER = (OSError, ValueError, RecursionError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)

log = structlog.get_logger()


class ApiError(CitadelError):
    """A request failed. `status` is the HTTP status, or 0 when there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Reply:
    body: Json
    date: datetime | None


@dataclass(frozen=True, slots=True)
class _Access:
    """What one reading of the credentials gave."""

    host: str
    authorization: str | None
    transport: RESTClientObject
    # Everything that the transport was built from: while it is the same, connections are kept.
    fingerprint: tuple[object, ...]


class Api:
    """One API server, with credentials that are read again every minute and after a 401."""

    def __init__(self, load: Callable[[], Awaitable[_Access]], access: _Access) -> None:
        self._load = load
        self._access = access
        self._loaded_at = time.monotonic()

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
        """Send one request. The body of a PATCH is a JSON merge patch."""
        with self._translating(method, path):
            async with asyncio.timeout(timeout.total_seconds()):
                async with await self._send(method, path, params, body, timeout) as response:
                    return Reply(_object(await read_body(response, MAX_REPLY_BYTES)), _date(response))

    async def get_if_present(self, path: str) -> Reply | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def stream(self, path: str, *, params: Mapping[str, str], limit: timedelta) -> AsyncGenerator[Json, None]:
        """Yield the objects of a watch. It must end by itself, cleanly, within `limit`."""
        with self._translating("GET", path):
            async with await self._send("GET", path, params, None, limit) as response:
                async for line in response.content:
                    yield _object(line)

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
        target = f"{path}?{urlencode(params)}" if params else path
        await self._reload(_RELOAD_SECONDS)
        used = self._access
        response = await _exchange(used, method, target, body, limit)
        if response.status == 401:
            await self._reload(_RELOAD_AFTER_401_SECONDS)
            if self._access != used:
                response.release()
                response = await _exchange(self._access, method, target, body, limit)
        if response.status < 300:
            return response
        async with response:
            data = await read_body(response, MAX_REPLY_BYTES)
        raise ApiError(response.status, _describe(method, path, response, data))

    async def _reload(self, older_than: float) -> None:
        if time.monotonic() - self._loaded_at < older_than:
            return
        # Set first, so that other requests go on with the old credentials instead of queueing.
        self._loaded_at = time.monotonic()
        try:
            new = await self._load()
        except ApiError as error:
            log.warning("keeping the previous Kubernetes credentials", error=str(error))
            return
        old = self._access
        if new.fingerprint == old.fingerprint:
            self._access = _Access(new.host, new.authorization, old.transport, old.fingerprint)
        else:
            self._access = new
            await old.transport.close()

    @contextmanager
    def _translating(self, method: str, path: str) -> Iterator[None]:
        try:
            yield
        except _NO_ANSWER as error:
            # A response error prints the request's headers in its repr, so only str() is safe.
            cause = "timed out" if isinstance(error, TimeoutError) else str(error)
            raise ApiError(
                0,
                f"no answer from the Kubernetes API server at {self.host} "
                f"to {method} {path}: {cause or type(error).__name__}",
            ) from None


def connect(kubeconfig: Path | None) -> AbstractAsyncContextManager[Api]:
    """Open the cluster of a kubeconfig's current context, or with None the pod's own cluster."""
    return _open(partial(_load_own, kubeconfig))


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """An API server and its credentials as plain data, which can name no file and no program."""

    server: str
    server_name: str | None = None
    proxy: str | None = None
    roots: str | None = None
    token: str | None = None
    certificate_and_key: str | None = None


def connect_to(endpoint: Endpoint) -> AbstractAsyncContextManager[Api]:
    return _open(partial(_load_endpoint, endpoint))


@asynccontextmanager
async def _open(load: Callable[[], Awaitable[_Access]]) -> AsyncIterator[Api]:
    api = Api(load, await load())
    try:
        yield api
    finally:
        await api.close()


async def _load_own(kubeconfig: Path | None) -> _Access:
    source = f"the kubeconfig {kubeconfig}" if kubeconfig else "this pod's service account"
    settings = Configuration()
    try:
        if kubeconfig is None:
            incluster_config.load_incluster_config(settings, try_refresh_token=False)  # type: ignore[no-untyped-call]
        else:
            _require_file(kubeconfig)
            await kube_config.load_kube_config(str(kubeconfig), client_configuration=settings, persist_config=False)  # type: ignore[no-untyped-call]
        return _access(settings)
    except Exception as error:  # The loaders raise whatever a malformed file leads them into.
        # Their messages can quote the file, credentials and all.
        quotable = isinstance(error, OSError) or (not kubeconfig and type(error) is ConfigException)
        cause = str(error) if quotable else "it has no usable current context"
        fix = "check it with `kubectl config view`" if kubeconfig else "outside a pod use --kubeconfig"
        raise ApiError(0, f"cannot use {source}: {cause.rstrip('.')}; {fix}") from None


async def _load_endpoint(endpoint: Endpoint) -> _Access:
    settings = Configuration(
        host=endpoint.server.rstrip("/"),
        tls_server_name=endpoint.server_name,
        proxy=endpoint.proxy,
        ca_cert_data=endpoint.roots,
        api_key={"BearerToken": f"Bearer {endpoint.token}"} if endpoint.token else None,
    )
    try:
        if endpoint.certificate_and_key is None:
            return _access(settings)
        # The ssl module loads a client key only from a file.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(endpoint.certificate_and_key)
            file.flush()
            settings.cert_file = file.name
            return _access(settings)
    except (OSError, ValueError, TypeError) as error:
        raise ApiError(0, f"cannot load the certificates for {endpoint.server}: {error}") from None


def _require_file(path: Path) -> None:
    """The library takes a missing file for an empty one."""
    path.open("rb").close()


def _access(settings: Configuration) -> _Access:
    if not settings.host.startswith("https://"):
        raise OSError("its server is not an https:// address")
    files = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
    fingerprint = (
        settings.host,
        settings.tls_server_name,
        settings.proxy,
        settings.verify_ssl,
        *(Path(name).read_bytes() for name in files if name),
    )
    # Python 3.13 turned strict checks on, which the certificates of older clusters fail.
    settings.disable_strict_ssl_verification = True
    authorization = settings.api_key.get("BearerToken", "").strip() or None
    return _Access(settings.host, authorization, RESTClientObject(settings), fingerprint)


async def _exchange(
    access: _Access, method: str, target: str, body: object, limit: timedelta
) -> aiohttp.ClientResponse:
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


def _object(data: bytes) -> Json:
    parsed = json.loads(data)
    if not isinstance(parsed, dict):
        raise ValueError("the reply is not a JSON object")
    return parsed


def _date(response: aiohttp.ClientResponse) -> datetime | None:
    try:
        date = parsedate_to_datetime(response.headers.get("Date", ""))
    except ValueError:
        return None
    return date if date.tzinfo else None


def _describe(method: str, path: str, response: aiohttp.ClientResponse, data: bytes) -> str:
    try:
        # For a 403 this names the account, the verb and the resource.
        cause = str(_object(data)["message"])[:500]
    except (ValueError, KeyError):
        cause = response.reason or "no reason given"
    fix = {401: "; renew Citadel's credentials", 403: "; grant that permission"}
    return (
        f"the Kubernetes API server answered {response.status} to {method} {path}: "
        f"{cause}{fix.get(response.status, '')}"
    )
