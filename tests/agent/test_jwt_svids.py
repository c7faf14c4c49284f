"""The agent's cache of JWT-SVIDs, under a clock that the test moves and a CA that it breaks."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import jwt
import pytest

from citadel.agent import jwt_svids
from citadel.agent.client import NoJwtSvid
from citadel.agent.jwt_svids import MAX_KEPT, JwtSvids
from citadel.agent.update import TrustUpdate
from citadel.durations import utc_now
from citadel.errors import CitadelError
from tests.agent.scripted_ca import WEB, Root
from tests.agent.streaming_ca import update

HANG = object()


class Mesh:
    """Tokens last 300 seconds. `fault` is an error for the CA to raise, or HANG."""

    def __init__(self):
        self.root, self.now = Root(), utc_now()
        self.calls, self.fault, self.subject = 0, None, str(WEB)
        self.cache = JwtSvids(self._issue, lambda: self.now)
        self.use_key("first")

    def use_key(self, name):
        told = replace(TrustUpdate.parse(update(1, [self.root])), jwt_keys={name: self.root.key.public_key()})
        self.key_id, self.identity = name, replace(self.root.identity(), update=told)

    async def token(self, audience="vault", after=0):
        self.now += timedelta(seconds=after)
        async with asyncio.timeout(30):
            return await self.cache.token(self.identity, (audience,))

    async def _issue(self, identity, audiences):
        self.calls += 1
        await asyncio.sleep(60 if self.fault is HANG else 0)
        if self.fault:
            raise self.fault
        claims = {"sub": self.subject, "aud": audiences, "exp": self.now + timedelta(seconds=300)}
        return jwt.encode(claims, self.root.key, "ES256", {"kid": self.key_id})


@pytest.fixture
def mesh():
    return Mesh()


async def test_a_token_is_asked_for_once_and_kept_for_half_of_its_life(mesh):
    (first,) = set(await asyncio.gather(*(mesh.token() for _ in range(20))))
    assert (await mesh.token(after=148), mesh.calls) == (first, 1)
    assert await mesh.token("another") != first
    assert await mesh.token(after=3) != first


@pytest.mark.parametrize("fault", [CitadelError("the CA is away"), HANG])
async def test_a_token_is_given_to_its_end_while_the_ca_is_away_and_the_ca_is_asked_seldom(mesh, monkeypatch, fault):
    monkeypatch.setattr(jwt_svids, "RENEWAL_SECONDS", 0.01)
    first, mesh.fault = await mesh.token(), fault
    assert {await mesh.token(after=seconds) for seconds in (200, 1, 1, 96)} == {first}
    assert mesh.calls == 3
    mesh.fault = CitadelError("the CA is away")
    with pytest.raises(CitadelError, match="away"):
        await mesh.token(after=2)
    mesh.fault = None
    assert await mesh.token() != first


async def test_a_refusal_ends_the_use_of_every_token(mesh):
    await mesh.token()
    await mesh.token("another", after=200)
    mesh.fault = NoJwtSvid("denied")
    for audience in ("vault", "another"):
        with pytest.raises(NoJwtSvid):
            await mesh.token(audience)


async def test_a_token_goes_with_its_key(mesh):
    await mesh.token()
    mesh.use_key("after the emergency")
    assert jwt.get_unverified_header(await mesh.token())["kid"] == "after the emergency"


async def test_another_identitys_token_is_not_passed_on(mesh):
    mesh.subject = "spiffe://cluster.local/ns/bank/sa/vault"
    with pytest.raises(NoJwtSvid, match="but this agent serves"):
        await mesh.token()


async def test_the_oldest_token_makes_room(mesh):
    for number in (*range(MAX_KEPT + 1), 1):
        await mesh.token(str(number))
    assert mesh.calls == MAX_KEPT + 1
    await mesh.token("0")
    assert mesh.calls == MAX_KEPT + 2
