"""Intermediates that were dropped in an emergency. Proxies accept their leaves until the CA above revokes them."""

from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.pki.certificates import name_of, same_authority
from citadel.pki.crl import revoked
from citadel.pki.paths import Certificates
from citadel.trust.state import State

MAX_STOLEN = 32


def intermediates_in(state: State, now: datetime) -> list[Certificates]:
    """Returns the path of each unexpired intermediate whose key the state holds."""
    answered = [state.renewal.request.signed] if state.renewal.request and state.renewal.request.signed else []
    paths = (each.path for each in (*state.rotation.authorities, *answered) if not each.is_root and now < each.expiry)
    return list(dict.fromkeys(paths))


def stolen_after(state: State, now: datetime) -> tuple[Certificates, ...]:
    """Returns the intermediates that an emergency gives up. One whose root goes too counts, as the mesh may return."""
    return tuple(dict.fromkeys((*state.rotation.stolen, *intermediates_in(state, now))))[-MAX_STOLEN:]


def unrevoked(state: State, now: datetime) -> list[x509.Certificate]:
    return [
        path[0]
        for path in state.rotation.stolen
        if now < path[0].not_valid_after_utc
        and _leads_to(path, state.newest.config.bundle)
        and not revoked(state.revocation.supplied, path)
    ]


def to_revoke(certificate: x509.Certificate) -> str:
    return (
        f"have {certificate.issuer.rfc4514_string()!r} revoke serial {serial_of(certificate)} "
        f"({name_of(certificate)}), which is valid until {format_time(certificate.not_valid_after_utc)}"
    )


def serial_of(certificate: x509.Certificate) -> str:
    """Writes the serial in colon-separated octets, as Vault takes it and OpenSSL shows it."""
    number = abs(certificate.serial_number)
    return number.to_bytes((number.bit_length() + 7) // 8 or 1).hex(":")


def _leads_to(path: Certificates, bundle: Certificates) -> bool:
    return any(same_authority(path[-1], root) for root in bundle)
