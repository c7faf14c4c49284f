"""What operators are told of what a rotation, or a request for a signer, will cost."""

from collections.abc import Iterator
from datetime import datetime

from citadel.durations import format_time
from citadel.pki.certificates import name_of
from citadel.report.revocation import hands_out_crls
from citadel.trust.requests import shares_a_subject, subject_of
from citadel.trust.state import KeyRequest, State, Target, Unstarted

_EMERGENCY = """\
This is an emergency rotation. It breaks connections, and cannot be aborted.
- Every other key is deleted and can never be used again, and every join token stops working.
- Stock clients go on trusting the old root until they renew or restart. Until all have, the mesh is split:
  those with old certificates and those with new ones refuse each other.
- To end that soon, restart in this order: istiod, ztunnel, gateways, workloads.
- VMs must join again, with the new root and a new token.
- A stolen intermediate stays valid under its root. It needs a new root, or a CRL from the old one.
"""
_EMERGENCY_UNDER_ONE_ROOT = """\
This is an emergency rotation. It cannot be aborted.
- Every join token stops working, and every other key is deleted for good as soon as the new intermediate is here.
- VMs must join again, with a new token.
- {effect}
- If the root is another, the mesh is split until every workload restarts.
- The stolen intermediate stays valid until the CA above revokes it. Its serial is below.
"""
_NOTHING_BREAKS = "Under the same root, no connection breaks."
_CRLS_BREAK = (
    "Citadel's CRLs are handed out, and will stay out until the stolen intermediate expires. Proxies that have them "
    "REFUSE every workload until it has renewed or restarted. To put that off, first run `citadel revoke --withdraw`."
)


def about_emergency(before: State, after: State, now: datetime) -> str:
    keeps_root = after.target.authority.root in before.newest.config.bundle and not after.target.authority.is_root
    effect = _CRLS_BREAK if hands_out_crls(after, now) else _NOTHING_BREAKS
    text = _EMERGENCY_UNDER_ONE_ROOT.format(effect=effect) if keeps_root else _EMERGENCY
    if after.policy.upstream and not after.renewal.job:
        text += (
            f"- Replicas move back under {after.policy.upstream} as soon as it answers, and proxies then accept a "
            "stolen intermediate of it again. To stay away, first take --upstream off them.\n"
        )
    if before.federation.jwt_keys:
        text += "- Every JWT key is dropped at once. A verifier accepts their tokens until it fetches the keys again.\n"
    if before.renewal.request and before.renewal.request.key_id == after.target.authority.key_id:
        made = format_time(before.renewal.request.made)
        text += (
            f"- The new key has been stored since {made}. If it may be stolen too, use `citadel root csr --new-key`.\n"
        )
    return text


def about_departure(state: State, target: Target) -> str:
    if state.target.generated or not target.generated:
        return ""
    return (
        f"This leaves the root {name_of(state.target.authority.root)} for a new self-signed one.\n"
        "Whatever trusts only that root, such as other clusters or the company's systems, will refuse this mesh.\n"
        "To stay under it, get new CA files from its owner and run `citadel root rotate --to FILES`.\n\n"
    )


def request_warnings(before: State | Unstarted, request: KeyRequest, location: str) -> Iterator[str]:
    if before.renewal.request:
        yield f"the earlier request, for {subject_of(before.renewal.request)}, is dropped"
    if isinstance(before, Unstarted):
        yield f"there is no CA at {location} yet, so this will be its first signer; replicas wait for it"
    elif shares_a_subject(before, request.csr.subject):
        yield (
            "a signer in use has this subject, and ztunnel cannot tell the CRLs of two such signers apart: "
            "if you use CRLs, give each key its own subject"
        )
