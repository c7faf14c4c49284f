from pathlib import Path

import pytest

from citadel.errors import CitadelError
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_samples_and_gives_a_message_for_whatever_once_broke_it(name):
    target, samples = TARGETS[name]
    for sample in samples:
        target(sample)
    findings = [path.read_bytes() for path in Path(__file__).parent.glob(f"findings/{name}.*")]
    for bad in (samples[0][:2], *findings):
        with pytest.raises(CitadelError):
            target(bad)
