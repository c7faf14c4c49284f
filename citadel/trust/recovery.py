"""Getting a state back: from a backup, or from a replica's copy when the stored one is lost or has diverged."""

from dataclasses import replace
from datetime import datetime

from citadel.pki.pem import read_certificates
from citadel.trust.actions import with_lost_actions
from citadel.trust.adoption import Published
from citadel.trust.denials import has_moved_past, with_lost_denials
from citadel.trust.holds import hold_all
from citadel.trust.join_tokens import with_lost_endings
from citadel.trust.planner import without_unused_keys
from citadel.trust.revocation.entries import with_lost_revocations, withdrawn
from citadel.trust.revocation.supplied import with_crls_rejudged
from citadel.trust.state import Epoch, SigningConfig, State


def recovered_state(known: State, stored: State | None, now: datetime) -> State | None:
    """Returns what a replica that knows `known` must write back, or None if the store has lost nothing."""
    if stored is None or stored.progress < known.progress:
        recovered = hold_all(known, now, "The stored state was lost, and a replica wrote it back")
        if stored:
            recovered = with_lost_revocations(with_lost_denials(recovered, stored, now), stored, now)
            recovered = with_lost_actions(with_lost_endings(recovered, stored, now), stored)
    else:
        recovered = stored if has_moved_past(stored, known) else with_lost_denials(stored, known, now)
        recovered = with_lost_endings(with_lost_revocations(recovered, known, now), known, now)
        if recovered is stored:
            return None
        recovered = with_lost_actions(recovered, known)
    generation = max(known.generation, stored.generation if stored else 0) + 1
    return replace(recovered, generation=generation, bundle_mark=None)


def restored_state(backup: State, published: Published, now: datetime) -> State:
    """Returns the state to store for a backup, with its epochs held."""
    state = backup = with_crls_rejudged(backup, now)
    theirs = {root for location, data in published.items() for root in read_certificates(location, data)}
    wanted = SigningConfig(backup.wanted.authority, extra_roots=backup.extra_roots)
    if wanted.authority.root in theirs and theirs <= set(wanted.bundle):
        # Any rotation in the backup has since ended. Taking it up again would bring a retired root back into trust.
        def needed(epoch: Epoch) -> bool:
            return set(epoch.config.own_roots) <= theirs

        epochs = tuple(filter(needed, backup.epochs))
        if not needed(backup.newest):
            epochs = (*epochs, Epoch(backup.newest.number + 1, wanted, opened=now, horizon=now))
        state = without_unused_keys(replace(backup, epochs=epochs))
    # Published objects never go back a generation, and the lost state had gone on by an unknown number of writes.
    generation = max(backup.generation + 1, int(now.timestamp() * 1000))
    # Signers that the backup does not know of may have leaves in use, and its CRLs would have those refused.
    state = hold_all(withdrawn(state, now), now, "Restored from a backup")
    return replace(state, generation=generation, restored=generation, bundle_mark=None)
