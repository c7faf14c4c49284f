"""The experiments. Each yields one record for each run, and in each round the contenders take turns."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bench.contenders import CITADEL, ISTIOD, ISTIOD_UNLIMITED
from bench.population import churn
from bench.stage import RSA, SIGNERS
from tests.testbed.process import http_get

SHAPES = ("sidecars", "ztunnels")
# More than the 160 calls that istiod may make before its rate limit bites.
_WARM_UP = 200
_FLOOD_SECONDS = 10
_FLOOD_TIMES = 10
_SLICES = 10
_STORM_AT_ONCE = 500
_ZTUNNELS_AT_ONCE = 8


def cost(stage, rounds, requests):
    """Steady load, 64 calls at once. A sidecar costs several times what a ztunnel's call does, so they are fewer."""
    order = random.Random(0)
    for signer in SIGNERS:
        with ExitStack() as stack:
            servers = {name: stack.enter_context(stage.start(name, signer)) for name in stage.contenders}
            for shape, count in [("sidecars", requests // 4), ("ztunnels", requests)] * rounds:
                for name in order.sample(stage.contenders, len(servers)):
                    stage.load(servers[name], shape, min(count, _WARM_UP))
                    result = stage.measure(servers[name], shape, min(count, _WARM_UP) if name == ISTIOD else count)
                    yield {"signer": signer, "shape": shape, "ca": name, **result}


def storm(stage, rounds):
    """Every pod restarts, 500 at a time. The CA has just started too, under a root of the kind that istiod makes."""
    for name in stage.contenders * rounds:
        with stage.start(name, RSA) as server:
            yield {"ca": name, **stage.measure(server, "storm", stage.pods, f"-in-flight={_STORM_AT_ONCE}")}


def stampede(stage):
    """The same storm with every pod connecting at the same instant. It gives up after 90 seconds."""
    for name in stage.contenders:
        if name in (CITADEL, ISTIOD_UNLIMITED):
            with stage.start(name, RSA) as server:
                yield {
                    "ca": name,
                    **stage.measure(server, "storm", stage.pods, f"-in-flight={stage.pods}", "-timeout=90s"),
                }


def overload(stage, rounds, requests):
    """The rate at steady load, and then with ten times as much on offer."""
    for signer in SIGNERS:
        with stage.start(CITADEL, signer) as server, ThreadPoolExecutor(1) as pool:
            stage.load(server, "ztunnels", _WARM_UP)
            for _ in range(rounds):
                peak = stage.measure(server, "ztunnels", requests)["per_second"]
                rate = int(_FLOOD_TIMES * peak)
                flood = pool.submit(stage.measure, server, "flood", rate * _FLOOD_SECONDS, f"-rate={rate}")
                health = _watch_health(server, flood.done)
                result = flood.result()
                offered = (result["issued"] + sum(result["errors"].values())) / result["under_load"]["seconds"]
                yield {"signer": signer, "peak": peak, "offered": offered, **health, **result}


def endurance(stage, requests):
    """Memory after each tenth of a long run, in which one request in ten is a sidecar's, and pods come and go."""
    each = requests // _SLICES
    with stage.start(CITADEL, SIGNERS[-1]) as server:
        for done in range(each, requests + 1, each):
            churn(stage.cluster, stage.pods // _SLICES)
            sidecars = stage.measure(server, "sidecars", each // 10)
            result = stage.measure(server, "ztunnels", each - each // 10, f"-first={done // each * _ZTUNNELS_AT_ONCE}")
            yield {"done": done, **result, "failed": sidecars["failed"] + result["failed"]}


def _watch_health(server, finished):
    """Asks over HTTP, as the kubelet does, and over gRPC, with the chart's five seconds for each."""
    credentials = grpc.ssl_channel_credentials(server.root_file.read_bytes())
    with grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:

        def over_http():
            return http_get(f"http://{server.monitoring}/ready", 5)[0] == 200

        def over_grpc():
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
            except grpc.RpcError:
                return False
            return reply.status == reply.SERVING

        checks, failed, slowest = 0, 0, 0.0
        while not finished():
            for check in (over_http, over_grpc):
                started = time.monotonic()
                checks, failed = checks + 1, failed + (not check())
                slowest = max(slowest, time.monotonic() - started)
            time.sleep(0.2)
    return {"health_checks": checks, "health_failed": failed, "health_slowest_ms": slowest * 1000}
