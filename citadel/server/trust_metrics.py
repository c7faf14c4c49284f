"""Metrics about the trust state, worked out from the snapshot at each scrape."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from citadel.ca.reconciler import Reconciler
from citadel.durations import utc_now
from citadel.pki.certificates import fingerprint
from citadel.server.tls import OwnCertificate
from citadel.trust import status
from citadel.trust.revocation import crl_problems
from citadel.trust.state import State


class TrustMetrics(Collector):
    def __init__(self, reconciler: Reconciler, own: OwnCertificate, unready: Callable[[], str | None]) -> None:
        self._reconciler, self._own, self._unready = reconciler, own, unready

    def collect(self) -> Iterator[Metric]:
        now, snapshot, own = utc_now(), self._reconciler.snapshot, self._own.current
        yield _gauge("ready", "1 if this replica can sign.", not self._unready())
        yield _by("input_rejected", "1 while a supplied file is refused.", "input", self._reconciler.inputs.rejected())
        if own:
            expiry = own.leaf.not_valid_after_utc.timestamp()
            yield _gauge("serving_certificate_expiry_timestamp_seconds", "When the CA's TLS certificate ends.", expiry)
        if snapshot:
            age = (now - snapshot.confirmed).total_seconds()
            yield _gauge("state_age_seconds", "Time since the trust state was last read.", age)
            yield from _expiries(snapshot.state, now)
            yield from _rotation(snapshot.state, now)


def _expiries(state: State, now: datetime) -> Iterator[Metric]:
    authority = state.newest.config.authority
    for name, certificate in (("root_cert", authority.root), ("cert_chain", authority.signer)):
        expiry, what = certificate.not_valid_after_utc, "the signer's root" if name == "root_cert" else "the signer"
        yield _gauge(f"server_{name}_expiry_timestamp", f"When {what} expires.", expiry.timestamp())
        yield _gauge(f"server_{name}_expiry_seconds", f"Time until {what} expires.", (expiry - now).total_seconds())
    each = GaugeMetricFamily(
        "citadel_ca_certificate_expiry_timestamp_seconds",
        "When each CA certificate that is in use or wanted expires.",
        labels=["role", "subject", "fingerprint"],
    )
    for role, certificate in status.certificates(state):
        labels = [role, certificate.subject.rfc4514_string(), fingerprint(certificate)[:16]]
        each.add_metric(labels, certificate.not_valid_after_utc.timestamp())
    yield each
    yield _gauge("crl_problems", "Supplied CRLs that have expired or are withheld.", len(crl_problems(state, now)))


def _rotation(state: State, now: datetime) -> Iterator[Metric]:
    blockers = status.blockers(state, now)
    phases = _one_for(get_args(status.Phase), [status.phase(state, now)])
    obstacles = _one_for(get_args(status.Obstacle), [blocker.obstacle for blocker in blockers])
    next_step = max((blocker.until.timestamp() for blocker in blockers if blocker.until), default=0)
    yield _by("rotation_phase", "1 for the phase that the rotation is in.", "phase", phases)
    yield _by("rotation_waiting", "1 for each thing that the next step waits for.", "on", obstacles)
    yield _gauge("rotation_next_step_timestamp_seconds", "When the next step is due; 0 if no date is known.", next_step)
    yield _gauge("state_generation", "The generation of the trust state in use.", state.generation)
    yield _gauge("epoch", "The number of the newest epoch.", state.newest.number)
    yield _gauge("live_epochs", "Epochs whose leaves may be in use.", len(state.live(now)))
    yield _gauge(
        "horizon_timestamp_seconds", "No leaf of the newest epoch outlives this.", state.newest.horizon.timestamp()
    )


def _one_for(names: Iterable[str], chosen: list[str]) -> dict[str, bool]:
    return {name: name in chosen for name in names}


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"citadel_{name}", text, float(value))


def _by(name: str, text: str, label: str, values: Mapping[str, bool]) -> Metric:
    family = GaugeMetricFamily(f"citadel_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
