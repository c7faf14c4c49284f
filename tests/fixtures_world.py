import pytest

from tests.trust.world import World


@pytest.fixture
def make_world():
    worlds = []

    def make(**policy):
        worlds.append(World(**policy))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


@pytest.fixture
def world(make_world):
    return make_world()
