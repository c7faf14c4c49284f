"""One log line for each decision. No token or key is ever passed in here."""

from citadel.auth.caller import Grant
from citadel.ca.issuance import Issued
from citadel.durations import format_time
from citadel.errors import Refusal, Unavailable
from citadel.logs import audit_logger, log_problem

log = audit_logger()
_MAX_TEXT = 1000


def check_audit_log() -> None:
    if problem := log_problem():
        raise Unavailable("audit_unavailable", problem, "check what reads the CA's standard error, and its disk")


def audit_issued(request_id: str, issued: Issued) -> None:
    """Raises `Unavailable` if the log cannot take the line. The certificate must then be thrown away."""
    check_audit_log()
    fields = _about(issued.grant)
    if issued.csr.uris not in ((), (fields["identity"],)):
        fields["csr_named"] = " ".join(issued.csr.uris)[:_MAX_TEXT]
    log.info(
        "issued",
        request_id=request_id,
        peer=issued.peer,
        serial=f"{issued.leaf.serial_number:x}",
        not_after=format_time(issued.leaf.not_valid_after_utc),
        epoch=issued.epoch.number,
        signer=issued.epoch.config.authority.key_id,
        **fields,
    )


def audit_refused(request_id: str, peer: str, refusal: Refusal, grant: Grant | None) -> None:
    log.warning(
        "refused",
        request_id=request_id,
        peer=peer,
        reason=refusal.reason,
        detail=refusal.detail[:_MAX_TEXT],
        fix=refusal.fix[:_MAX_TEXT],
        **(_about(grant) if grant else {}),
    )


def _about(grant: Grant) -> dict[str, str]:
    return {
        "identity": str(grant.identity),
        "caller": str(grant.caller),
        "method": grant.method,
        "cluster": grant.cluster,
        "pod": grant.pod,
        "node": grant.node,
    }
