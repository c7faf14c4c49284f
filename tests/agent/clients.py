"""Speaks SDS message by message, to say things that Envoy cannot be made to say."""

from functools import partial

import grpc
from cryptography import x509

from citadel._proto.discovery_pb2 import (
    DeltaDiscoveryRequest,
    DeltaDiscoveryResponse,
    DiscoveryRequest,
    DiscoveryResponse,
)
from citadel._proto.secret_pb2 import Secret
from citadel.agent.schedule import Plan
from tests.testbed import process
from tests.testbed.agent import SDS

# The agent and its CA run in this process, so the wait is shorter.
until = partial(process.until, timeout=30, interval=0.01)


async def renew(agent):
    """Brings the next attempt forward, and waits for its outcome to be served."""
    renewer = agent.renewer
    attempts = renewer.successes + renewer.failures
    renewer.plan = Plan(renewer.plan.made, renewer.plan.made)
    await until(lambda: renewer.successes + renewer.failures > attempts and agent.catalog.identity is renewer.current)


def secrets_in(response):
    packed = [getattr(item, "resource", item) for item in response.resources]
    return {secret.name: secret for secret in (Secret.FromString(item.value) for item in packed)}


def leaf_in(secret):
    return x509.load_pem_x509_certificate(secret.tls_certificate.certificate_chain.inline_bytes)


def roots_in(secret):
    return set(x509.load_pem_x509_certificates(secret.validation_context.trusted_ca.inline_bytes))


class Stream:
    def __init__(self, channel, method, request_type, response_type):
        self.call = channel.stream_stream(method, response_deserializer=response_type.FromString)(timeout=60)
        self._request_type = request_type
        self.last = None

    async def send(self, **fields):
        await self.call.write(self._request_type(**fields).SerializeToString())

    async def receive(self):
        self.last = await self.call.read()
        return secrets_in(self.last)

    async def answer(self, **fields):
        await self.send(response_nonce=self.last.nonce, **fields)

    async def rest(self):
        """Everything else that the agent has to say. It deals with all that we sent before it hangs up."""
        await self.call.done_writing()
        responses = []
        while (response := await self.call.read()) is not grpc.aio.EOF:
            responses.append(secrets_in(response))
        return responses


class Sds:
    def __init__(self, channel):
        self.channel = channel

    def stream(self):
        return Stream(self.channel, f"{SDS}/StreamSecrets", DiscoveryRequest, DiscoveryResponse)

    def delta(self):
        return Stream(self.channel, f"{SDS}/DeltaSecrets", DeltaDiscoveryRequest, DeltaDiscoveryResponse)

    async def subscribe(self, *names):
        stream = self.stream()
        await stream.send(resource_names=names)
        return stream

    async def fetch(self, *names):
        call = self.channel.unary_unary(f"{SDS}/FetchSecrets", DiscoveryRequest.SerializeToString)
        return secrets_in(DiscoveryResponse.FromString(await call(DiscoveryRequest(resource_names=names), timeout=30)))
