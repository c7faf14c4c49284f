"""The drill: things are stolen and shut out by the runbook, and must stay out through a bad week.

One round runs with the other tests, shared out among the kinds of signer. `make soak` runs whole rounds under each.
"""

import os
import random
import time

import pytest

from tests.testbed.drill import Drill, FromFiles, FromVault, Generated, InHsm

ROUNDS = int(os.environ.get("CITADEL_TEST_SOAK_ROUNDS", "1"))
SIGNERS = {
    "generated": lambda folder, request: Generated(),
    "files": lambda folder, request: FromFiles(folder),
    "vault": lambda folder, request: FromVault(folder, request.getfixturevalue("vault")),
    "hsm": lambda folder, request: InHsm(folder),
}
EVENTS = "kill_a_replica", "cut_a_replica_off", "restart_an_agent", "lose_the_upstream", "rotate_the_root"


@pytest.mark.parametrize("kind", SIGNERS)
def test_what_the_runbook_has_shut_out_never_works_again(kind, tmp_path, request):
    draw, began = random.Random(kind), time.monotonic()
    with Drill(tmp_path, SIGNERS[kind](tmp_path, request)) as drill:
        drill.open()
        for _ in range(ROUNDS):
            for theft in drill.lose_a_workloads_key, drill.lose_a_backup:
                theft()
                week = [*draw.sample(EVENTS, 1 if ROUNDS == 1 else 2), "lose_the_state"]
                for event in draw.sample(week, len(week)):
                    getattr(drill, event)(draw)
                    drill.done[event] += 1
                    drill.try_everything()
                assert drill.breaches == []
    print(
        f"\n{kind}: {ROUNDS} rounds in {time.monotonic() - began:.0f} s, {drill.traffic.successes} handshakes, "
        f"{len(drill.outages)} failed in emergencies; {dict(drill.done)}"
    )
    assert (drill.breaches, drill.traffic.failures) == ([], [])
    assert drill.traffic.successes > 10 * ROUNDS < drill.done["attempt"]
