"""Destroys the keys that an emergency gave up in an HSM, since a backup would otherwise sign with them again."""

import asyncio
from datetime import timedelta
from functools import partial

import structlog

from citadel.ca.signer import destroy_key
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.pki.keys import KeyRef
from citadel.replica.reconciler import Reconciler
from citadel.trust.stolen import with_key_destroyed

log = structlog.get_logger()
_LOOK_SECONDS, _RETRY_SECONDS = 1.0, 30.0
# The emergency may have been for an HSM that is lost for good.
_GIVEN_UP_AFTER = timedelta(days=30)


async def destroy_doomed_keys(reconciler: Reconciler) -> None:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        doomed = reconciler.snapshot.state.rotation.doomed if reconciler.snapshot else {}
        failed = False
        for uri, since in doomed.items():
            try:
                if utc_now() < since + _GIVEN_UP_AFTER:
                    await asyncio.to_thread(destroy_key, KeyRef(uri))
                    log.info("a stolen key is destroyed", key=uri)
                await reconciler.update(partial(with_key_destroyed, uri=uri))
            except CitadelError as error:
                log.error("cannot destroy a stolen key", key=uri, problem=str(error))
                failed = True
        await asyncio.sleep(_RETRY_SECONDS if failed else 0)
