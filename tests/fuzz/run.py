"""python -m tests.fuzz.run SECONDS [TARGET]. An input that breaks a parser goes to findings/, where it is a test."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["citadel"]):
    from citadel.errors import CitadelError
    from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent / "findings"


def fuzz(seconds, name):
    target, samples = TARGETS[name]

    def one_input(data):
        with suppress(CitadelError):
            target(data)

    FINDINGS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, sample in enumerate(samples):
            Path(corpus, str(number)).write_bytes(sample)
        options = [f"-max_total_time={seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={FINDINGS}/{name}.", *options], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        fuzz(*sys.argv[1:])
    # libFuzzer ends its process, so each target gets one.
    failed = [name for name in TARGETS if subprocess.call([sys.executable, "-m", __spec__.name, sys.argv[1], name])]
    sys.exit(f"findings in {', '.join(failed)}" if failed else 0)
