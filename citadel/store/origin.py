"""Where a replica looks when it finds no state."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import structlog

from citadel.store.base import Files
from citadel.store.inputs import load_extra_roots, load_material
from citadel.trust.adoption import Published, adopted_state, generated_state
from citadel.trust.state import Policy, State

log = structlog.get_logger()


@dataclass(frozen=True)
class Origin:
    published: Callable[[], Awaitable[Published]]
    left_by_istiod: Sequence[Files] = ()
    cacerts: Files | None = None
    passphrase_file: Path | None = None
    extra_roots: Path | None = None
    new_root: bool = False

    async def first_state(self, policy: Policy, now: datetime) -> State:
        """Every failure to look is an error: "could not tell" must never become "there is no mesh"."""
        published = {} if self.new_root else await self.published()
        extra_roots = load_extra_roots(self.extra_roots)
        files = self.cacerts
        if not files and not self.new_root:
            files = next(iter([location for location in self.left_by_istiod if await location.read()]), None)
        if not files:
            state = await asyncio.to_thread(generated_state, policy, extra_roots, published, now)
            log.warning("there is no trust state, so this is taken for a new mesh and gets a new root")
            return state
        material = await load_material(files, self.passphrase_file, policy.trust_domain, now)
        state = adopted_state(policy, material, extra_roots, published, now)
        log.info("adopting CA files", source=str(files), warnings=[*material.damage, *material.warnings])
        return state
