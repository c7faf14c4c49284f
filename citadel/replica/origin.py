"""Where a replica's first state comes from: CA files, a signed request, or a generated root."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import structlog

from citadel.ca.signer import new_join_key
from citadel.errors import CitadelError, Unavailable
from citadel.replica.inputs import Prove, load_extra_roots, load_material
from citadel.store.base import Files
from citadel.tasks import off_loop
from citadel.trust.adoption import Published, adopted_state, check_no_mesh, generated_state, requested_state
from citadel.trust.needs import Need, Signed
from citadel.trust.renewal import answer_is_usable, failed
from citadel.trust.requests import signed_material
from citadel.trust.state import SharedSettings, State, Unstarted
from citadel.trust.targets import first_root

log = structlog.get_logger()


@dataclass(frozen=True)
class Origin:
    """Where a replica's CA files are, and where it looks for signs of a mesh when it finds no state."""

    published: Callable[[], Awaitable[Published]]
    left_by_istiod: Sequence[Files] = ()
    cacerts: Files | None = None
    passphrase_file: Path | None = None
    extra_roots: Path | None = None
    new_root: bool = False
    crls: Path | None = None

    async def first_state(
        self,
        policy: SharedSettings,
        unstarted: Unstarted | None,
        meet: Callable[[Need], Signed],
        prove: Prove,
        now: datetime,
    ) -> State | Unstarted:
        """Returns the first state, or what to store while its signer is awaited.

        A failure to look is an error, and never means "there is no mesh".
        """
        published = {} if self.new_root else await self.published()
        extra_roots = await off_loop(self.extra_roots, partial(load_extra_roots, self.extra_roots))
        files, join_key = self.cacerts, new_join_key()
        if not files and not self.new_root:
            files = next(iter([location for location in self.left_by_istiod if await location.read()]), None)
        if files:
            material = await load_material(files, self.passphrase_file, policy.trust_domain, now)
            await asyncio.to_thread(prove, material, now)
            state = adopted_state(policy, material, extra_roots, join_key, published, now)
            log.info("adopting CA files", source=str(files), warnings=[*material.damage, *material.warnings])
            # The mesh's present CA comes first. A requested signer then follows it by an ordinary rotation.
            return state.having(unstarted.renewal) if unstarted else state
        if unstarted is None:
            check_no_mesh(published)
            root = await asyncio.to_thread(meet, first_root(policy, now))
            state = generated_state(policy, root, extra_roots, join_key, now)
            log.warning("there is no trust state, so this is taken for a new mesh and gets a new root")
            return state
        if not answer_is_usable(unstarted, now):
            return unstarted
        try:
            await asyncio.to_thread(prove, signed_material(unstarted), now)
            return requested_state(policy, unstarted, extra_roots, join_key, published, now)
        except CitadelError as error:
            if unstarted.renewal.job is None or isinstance(error, Unavailable):
                raise
            return failed(unstarted, f"its answer is refused: {error}", policy, now, final=True)
