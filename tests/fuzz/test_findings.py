from contextlib import suppress
from pathlib import Path

import pytest

from citadel.errors import CitadelError
from citadel.trust.document import decode
from citadel.trust.status import blockers
from tests.fuzz.targets import NOW, TARGETS

FINDINGS = Path(__file__).parent / "findings"


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_samples_and_gives_a_message_for_whatever_once_broke_it(name):
    target, samples = TARGETS[name]
    for sample in samples:
        target(sample)
    with pytest.raises(CitadelError):
        target(samples[0][:2])
    for finding in FINDINGS.glob(f"{name}.*"):
        with suppress(CitadelError):  # any other error is the fault that was found
            target(finding.read_bytes())


def test_a_stored_signer_with_an_unknown_kind_of_signature_is_named_as_what_blocks():
    state = decode((FINDINGS / "state.unknown-signature-algorithm").read_bytes(), "the finding")
    assert any("unknown kind of signature" in blocker.text for blocker in blockers(state, NOW))
