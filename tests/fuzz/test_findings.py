from contextlib import suppress
from pathlib import Path

import pytest

from citadel.errors import CitadelError
from citadel.report.status import blockers
from citadel.trust.codec import decode
from tests.fuzz.targets import NOW, TARGETS

FINDINGS = Path(__file__).parent / "findings"


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_samples_and_survives_whatever_once_broke_it(name):
    target, samples = TARGETS[name]
    for sample in samples:
        target(sample)
    with pytest.raises(CitadelError):
        target(samples[0][:2])
    for finding in FINDINGS.glob(f"{name}.*"):
        with suppress(CitadelError):  # any other error is the fault that was found
            target(finding.read_bytes())


@pytest.mark.parametrize(
    ("finding", "cause"),
    [("unknown-signature-algorithm", "unknown kind of signature"), ("negative-serial", "negative serial number")],
)
def test_a_stored_signer_that_cannot_be_used_is_named_as_what_blocks(finding, cause):
    state = decode((FINDINGS / f"state.{finding}").read_bytes(), "the finding")
    assert any(cause in blocker.text for blocker in blockers(state, NOW))
