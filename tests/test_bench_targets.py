"""The benchmark's verdicts, on made-up runs."""

from xml.etree import ElementTree

import pytest

from bench.chart import chart
from bench.contenders import CITADEL, FLOOR, ISTIOD, ISTIOD_UNLIMITED
from bench.report import report
from bench.targets import verdicts

RUN = dict.fromkeys(("seconds", "per_second", "p50_ms", "p99_ms", "ca_ms", "api_ms", "client_ms", "heap_mib"), 1)
RUN |= {"peak_mib": 250, "failed": 0, "errors": {}, "signer": "P-256", "shape": "sidecars", "ca": CITADEL}
FLOOD = RUN | {"peak": 100, "offered": 1000, "per_second": 71, "health_checks": 9, "health_failed": 0}


def missed(**results):
    return [verdict.what for verdict in verdicts(results) if not verdict.met]


def storm(ours=(), shipped=(), unlimited=()):
    return [
        RUN | dict(ours),
        RUN | {"ca": ISTIOD, "seconds": 6} | dict(shipped),
        RUN | {"ca": ISTIOD_UNLIMITED, "ca_ms": 2} | dict(unlimited),
    ]


def endurance(*changes):
    return [RUN | {"done": done} | change for done, change in enumerate(changes)]


def test_runs_that_are_just_on_target_pass():
    cost, long = [RUN, RUN | {"ca": FLOOR, "ca_ms": 0.7}], endurance({}, {"heap_mib": 1.05})
    assert len(list(verdicts({"storm": storm()}))) == 4
    assert missed(cost=cost, storm=storm(), endurance=long, overload=[FLOOD]) == []


@pytest.mark.parametrize(
    ("experiment", "runs", "target"),
    [
        ("cost", [RUN, RUN | {"ca": FLOOR, "ca_ms": 0.69}], "floor's speed"),
        ("storm", storm(shipped={"seconds": 5.9}), "sooner"),
        ("storm", storm(shipped={"seconds": 300, "failed": 1}), "sooner"),
        ("storm", storm(unlimited={"ca_ms": 1.9}), "less CPU"),
        ("storm", storm(unlimited={"ca_ms": 9000, "failed": 1}), "less CPU"),
        ("storm", storm(ours={"peak_mib": 251}), "peak memory"),
        ("endurance", endurance({}, {"heap_mib": 2}, {}), "Heap"),
        ("endurance", endurance({}, {"peak_mib": 270}), "Peak memory"),
        ("endurance", endurance({}, {"failed": 1}), "failed"),
        ("overload", [FLOOD | {"per_second": 70}], "peak rate"),
        ("overload", [FLOOD | {"offered": 900}], "peak rate"),
        ("overload", [FLOOD | {"health_failed": 1}], "Health"),
    ],
)
def test_each_target_can_be_missed(experiment, runs, target):
    (what,) = missed(**{experiment: runs})
    assert target in what


def test_an_experiment_that_has_only_begun_is_reported_and_drawn():
    results = {"cost": [RUN], "storm": [RUN | {"ca": FLOOR}]}
    assert "| floor |" in report(results)
    assert "floor" in ElementTree.fromstring(chart(results)).itertext()
    assert chart({"overload": [FLOOD]}) is None
