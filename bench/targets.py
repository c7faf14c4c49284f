"""What Citadel must achieve. Each ratio is the median over rounds, of runs that were made side by side."""

from statistics import median
from typing import NamedTuple

from bench.contenders import CITADEL, FLOOR, ISTIOD, ISTIOD_UNLIMITED
from bench.experiments import SHAPES
from bench.stage import SIGNERS


class Verdict(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


def select(records, **wanted):
    return [record for record in records if wanted.items() <= record.items()]


def verdicts(results):
    """For those experiments and contenders that were run."""
    judges = {"cost": _cost, "storm": _storm, "stampede": _stampede, "endurance": _endurance, "overload": _overload}
    for name, judge in judges.items():
        if name in results:
            yield from judge(results[name])


def _cost(records):
    for signer in SIGNERS:
        for shape in SHAPES:
            runs = select(records, signer=signer, shape=shape)
            ratios = _ratios(runs, FLOOR, lambda run: run["ca_ms"])
            met = median(ratios) >= 0.7 and not any(run["failed"] for run in runs)
            yield Verdict(f"Share of the floor's speed: {signer}, {shape}", "70% or more", _spread(ratios, ".0%"), met)


def _storm(records):
    if sooner := _ratios(records, ISTIOD, lambda run: run["seconds"]):
        yield Verdict("Storm: times sooner than istiod", "6 or more", _spread(sooner, ".1f"), median(sooner) >= 6)
    if cheaper := _ratios(records, ISTIOD_UNLIMITED, lambda run: run["ca_ms"] + run["api_ms"]):
        what = "Storm: times less CPU, CA and API server, than istiod with no limit"
        yield Verdict(what, "1.5 or more", _spread(cheaper, ".2f"), median(cheaper) >= 1.5)
    yield from _weathered("Storm", records)


def _stampede(records):
    return _weathered("Stampede", records)


def _weathered(name, records):
    ours = select(records, ca=CITADEL)
    failed, peak = sum(run["failed"] for run in ours), max(run["peak_mib"] for run in ours)
    yield Verdict(f"{name}: sidecars left without a certificate", "0", str(failed), not failed)
    yield Verdict(f"{name}: peak memory, MiB", "250 or less", f"{peak:.0f}", peak <= 250)


def _endurance(records):
    first, last = records[0], records[-1]
    growth = last["heap_mib"] - first["heap_mib"]
    met = growth <= 0.05 * first["heap_mib"] and not any(run["failed"] for run in records)
    what = f"Heap from request {first['done']:,} to {last['done']:,}, MiB"
    yield Verdict(what, "grows 5% or less", f"{first['heap_mib']:.1f} to {last['heap_mib']:.1f}", met)


def _overload(records):
    for signer in SIGNERS:
        runs = select(records, signer=signer)
        kept, offered = ([run[name] / run["peak"] for run in runs] for name in ("per_second", "offered"))
        measured = f"{_spread(kept, '.0%')} at {median(offered):.1f} times"
        met = median(kept) > 0.7 and median(offered) >= 9.5
        yield Verdict(f"Share of the peak rate at 10 times the load: {signer}", "over 70%", measured, met)
    checks, failed = (sum(run[name] for run in records) for name in ("health_checks", "health_failed"))
    yield Verdict("Health checks that failed meanwhile", "0", f"{failed} of {checks}", not failed)


def _ratios(records, other, figure):
    pairs = zip(select(records, ca=other), select(records, ca=CITADEL), strict=False)
    return [figure(theirs) / figure(ours) for theirs, ours in pairs]


def _spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
