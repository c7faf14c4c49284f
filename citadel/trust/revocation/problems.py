"""Why a certificate that is revoked may still be accepted."""

from datetime import datetime

from citadel.pki.certificates import name_of
from citadel.pki.crl import revoked
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.entries import MAX_REVOKED, TOO_MANY, dropped_signers, revoked_until
from citadel.trust.revocation.planner import unlisted
from citadel.trust.revocation.supplied import crls_in_force
from citadel.trust.state import State
from citadel.trust.stolen import unrevoked


def revocation_problems(state: State, now: datetime) -> list[str]:
    """Returns why a certificate that is revoked may still be accepted by a proxy that was meant to refuse it."""
    record, until = state.revocation.own, revoked_until(state)
    if not until or until <= now:
        return []
    if not record:
        # Once the CA above lists a stolen intermediate, nothing else warns that the list has reached no proxy.
        return [] if unrevoked(state, now) else stolen_signer_advice(state, now)
    coverage, found = Coverage(state, now), [record.problem] if record.problem else []
    for who, stock in (("agents", False), ("stock proxies", True))[: 1 + state.policy.publish_revocations]:
        if reasons := coverage.obstacles(stock=stock):
            found.append(f"{who} get none of Citadel's CRLs, and accept what it revoked: {'; '.join(reasons)}")
        elif not unlisted(state, now) and (reasons := coverage.unsigned(stock=stock)):
            found.append(f"{who} get none of Citadel's CRLs, as they would refuse good peers: {'; '.join(reasons)}")
    if record.overflowed:
        found.append(f"the ledger has more certificates to revoke than the limit of {MAX_REVOKED}: {TOO_MANY}")
    return found


def stolen_signer_advice(state: State, now: datetime) -> list[str]:
    """After an emergency under a corporate root, says how to make proxies refuse the old intermediate."""
    listed = [path[0] for path in state.rotation.stolen if revoked(crls_in_force(state), path)]
    stolen = [each for each in dropped_signers(state) if now < each.not_valid_after_utc and each not in listed]
    if not stolen or state.revocation.own:
        return []
    return [
        f"Citadel hands out no CRL against {name_of(stolen[0])}: to have proxies refuse its leaves, run "
        "`citadel revoke --resume`"
    ]
