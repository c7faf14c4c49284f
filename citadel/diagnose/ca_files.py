"""`citadel check`: whether CA files can sign, and what they would do to a running CA. No I/O, and no signature."""

from dataclasses import dataclass
from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.certificates import name_of
from citadel.pki.material import Material
from citadel.pki.names import constrains
from citadel.pki.paths import check_dates
from citadel.trust.admission import certificate_problems, trusted_roots
from citadel.trust.adoption import adopted_state
from citadel.trust.revocation.supplied import crl_cautions, crl_problems
from citadel.trust.state import JOIN_KEY_BYTES, JoinKey, SharedSettings, State
from citadel.trust.targets import supplied_target, want


@dataclass(frozen=True, slots=True)
class CheckResult:
    """What would come of files that can sign."""

    warnings: list[str]
    after: State | None
    """The running CA's state with the files wanted, if there is a running CA."""


def examine(material: Material, policy: SharedSettings, before: State | None, now: datetime) -> CheckResult:
    """Raises `CitadelError` with the reason if the files cannot sign."""
    authority = material.authority
    if authority.is_root and now >= authority.expiry:
        raise CitadelError(
            f"{name_of(authority.root)} expired at {format_time(authority.expiry)}: replace it, or let "
            "`citadel serve` adopt it, which renews it with its own key"
        )
    check_dates(authority.path, now)
    alone = adopted_state(
        policy, material, (), JoinKey(JOIN_KEY_BYTES), {}, now, trusted_roots(before) if before else ()
    )
    warnings = [*material.damage, *material.warnings, *certificate_problems(alone, now)]
    for ca in authority.path if not policy.server_names else ():
        if constrains(ca, x509.DNSName) or constrains(ca, x509.IPAddress):
            warnings.append(f"{name_of(ca)} constrains host names: give --hostname to have the CA's own checked")
    after = None
    if before:
        if authority.digest in before.inputs.applied_digests and authority != before.target.authority:
            warnings.append("these files have been at --cacerts before, so only `citadel root rotate --to` takes them")
        after = want(before, supplied_target(before, material), material.key, material.crls, now, "Check")
    if material.crls:
        warnings += [*crl_problems(after or alone, now), *crl_cautions(after or alone)]
    return CheckResult(list(dict.fromkeys(warnings)), after)
