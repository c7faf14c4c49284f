"""Envoy's secret discovery service, on its own and over ADS, in both of its dialects.

A stream is sent a secret when it lacks that version, and at no other time. So neither an ACK nor a NACK can start a
loop, and changes that come close together merge without one being lost.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar, Generic, TypeVar

import grpc
import structlog
from google.protobuf.message import DecodeError, Message

from citadel._proto.discovery_pb2 import (
    DeltaDiscoveryRequest,
    DeltaDiscoveryResponse,
    DiscoveryRequest,
    DiscoveryResponse,
    Resource,
)
from citadel.agent.calls import Context, Handler, handler
from citadel.agent.catalog import PATIENCE, Catalog, UnknownSecret
from citadel.agent.secrets import TYPE_URL, Secret, version_of
from citadel.agent.watch import Changes
from citadel.errors import CitadelError

MAX_NAMES = 256
Request = TypeVar("Request", DiscoveryRequest, DeltaDiscoveryRequest)


class BadRequest(CitadelError):
    """The client's request is malformed or over a limit."""


def check_names(names: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > MAX_NAMES:
        raise BadRequest(f"one stream or call may name at most {MAX_NAMES} secrets")
    return distinct


def discovery_response(secrets: Sequence[Secret], nonce: str = "") -> DiscoveryResponse:
    return DiscoveryResponse(
        version_info=version_of(" ".join(secret.version for secret in secrets).encode()),
        resources=[secret.packed() for secret in secrets],
        type_url=TYPE_URL,
        nonce=nonce,
    )


class Subscription(ABC, Generic[Request]):
    """What one stream has asked for and has been sent. It does no I/O."""

    request_type: ClassVar[type[Message]]

    def __init__(self) -> None:
        self.held: dict[str, str] = {}
        """Each subscribed name, with the version that the client was last sent, if any."""
        self.awaits_answer = False
        self._responses = 0

    def receive(self, request: Request) -> None:
        if request.response_nonce == str(self._responses):
            self.awaits_answer = False
        held = self._subscribed(request)
        check_names(held)
        self.held = held

    def lacking(self, secrets: Iterable[Secret]) -> list[Secret]:
        return [secret for secret in secrets if self.held.get(secret.name, secret.version) != secret.version]

    def respond(self, secrets: Sequence[Secret]) -> Message:
        self.held.update((secret.name, secret.version) for secret in secrets)
        self.awaits_answer = True
        self._responses += 1
        return self._response(secrets, nonce=str(self._responses))

    @abstractmethod
    def _subscribed(self, request: Request) -> dict[str, str]:
        """Returns what `held` is after this request."""

    @abstractmethod
    def _response(self, secrets: Sequence[Secret], nonce: str) -> Message: ...


class StateOfTheWorld(Subscription[DiscoveryRequest]):
    """The dialect in which each request lists every name that the client wants."""

    request_type = DiscoveryRequest

    def _subscribed(self, request: DiscoveryRequest) -> dict[str, str]:
        # A stale request is followed by one that answers our latest response. But before the first response, any
        # nonce is only left over from the client's last connection.
        if self._responses and request.response_nonce not in ("", str(self._responses)):
            return self.held
        return {name: self.held.get(name, "") for name in request.resource_names}

    def _response(self, secrets: Sequence[Secret], nonce: str) -> Message:
        return discovery_response(secrets, nonce)


class Delta(Subscription[DeltaDiscoveryRequest]):
    """The dialect in which each request lists the names to add and to drop."""

    request_type = DeltaDiscoveryRequest

    def _subscribed(self, request: DeltaDiscoveryRequest) -> dict[str, str]:
        dropped = set(request.resource_names_unsubscribe)
        kept = {name: version for name, version in self.held.items() if name not in dropped}
        # A name that is subscribed again is sent again, unless a reconnecting client says that it has this version.
        known = request.initial_resource_versions
        return kept | {name: known.get(name, "") for name in request.resource_names_subscribe}

    def _response(self, secrets: Sequence[Secret], nonce: str) -> Message:
        resources = [Resource(name=item.name, version=item.version, resource=item.packed()) for item in secrets]
        return DeltaDiscoveryResponse(resources=resources, type_url=TYPE_URL, nonce=nonce)


log = structlog.get_logger()
# Envoy answers in milliseconds. A client that never does holds up a change of roots by this much, and nothing else.
_ANSWER_PATIENCE = timedelta(seconds=1)


class SecretDiscovery:
    """The gRPC handlers that serve the catalog over SDS."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._progress = Changes()
        self.subscriptions: set[Subscription[Any]] = set()
        self.rejections = 0

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        whole, delta = self._streaming(StateOfTheWorld), self._streaming(Delta)
        return [
            grpc.method_handlers_generic_handler(
                "envoy.service.secret.v3.SecretDiscoveryService",
                {"StreamSecrets": whole, "DeltaSecrets": delta, "FetchSecrets": handler(self._fetch)},
            ),
            grpc.method_handlers_generic_handler(
                "envoy.service.discovery.v3.AggregatedDiscoveryService",
                {"StreamAggregatedResources": whole, "DeltaAggregatedResources": delta},
            ),
        ]

    def names_in_use(self) -> set[str]:
        return {name for subscription in self.subscriptions for name in subscription.held}

    async def delivered(self) -> None:
        """Waits, briefly, until every client has acknowledged or rejected the catalog as it is."""
        await self._progress.until(
            lambda: not any(each.awaits_answer or self._lacking(each) for each in self.subscriptions), _ANSWER_PATIENCE
        )

    def _streaming(self, dialect: Callable[[], Subscription[Any]]) -> Handler:
        async def stream(first: bytes, context: Context) -> None:
            subscription = dialect()
            self.subscriptions.add(subscription)
            try:
                await self._converse(subscription, first, context)
            except BadRequest as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            finally:
                self.subscriptions.remove(subscription)
                self._progress.announce()

        return handler(stream)

    async def _converse(self, subscription: Subscription[Any], first: bytes, context: Context) -> None:
        with self._catalog.changes.listen() as changed:
            reading = asyncio.create_task(self._read(subscription, first, context, changed))
            reading.add_done_callback(lambda _: changed.set())
            try:
                while True:
                    changed.clear()
                    if secrets := self._lacking(subscription):
                        await context.write(subscription.respond(secrets).SerializeToString())
                    elif reading.done():
                        return reading.result()
                    else:
                        await changed.wait()
            finally:
                reading.cancel()

    async def _read(
        self, subscription: Subscription[Any], data: object, context: Context, changed: asyncio.Event
    ) -> None:
        while isinstance(data, bytes):
            self._receive(subscription, _parse(subscription.request_type, data))
            changed.set()
            data = await context.read()

    def _receive(self, subscription: Subscription[Any], request: Any) -> None:
        # Over ADS a client may also ask for listeners and clusters. Failing its stream would cost it its secrets.
        if request.type_url not in ("", TYPE_URL):
            log.warning("sds_not_served", cause=f"only secrets are served, not {request.type_url[:200]!r}")
            return
        if request.HasField("error_detail"):
            self.rejections += 1
            log.warning("sds_rejected", secrets=list(subscription.held), cause=request.error_detail.message[:500])
        before = set(subscription.held)
        subscription.receive(request)
        self._report_unknown(subscription.held.keys() - before)
        self._progress.announce()

    def _report_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._catalog.secret(name)
            except UnknownSecret as error:
                log.warning("sds_not_served", cause=str(error))

    def _lacking(self, subscription: Subscription[Any]) -> list[Secret]:
        available = []
        for name in subscription.held:
            with suppress(UnknownSecret):
                if secret := self._catalog.secret(name):
                    available.append(secret)
        return subscription.lacking(available)

    async def _fetch(self, data: bytes, context: Context) -> bytes:
        try:
            request = _parse(DiscoveryRequest, data)
            names = check_names(request.resource_names)
            if not names or request.type_url not in ("", TYPE_URL):
                raise BadRequest("name at least one secret, such as default or ROOTCA, and no other type")
            await self._catalog.changes.until(lambda: all(map(self._catalog.secret, names)), PATIENCE)
            secrets = [secret for name in names if (secret := self._catalog.secret(name))]
        except BadRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except UnknownSecret as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        if len(secrets) < len(names):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the agent does not have that yet: its log says why")
        return discovery_response(secrets).SerializeToString()


def _parse(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise BadRequest(f"the message is not a {kind.DESCRIPTOR.name}") from None
