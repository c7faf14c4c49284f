"""The rules of one SDS stream, in both of Envoy's dialects. No I/O.

A stream is sent a secret when it lacks that version, and at no other time. So neither an ACK nor a NACK can start a
loop, and changes that come close together merge without one being lost.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

from google.protobuf.message import Message

from citadel._proto.discovery_pb2 import (
    DeltaDiscoveryRequest,
    DeltaDiscoveryResponse,
    DiscoveryRequest,
    DiscoveryResponse,
    Resource,
)
from citadel.agent.secrets import TYPE_URL, Secret, version_of
from citadel.errors import CitadelError

MAX_NAMES = 256
Request = TypeVar("Request", DiscoveryRequest, DeltaDiscoveryRequest)


class BadRequest(CitadelError):
    pass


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
        """What `held` is after this request."""

    @abstractmethod
    def _response(self, secrets: Sequence[Secret], nonce: str) -> Message: ...


class StateOfTheWorld(Subscription[DiscoveryRequest]):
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
