"""How long publishing to many namespaces takes, and what it does to signing meanwhile.

One replica and a real API server run on this machine. A caller asks for a certificate every 20 ms: during the
first publish, while the replica is idle, and during a root rotation. Exits 1 if a call fails.
"""

import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from bench.command import parser_of, run
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key
from tests.testbed.ca import sign
from tests.testbed.kube import Cluster
from tests.testbed.mesh import Mesh
from tests.testbed.process import wait_for

PAUSE_SECONDS = 0.02
IDLE_SECONDS = 10


class Caller(threading.Thread):
    def __init__(self, ca, channel, token):
        super().__init__()
        self.ca, self.channel, self.token, self.csr = ca, channel, token, make_csr(generate_key())
        self.times, self.failures, self.done = [], 0, threading.Event()

    def run(self):
        while not self.done.wait(PAUSE_SECONDS):
            started = time.perf_counter()
            try:
                sign(self.channel, self.token, csr=self.csr)
            except grpc.RpcError:
                self.failures += 1
            self.times.append(time.perf_counter() - started)

    def during(self, wait):
        """How long `wait` took, the CA's CPU seconds meanwhile, and the median, 99th percentile and longest call."""
        cpu, first, started = self.ca.metric("process_cpu_seconds_total"), len(self.times), time.monotonic()
        wait()
        seconds, times = time.monotonic() - started, self.times[first:]
        cuts = statistics.quantiles(times, n=100, method="inclusive")
        return seconds, self.ca.metric("process_cpu_seconds_total") - cpu, cuts[49], cuts[98], max(times)


def converge(ca, writes):
    def done():
        written = ca.metric("citadel_publish_writes_total", result="written") or 0
        return written >= writes and ca.metric("citadel_publish_pending_objects") == 0

    wait_for(done, f"{writes} writes", timeout=1800, interval=0.5)


def measure(cluster, folder, count):
    mesh = Mesh(cluster, folder)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: mesh.add_namespace(), range(count)))
    token = cluster.pod_token(mesh.system, "web")
    with mesh.ca() as ca, ca.channel(mesh.istiod_tls()["ca.crt"]) as channel:
        caller = Caller(ca, channel, token)
        caller.start()
        try:
            # Each namespace has two ConfigMaps, and a rotation changes one of them.
            phases = {"first publish": caller.during(lambda: converge(ca, 2 * count))}
            phases["idle"] = caller.during(lambda: time.sleep(IDLE_SECONDS))
            ca.run("root", "rotate", "--yes")
            phases["rotation"] = caller.during(lambda: converge(ca, 3 * count))
        finally:
            caller.done.set()
            caller.join()
        return phases, caller, ca.metric("process_resident_memory_bytes")


def main(options):
    count = options.namespaces
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "cluster")) as cluster:
        phases, caller, memory = measure(cluster, Path(folder), count)
    print(f"{count} namespaces; {len(caller.times)} calls, {caller.failures} failed; {memory / 2**20:.0f} MiB resident")
    headings = ("seconds", "CA CPU s", "median ms", "p99 ms", "max ms", "median/idle")
    print(f"{'':14}" + "".join(f"{heading:>13}" for heading in headings))
    for name, (seconds, cpu, *calls) in phases.items():
        figures = (seconds, cpu, *(1000 * call for call in calls), calls[0] / phases["idle"][2])
        print(f"{name:14}" + "".join(f"{figure:13.1f}" for figure in figures))
    return not caller.failures


if __name__ == "__main__":
    sizes = [("--namespaces", 5000, 100, "namespaces to publish in")]
    run(main, parser_of("bench.publish", __doc__, *sizes).parse_args())
