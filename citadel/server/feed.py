"""The update that agents are given, serialised once for all of them."""

from datetime import datetime, timedelta
from math import ceil

from cryptography.hazmat.primitives.serialization import Encoding

from citadel._proto.trust_pb2 import TrustUpdate
from citadel.pki.bundles import Bundle, bundle_bytes
from citadel.trust.own_bundle import jwt_keys_of
from citadel.trust.partners import trusted_bundles
from citadel.trust.revocation.coverage import crls_for_agents
from citadel.trust.state import State

# Epochs and revocations end with time, so the update is made again this often even if the state stays the same.
_REBUILD_AFTER = timedelta(seconds=1)


class Feed:
    """Keeps the update of the latest state that it was asked about."""

    def __init__(self, max_staleness: timedelta) -> None:
        self._max_staleness = max_staleness
        self._made_from: tuple[State, datetime] | None = None
        self._content = self._message = b""
        self.changes = 0
        """Rises when agents have something new to learn, which most writes of the state are not."""

    def update_of(self, state: State, now: datetime) -> bytes:
        last = self._made_from
        if last is None or last[0] is not state or abs(now - last[1]) >= _REBUILD_AFTER:
            update = _content(state, self._max_staleness, now)
            content = update.SerializeToString(deterministic=True)
            self.changes += content != self._content
            update.generation = state.generation
            self._made_from, self._content, self._message = (state, now), content, update.SerializeToString()
        return self._message


def _content(state: State, max_staleness: timedelta, now: datetime) -> TrustUpdate:
    config, handout = state.newest.config, crls_for_agents(state, now)
    signers = dict.fromkeys(epoch.config.authority.signer for epoch in state.live(now))
    return TrustUpdate(
        state_id=state.id,
        roots=[root.public_bytes(Encoding.DER) for root in config.bundle],
        serving_root=config.authority.root.public_bytes(Encoding.DER),
        signers=[signer.public_bytes(Encoding.DER) for signer in signers],
        crls=[crl.public_bytes(Encoding.DER) for crl in handout.crls],
        leaf_only=handout.leaf_only,
        crls_until=ceil(handout.until.timestamp()) if handout.until else 0,
        margin_seconds=ceil(state.policy.margin.total_seconds()),
        max_staleness_seconds=ceil(max_staleness.total_seconds()),
        jwt_keys=bundle_bytes(Bundle(jwt_keys=jwt_keys_of(state))) if state.federation.jwt_keys else b"",
        # The sequence number and the hint are left out, so that only a change of keys is news.
        partners={domain: bundle_bytes(Bundle(b.roots, b.jwt_keys)) for domain, b in trusted_bundles(state).items()},
    )
