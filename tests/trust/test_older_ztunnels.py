"""The warning to restart older ztunnels comes exactly when the CA's own TLS chain will leave the old root."""

from dataclasses import replace

import pytest

from citadel.ca.signer import sign_server
from citadel.report import status
from citadel.trust import holds
from tests.testbed.authorities import cross_certificate, openssl_accepts, pem
from tests.trust.world import DAY, HOUR, Mount


def restart_warnings(world):
    return [warning for warning in status.warnings(world.state, world.now) if "older ztunnels" in warning]


def start(world, signer, *, node_proxies=True):
    world.policy = replace(world.policy, node_proxies=node_proxies)
    world.start(cacerts=Mount(signer.files()))
    world.change(holds.release)


def between_offline_roots(world):
    return world.intermediate("old"), world.intermediate("new"), None


def with_a_supplied_cross_certificate(world):
    old, new = world.ca("old root"), world.ca("new root")
    return world.ca("old", old), world.ca("new", new), cross_certificate(new, old, now=world.now)


def under_one_root(world):
    root = world.ca("root")
    return world.ca("old", root), world.ca("new", root), None


def from_a_root_whose_key_is_here(world):
    return world.ca("old"), world.intermediate("new"), None


def from_a_root_that_may_sign_no_ca(world):
    return world.ca("old", path_length=0), world.intermediate("new"), None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rotation", "bridged"),
    [
        (between_offline_roots, False),
        (with_a_supplied_cross_certificate, False),
        (from_a_root_that_may_sign_no_ca, False),
        (under_one_root, True),
        (from_a_root_whose_key_is_here, True),
    ],
)
def test_the_plan_asks_for_a_restart_only_if_the_old_root_will_not_verify_the_ca(world, rotation, bridged):
    old, new, cross = rotation(world)
    start(world, old)
    assert restart_warnings(world) == []
    world.rotate(new, cross=cross)
    planned = restart_warnings(world)
    assert ["after both roots are published" in warning for warning in planned] == ([] if bridged else [True])

    world.sync()
    for _ in range(3):
        world.wait(DAY + HOUR)
    own = sign_server(world.state, "own", ["citadel.test"], HOUR, world.now)
    assert (world.state.rotating, restart_warnings(world)) == (False, [])
    assert openssl_accepts(own.chain_pem, pem(old.path[-1]), world.now) == bridged


def test_a_mesh_without_node_proxies_is_not_told_of_ztunnels(world):
    start(world, world.intermediate("old"), node_proxies=False)
    world.rotate(world.intermediate("new"))
    assert (world.state.rotating, restart_warnings(world)) == (True, [])
