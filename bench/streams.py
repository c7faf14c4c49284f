"""What agents' trust streams cost one replica: memory, idle CPU, the time to push a revocation, and to shut down."""

import asyncio
import json
import time

import grpc

from bench.population import SYSTEM
from bench.usage import cpu_seconds, heap_mib, peak_mib
from citadel._proto.trust_pb2 import TrustUpdate
from citadel.agent.client import WATCH_METHOD
from citadel.agent.schedule import LONGEST_RETRY
from citadel.durations import utc_now
from citadel.store.base import update
from citadel.store.folder import FolderStore
from citadel.trust.revocation import entries
from tests.testbed.ca import Ca
from tests.testbed.kube import unique
from tests.testbed.process import wait_for

_OPENING_AT_ONCE = 100
# Long enough for each agent to ping twice and be pinged once.
_IDLE_SECONDS = 65
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", int(LONGEST_RETRY.total_seconds() * 1000)),
    ("grpc.http2.max_pings_without_data", 0),
]


def streams(stage, agents):
    """Each agent is a pod's token on a connection of its own. The row without agents is the replica's own cost."""
    tokens = [sidecar["token"] for sidecar in json.loads((stage.folder / "callers.json").read_text())["sidecars"]]
    for count in (0, min(agents, len(tokens))):
        flags = ["--kubeconfig", stage.cluster.kubeconfig(), "--istio-namespace", SYSTEM, "--new-root"]
        with Ca(stage.folder / unique("streams"), *flags, "--max-streams", count + 1) as ca:
            yield {"agents": count, "errors": {}, **asyncio.run(_measure(ca, tokens[:count]))}


async def _measure(ca, tokens):
    pid, opening, credentials = (
        ca.process.popen.pid,
        asyncio.Semaphore(_OPENING_AT_ONCE),
        grpc.ssl_channel_credentials(ca.bundle()),
    )
    channels = [grpc.aio.secure_channel(ca.address, credentials, _OPTIONS) for _ in tokens]

    async def open_stream(channel, token):
        async with opening:
            call = channel.unary_stream(WATCH_METHOD, None, TrustUpdate.FromString)
            stream = call(b"", metadata=[("authorization", f"Bearer {token}")])
            await stream.read()
            return stream

    began = time.monotonic()
    opened = await asyncio.gather(*map(open_stream, channels, tokens))
    figures = {"seconds": time.monotonic() - began}
    before = cpu_seconds(pid)
    await asyncio.sleep(_IDLE_SECONDS)
    figures |= {"idle_percent": 100 * (cpu_seconds(pid) - before) / _IDLE_SECONDS, "heap_mib": heap_mib(pid)}

    await asyncio.to_thread(wait_for, lambda: ca.metric("citadel_trust_streams") == len(tokens), "every stream")
    figures["push_seconds"] = await _push(ca, opened, range(1, 2))
    figures["full_push_seconds"] = await _push(ca, opened, range(2, entries.MAX_REVOKED + 1))
    figures["peak_mib"] = peak_mib(pid)

    began = time.monotonic()
    status = await asyncio.to_thread(ca.process.stop)
    figures |= {"stop_seconds": time.monotonic() - began, "failed": int(status != 0)}
    await asyncio.gather(*(channel.close() for channel in channels))
    return figures


async def _push(ca, opened, numbers):
    """From storing the revocations until the last agent has their CRL."""

    def revoke(state):
        now = utc_now()
        leaves = [leaf for number in numbers for leaf in entries.unknown_serial(state, (1 << 158) + number, now)]
        return entries.handing_out(entries.with_revoked(state, leaves, now, "Benchmark"), (), now)

    async def receive(stream):
        async with asyncio.timeout(120):
            assert (await stream.read()).crls

    await update(FolderStore(ca.state), revoke)
    began = time.monotonic()
    await asyncio.gather(*map(receive, opened))
    return time.monotonic() - began
