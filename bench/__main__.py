"""Measures Citadel beside the floor and, given its binary, istiod. docs/performance.md has the method.

Needs Linux, Go, `ip`, etcd and kube-apiserver. Everything runs in a network namespace that has only loopback.
Exits with 1 if a target is missed.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

from bench import experiments
from bench.chart import chart
from bench.generator import LoadFailed, build_generator
from bench.isolation import isolate
from bench.report import report
from bench.stage import open_stage
from bench.targets import verdicts

EXPERIMENTS = {
    "cost": lambda stage, options: experiments.cost(stage, options.rounds, options.requests),
    "storm": lambda stage, options: experiments.storm(stage, options.long_rounds),
    "stampede": lambda stage, options: experiments.stampede(stage),
    "overload": lambda stage, options: experiments.overload(stage, options.long_rounds, options.requests),
    "endurance": lambda stage, options: experiments.endurance(stage, options.endurance),
}


def parse_options():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--istiod", type=program, metavar="FILE", help="Istio's pilot-discovery; without it, istiod is left out")
    add("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS), help="the experiments to run")
    add("--out", type=Path, default=Path("build/bench"), metavar="DIR", help="for the results (%(default)s)")
    for flag, default, least, text in (
        ("--pods", 10_000, 1, "pods in the cluster, and sidecars in a storm"),
        ("--requests", 4_000, 400, "ztunnel requests in one steady run"),
        ("--rounds", 3, 1, "rounds of steady runs"),
        ("--long-rounds", 2, 1, "rounds of the storm and of overload"),
        ("--endurance", 1_000_000, 100, "requests in the long run"),
    ):
        add(flag, type=at_least(least), default=default, metavar="N", help=f"{text} (%(default)s)")
    return parser.parse_args()


def program(text):
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"give {least} or more")
        return int(text)

    return number


def allow_connections(count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + 1000:
        sys.exit(f"a storm needs {count + 1000} open files, and the limit is {most}: raise it, or lower --pods")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def main(options):
    allow_connections(options.pods)
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        generator = build_generator(Path(folder))  # first, as it may download Go modules
        isolate()
        with open_stage(Path(folder), generator, options.istiod, options.pods) as stage:
            for name in options.only:
                for record in EXPERIMENTS[name](stage, options):
                    results.setdefault(name, []).append(record)
                    (options.out / "runs.json").write_text(json.dumps(results, indent=1))
                    kind = [str(record[label]) for label in ("signer", "shape", "ca", "done") if label in record]
                    print(name, *kind, f"{record['per_second']:,.0f} a second", sep=", ", file=sys.stderr)
    (options.out / "report.md").write_text(report(results))
    (options.out / "chart.svg").write_text(chart(results))
    print(report(results))
    return all(verdict.met for verdict in verdicts(results))


if __name__ == "__main__":
    try:
        sys.exit(not main(parse_options()))
    except LoadFailed as error:
        sys.exit(str(error))
