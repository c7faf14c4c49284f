"""What Citadel must achieve. Each ratio is the median over rounds, of runs that were made side by side."""

from statistics import median
from typing import NamedTuple

from bench.contenders import CITADEL, FLOOR, ISTIOD
from bench.experiments import HALF_A_CORE, SECOND_STORM, SHAPES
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
    judges = {"stampede": _stampede, "storm": _storm, "overload": _overload, "cost": _cost, "fairness": _fairness}
    for name, judge in judges.items():
        if name in results:
            yield from judge(results[name])


def _cost(records):
    for signer in SIGNERS:
        for shape in SHAPES:
            runs = select(records, signer=signer, shape=shape)
            what = f"CPU for a certificate, as a share of the floor's speed: {signer}, {shape}"
            yield from _ratio(what, runs, "ca_ms", FLOOR, CITADEL, ".0%", least=0.8)


def _stampede(records):
    for name, what in ((CITADEL, "Stampede"), (HALF_A_CORE, "Stampede on half a core")):
        if ours := select(records, ca=name):
            yield _none(f"{what}: unserved sidecars", sum(run["failed"] for run in ours))
            yield _none(f"{what}: CANCELLED calls", sum(run["errors"].get("Canceled", 0) for run in ours))
    yield from _ratio("Stampede: times sooner than istiod", records, "seconds", ISTIOD, CITADEL, ".2f", least=1.5)
    yield from _ratio("Stampede: share of istiod's memory", records, "peak_mib", CITADEL, ISTIOD, ".0%", most=0.6)
    what = "Stampede on half a core: share of the rate without a limit"
    yield from _ratio(what, records, "per_second", HALF_A_CORE, CITADEL, ".0%", least=0.4)


def _storm(records):
    yield from _ratio("Storm: share of the floor's time", records, "seconds", CITADEL, FLOOR, ".0%", most=1.1)
    yield from _ratio("Storm: times sooner than istiod", records, "seconds", ISTIOD, CITADEL, ".2f", least=1)
    yield from _ratio("Storm: share of istiod's memory", records, "peak_mib", CITADEL, ISTIOD, ".0%", most=1)
    what = "Storm: peak memory after a second, as a share of the first's"
    yield from _ratio(what, records, "peak_mib", SECOND_STORM, CITADEL, ".0%", most=1.1)


def _overload(records):
    for signer in SIGNERS:
        if not (runs := select(records, signer=signer)):
            continue
        kept, offered = ([run[name] / run["peak"] for run in runs] for name in ("per_second", "offered"))
        measured = f"{_spread(kept, '.0%')} at {median(offered):.1f} times"
        met = median(kept) >= 0.8 and median(offered) >= 9 and not any(run["failed"] for run in runs)
        yield Verdict(f"Ten times the load: share of the peak rate, {signer}", "80% or more", measured, met)
    yield _none("Ten times the load: failed health checks", sum(run["health_failed"] for run in records))


def _fairness(records):
    (run,) = records
    yield _none("A quiet caller beside a loud one: unserved calls", run["failed"])
    measured = f"{run['p99_ms']:.0f}" if run["beside"] else "not comparable: the loud caller ended first"
    met = run["beside"] and run["p99_ms"] < 1000
    yield Verdict("A quiet caller beside a loud one: p99, ms", "under 1000", measured, met)


def _none(what, count):
    return Verdict(what, "0", str(count), not count)


def _ratio(what, records, figure, over, under, form, *, least=None, most=None):
    """One CA's figure over another's. It means something only if both did all the work."""
    pairs = list(zip(select(records, ca=over), select(records, ca=under), strict=False))
    target = f"{least:{form}} or more" if most is None else f"{most:{form}} or less"
    if failed := sum(run["failed"] for pair in pairs for run in pair):
        yield Verdict(what, target, f"not comparable: {failed:,} requests failed", False)
    elif ratios := [first[figure] / second[figure] for first, second in pairs]:
        met = median(ratios) >= least if most is None else median(ratios) <= most
        yield Verdict(what, target, _spread(ratios, form), met)


def _spread(values, form):
    middle = format(median(values), form)
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle
