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
            what = f"Share of the floor's speed: {signer}, {shape}"
            yield from _against(FLOOR, runs, lambda run: run["ca_ms"], what, 0.7, ".0%")


def _storm(records):
    yield from _against(ISTIOD, records, lambda run: run["seconds"], "Storm: times sooner than istiod", 6, ".1f")
    what = "Storm: times less CPU, CA and API server, than istiod with no limit"
    yield from _against(ISTIOD_UNLIMITED, records, lambda run: run["ca_ms"] + run["api_ms"], what, 1.5, ".2f")
    yield from _weathered("Storm", records)


def _stampede(records):
    return _weathered("Stampede", records)


def _weathered(name, records):
    if not (ours := select(records, ca=CITADEL)):
        return
    failed, peak = sum(run["failed"] for run in ours), max(run["peak_mib"] for run in ours)
    yield Verdict(f"{name}: sidecars left without a certificate", "0", str(failed), not failed)
    yield Verdict(f"{name}: peak memory, MiB", "250 or less", f"{peak:.0f}", peak <= 250)


def _endurance(records):
    span = f"from request {records[0]['done']:,} to {records[-1]['done']:,}"
    for name, figure in (("Peak memory", "peak_mib"), ("Heap", "heap_mib")):
        first, most = records[0][figure], max(run[figure] for run in records)
        yield Verdict(f"{name} {span}, MiB", "grows 5% or less", f"{first:.1f} to {most:.1f}", most <= 1.05 * first)
    failed = sum(run["failed"] for run in records)
    yield Verdict("Requests that failed meanwhile", "0", str(failed), not failed)


def _overload(records):
    for signer in SIGNERS:
        if not (runs := select(records, signer=signer)):
            continue
        kept, offered = ([run[name] / run["peak"] for run in runs] for name in ("per_second", "offered"))
        measured = f"{_spread(kept, '.0%')} at {median(offered):.1f} times"
        met = median(kept) > 0.7 and median(offered) >= 9.5
        yield Verdict(f"Share of the peak rate at 10 times the load: {signer}", "over 70%", measured, met)
    checks, failed = (sum(run[name] for run in records) for name in ("health_checks", "health_failed"))
    yield Verdict("Health checks that failed meanwhile", "0", f"{failed} of {checks}", not failed)


def _against(other, records, figure, what, least, form):
    """The other CA's figure over Citadel's. It means something only if both did all the work."""
    pairs = list(zip(select(records, ca=other), select(records, ca=CITADEL), strict=False))
    target = f"{least:{form}} or more"
    if failed := sum(run["failed"] for pair in pairs for run in pair):
        yield Verdict(what, target, f"not comparable: {failed:,} requests failed", False)
    elif ratios := [figure(theirs) / figure(ours) for theirs, ours in pairs]:
        yield Verdict(what, target, _spread(ratios, form), median(ratios) >= least)


def _spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
