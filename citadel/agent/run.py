"""Wires an agent together and runs it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

import structlog
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from citadel.agent.catalog import Catalog, ForeignRoots
from citadel.agent.identity import Identity, handover
from citadel.agent.listener import Listener
from citadel.agent.output import OutputWriter
from citadel.agent.renewal import Issuer, Renewer
from citadel.agent.schedule import TICK
from citadel.agent.sds import SecretDiscovery
from citadel.agent.settings import AgentSettings
from citadel.agent.workload import workload_handler
from citadel.durations import format_time, utc_now
from citadel.logs import log_lines_lost
from citadel.monitoring import serve_monitoring
from citadel.pki.spiffe import SpiffeId
from citadel.tasks import background

log = structlog.get_logger()
Step = Callable[[], Awaitable[timedelta]]


class Agent:
    """The parts of a running agent."""

    def __init__(self, settings: AgentSettings) -> None:
        self.catalog = Catalog(settings)
        self.sds = SecretDiscovery(self.catalog)
        handlers = [*self.sds.handlers(), workload_handler(self.catalog)]
        self.listener = Listener(settings.socket, settings.socket_mode, handlers)
        self.renewer = Renewer(settings, Issuer(settings), self._deliver)
        folder = settings.output_certs
        self._output = OutputWriter(folder, settings.key_mode, settings.on_change) if folder else None
        self._foreign_roots = ForeignRoots() if settings.spiffe_validator else None

    def steps(self) -> list[Step]:
        """Returns the steps to repeat. Each gets its own task, so that one that hangs holds up no other."""
        return [self.renewer.step, self._look_around, *([self._output.step] if self._output else [])]

    async def first_identity(self) -> SpiffeId:
        await self.catalog.changes.until(lambda: self.catalog.identity)
        assert self.catalog.identity
        return self.catalog.identity.spiffe_id

    def unready(self) -> str | None:
        if not self.catalog.valid_identity():
            identity = self.catalog.identity
            state = f"the certificate expired at {format_time(identity.expires)}" if identity else "no certificate yet"
            return f"{state}: {self.renewer.problem or 'waiting for the CA'}"
        if self._output and not (self._output.written and utc_now() < self._output.written.expires):
            return "--output-certs does not hold a valid certificate yet"
        return self.listener.problem or None

    async def _deliver(self, identity: Identity) -> None:
        *steps, last = handover(self.catalog.identity, identity)
        for step in steps:
            self.catalog.publish(step)
            await self.sds.delivered()
        self.catalog.publish(last)
        if self._output:
            self._output.offer(last)
        if self._foreign_roots:
            self._foreign_roots.check(last)

    async def _look_around(self) -> timedelta:
        await self.catalog.poll_files(self.sds.names_in_use())
        if self._output:
            await self._output.rewrite_if_lost()
        await self.listener.reopen_if_lost()
        return TICK


@asynccontextmanager
async def running_agent(settings: AgentSettings) -> AsyncIterator[Agent]:
    """Serves until the block ends. Only a socket or port that cannot be opened is an error: the rest is retried."""
    agent = Agent(settings)
    async with AsyncExitStack() as stack:
        monitoring = None
        if settings.monitoring:
            registry = agent_registry(agent.renewer, agent.sds)
            monitoring = str(stack.enter_context(serve_monitoring(settings.monitoring, registry, agent.unready)))
        stack.push_async_callback(agent.listener.close)
        await agent.listener.open()
        log.info("agent_listening", socket=str(settings.socket), monitoring=monitoring)
        async with background(*map(_repeat, agent.steps())):
            yield agent


async def _repeat(step: Step) -> None:
    while True:
        try:
            pause = await step()
        except Exception:  # ending would take a valid certificate away from the proxy that connects next
            log.exception("agent_fault")
            pause = TICK
        await asyncio.sleep(pause.total_seconds())


def agent_registry(renewer: Renewer, sds: SecretDiscovery) -> CollectorRegistry:
    """Returns the agent's metrics, which are read from its state at each scrape."""

    class State(Collector):
        def collect(self) -> Iterator[Metric]:
            # Zero before the first certificate, so that one alert covers an agent that never got one.
            left = (renewer.current.expires - utc_now()).total_seconds() if renewer.current else 0
            yield GaugeMetricFamily("citadel_agent_cert_expiry_seconds", "Time until the certificate expires.", left)
            renewals = CounterMetricFamily(
                "citadel_agent_renewals", "Attempts to get a certificate.", labels=["result"]
            )
            renewals.add_metric(["success"], renewer.successes)
            renewals.add_metric(["failure"], renewer.failures)
            yield renewals
            yield CounterMetricFamily("citadel_agent_sds_nacks", "Responses that a proxy rejected.", sds.rejections)
            yield GaugeMetricFamily("citadel_agent_sds_streams", "Open SDS streams.", len(sds.subscriptions))
            yield CounterMetricFamily(
                "citadel_agent_log_lines_lost", "Lines dropped while the log was stuck.", log_lines_lost()
            )

    registry = CollectorRegistry()
    registry.register(State())
    return registry
