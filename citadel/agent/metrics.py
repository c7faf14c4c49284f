"""The agent's metrics, read from its state at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from citadel.agent.renewal import Renewer
from citadel.agent.sds import SecretDiscovery
from citadel.durations import utc_now
from citadel.logs import log_lines_lost


def agent_registry(renewer: Renewer, sds: SecretDiscovery) -> CollectorRegistry:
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
