"""Measures a real agent under a real CA: the time to its first certificate, and its memory over many rotations.

Needs Linux, for /proc. Exits with 1 if a budget is missed. 1,000 rotations take about seven minutes, with the warm-up.
"""

import json
import statistics
import sys
import tempfile
import time

from bench.command import parser_of, run
from bench.usage import heap_mib, peak_mib
from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.envoy import MutualTls, Traffic

STARTS = 9
WARM_UP = 400  # rotations, over which the allocator and gRPC's thread pool reach their working size
BUDGETS = {"first_certificate_seconds": 1, "peak_mib": 96, "growth_mib": 0.5}


def seconds_to_first_certificate(ca, token):
    """From launching the command until a client has the certificate over SDS."""
    began = time.perf_counter()
    with Agent.of(ca, "bench/start", token=token) as agent:
        while not agent.socket.exists():
            assert agent.popen.poll() is None, agent.output()
            time.sleep(0.005)
        agent.chain()
        return time.perf_counter() - began


def memory(ca, rotations):
    """With everything on: Envoy subscribed and carrying traffic, files written, metrics scraped."""
    flags = ["--ttl", "5s", "--grace-ratio", "1", "--output-certs", ca.folder / "certs"]
    with (
        Agent.of(ca, "bench/rotate", *flags) as agent,
        MutualTls(ca.folder, agent.ready().socket, agent.socket) as mesh,
        Traffic(mesh.ready()) as traffic,
    ):

        def heap_after(count):
            while agent.metric("citadel_agent_renewals_total", result="success") < count:
                time.sleep(1)
            return round(heap_mib(agent.popen.pid), 2)

        at_first = heap_after(1)
        heap = [heap_after(WARM_UP + rotations * quarter // 4) for quarter in range(5)]
        return {
            "rotations": rotations,
            "heap_mib_before_warm_up": at_first,
            "heap_mib_by_quarter": heap,
            "growth_mib": round(heap[-1] - heap[0], 2),
            "peak_mib": round(peak_mib(agent.popen.pid), 2),
            "connections": traffic.successes,
            "failed_connections": len(traffic.failures),
        }


def main(options):
    with tempfile.TemporaryDirectory() as folder, Ca(folder) as ca:
        token = ca.token("bench/start")
        starts = [seconds_to_first_certificate(ca, token) for _ in range(STARTS)]
        figures = {
            "first_certificate_seconds": round(statistics.median(starts), 2),
            "slowest_start_seconds": round(max(starts), 2),
            **memory(ca, options.rotations),
        }
    print(json.dumps(figures, indent=2))
    if missed := [name for name, budget in BUDGETS.items() if figures[name] > budget]:
        print(f"over budget: {', '.join(missed)}", file=sys.stderr)
    return not missed


if __name__ == "__main__":
    sizes = [("--rotations", 1000, 4, "rotations after the warm-up")]
    run(main, parser_of("bench.agent", __doc__, *sizes).parse_args())
