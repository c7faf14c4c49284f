"""What a command says that it will do."""

import os

from citadel.cli.root_report import print_plan
from citadel.trust.emergency import after_emergency
from citadel.trust.state import JoinKey
from tests.trust.world import DAY


def emergency_plan(world, capsys):
    capsys.readouterr()
    print_plan(world.state, after_emergency(world.state, None, JoinKey(os.urandom(32)), world.now), world.now)
    return capsys.readouterr().out


def test_an_emergency_during_the_move_to_an_upstream_says_that_the_old_root_goes_at_once(world, capsys):
    world.start()
    world.add_upstream()
    world.replicas.clear()
    world.start()
    world.settle()
    assert world.state.rotating
    plan = emergency_plan(world, capsys)
    assert "connections BREAK" in plan
    assert "Epoch 3" not in plan, "the steps of the unfinished rotation will never be taken"

    for _ in range(3):
        world.wait(DAY), world.settle()
    assert not world.state.rotating
    plan = emergency_plan(world, capsys)
    assert ("as soon as" in plan, "BREAK" in plan) == (True, False)
