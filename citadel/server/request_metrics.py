"""Metrics about signing requests."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from citadel.errors import CannotSign, InvalidRequest, Refusal, Unauthenticated
from citadel.logs import log_lines_lost

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIGNING_ERRORS = ("CA_NOT_READY", "CSR_ERROR", "TTL_ERROR", "CERT_GEN_ERROR")
_NOT_READY = {
    "audit_unavailable",
    "state_missing",
    "state_stale",
    "clock_skew",
    "horizon_reached",
    "signer_unavailable",
    "token_unavailable",
}


class RequestMetrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self.in_progress = 0
        self._calls = self._issued = self._unauthenticated = 0
        self._reasons: Counter[str] = Counter()
        self._signing_errors = Counter(dict.fromkeys(_SIGNING_ERRORS, 0))
        latency = Histogram(
            "citadel_request_duration_seconds",
            "Time spent on a signing request.",
            ["outcome"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._issued_latency, self._refused_latency = latency.labels("issued"), latency.labels("refused")
        registry.register(self)

    def started(self) -> None:
        self._calls += 1
        self.in_progress += 1

    def issued(self, seconds: float) -> None:
        self.in_progress -= 1
        self._issued += 1
        self._issued_latency.observe(seconds)

    def refused(self, refusal: Refusal, seconds: float) -> None:
        self.in_progress -= 1
        self._reasons[refusal.reason] += 1
        self._unauthenticated += isinstance(refusal, Unauthenticated)
        if label := _signing_error(refusal):
            self._signing_errors[label] += 1
        self._refused_latency.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        # Istio's counters have no _total suffix, and the library adds one to anything typed as a counter.
        for name, text, value in (
            ("csr_count", "Signing requests received.", self._calls),
            ("success_cert_issuance_count", "Certificates issued.", self._issued),
            ("authentication_failure_count", "Requests refused as unauthenticated.", self._unauthenticated),
            ("csr_parsing_err_count", "CSRs that could not be parsed.", self._reasons["csr_malformed"]),
            ("id_extraction_err_count", "Always 0: identities never come from a CSR.", 0),
        ):
            yield UnknownMetricFamily(f"citadel_server_{name}", text, value)
        errors = UnknownMetricFamily("citadel_server_csr_sign_err_count", "Failures to sign.", labels=["error"])
        for label, count in dict(self._signing_errors).items():
            errors.add_metric([label], count)
        yield errors
        refusals = CounterMetricFamily("citadel_refusals", "Requests refused, by reason code.", labels=["reason"])
        for reason, count in dict(self._reasons).items():
            refusals.add_metric([reason], count)
        yield refusals
        yield GaugeMetricFamily("citadel_calls_in_progress", "Signing requests in progress.", self.in_progress)
        yield CounterMetricFamily("citadel_log_lines_lost", "Lines dropped while the log was stuck.", log_lines_lost())


def _signing_error(refusal: Refusal) -> str | None:
    if isinstance(refusal, InvalidRequest):
        return "TTL_ERROR" if refusal.reason == "ttl_too_long" else "CSR_ERROR"
    if isinstance(refusal, CannotSign):
        return "CERT_GEN_ERROR"
    return "CA_NOT_READY" if refusal.reason in _NOT_READY else None
