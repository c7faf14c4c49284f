"""The trust state as the data of `citadel root status --output json`, whose field names are stable."""

from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from cryptography import x509

from citadel.pki.certificates import fingerprint
from citadel.pki.keys import describe_key, key_id
from citadel.trust import status
from citadel.trust.state import State
from citadel.trust.targets import renewal_time


def status_json(state: State, steps: Iterable[status.Step], now: datetime) -> dict[str, Any]:
    """Returns what the state alone can say. `steps` is its forecast."""
    return {
        "id": state.id,
        "generation": state.generation,
        "trust_domain": state.policy.trust_domain,
        "phase": status.phase(state, now),
        "signer": certificate_json(state.newest.config.authority.signer),
        "wanted": certificate_json(state.wanted.authority.signer),
        "renews_at": renewal_time(state.wanted, state.policy),
        "can_abort": state.previous is not None,
        "done": [asdict(event) for event in state.history],
        "to_come": [asdict(step) for step in steps],
        "waiting_for": [asdict(blocker) for blocker in status.blockers(state, now)],
        "certificates": [{"role": role, **certificate_json(each)} for role, each in status.certificates(state)],
        "epochs": [
            {
                "number": epoch.number,
                "signer": fingerprint(epoch.config.authority.signer),
                "cross_signed": epoch.config.cross is not None,
                "bundle": [fingerprint(root) for root in epoch.config.bundle],
                "horizon": epoch.horizon,
                "held": epoch.held,
            }
            for epoch in state.live(now)
        ],
    }


def certificate_json(certificate: x509.Certificate) -> dict[str, Any]:
    return {
        "subject": certificate.subject.rfc4514_string(),
        "key": describe_key(certificate.public_key()),
        "key_id": key_id(certificate.public_key()),
        "fingerprint": fingerprint(certificate),
        "not_after": certificate.not_valid_after_utc,
    }
