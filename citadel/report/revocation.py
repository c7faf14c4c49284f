"""What operators are told about a revocation: who learns of it, and who does not."""

from datetime import datetime
from typing import Any

from citadel.durations import format_time
from citadel.pki.certificates import name_of
from citadel.pki.crl import crl_name
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.entries import (
    dropped_signers,
    key_of,
    revoked_leaves,
    revoked_until,
    unshared_roots,
)
from citadel.trust.state import State
from citadel.trust.stolen import unrevoked

NOT_PUBLISHED = "`citadel serve` runs without --publish-revocations"


def stock_obstacles(state: State, now: datetime) -> list[str]:
    """Returns why Istio's sidecars and ztunnels would get no CRL of Citadel's."""
    return [*([] if state.policy.publish_revocations else [NOT_PUBLISHED]), *Coverage(state, now).obstacles(stock=True)]


def reach(state: State, now: datetime) -> list[str]:
    """Returns, as sentences, who would refuse a revoked certificate in this state, who would not, and at what cost."""
    coverage, lines = Coverage(state, now), []
    agents, stock = coverage.obstacles(stock=False), stock_obstacles(state, now)
    if agents:
        lines.append(f"Citadel's agents will NOT refuse them: {'; '.join(agents)}.")
    else:
        lines.append("Envoy behind Citadel's agent will refuse them within 5 seconds, if the agent reaches the CA.")
    if stock:
        lines.append(f"Istio's sidecars and ztunnels will NOT refuse them: {'; '.join(stock)}.")
    else:
        lines += [
            "Istio's sidecars, and ztunnels from 1.29 with peerCaCrl, will refuse them once the kubelet has updated "
            "their CRL file, which can take a minute or two.",
            "While CRLs are published, a sidecar's verified TLS to servers outside the mesh FAILS, unless that proxy "
            "has PILOT_ENABLE_CA_CRL=false.",
        ]
    lines.append("Istio's gateways and waypoints, and ztunnels without peerCaCrl, never learn of it.")
    lines.append("Open connections stay open, except in ztunnel from 1.31: restart the servers that matter.")
    if agents and stock:
        return lines
    lines += _after_emergency(state, now, stock=not stock)
    if coverage.siblings:
        others = ", ".join(map(crl_name, coverage.siblings))
        lines.append(f"Of other signers, the set holds {others}. Workloads of any further CA will be REFUSED.")
    elif set(unshared_roots(state)) - {*state.rotation.generated, _generated(state)}:
        lines.append("Citadel is declared the sole issuer: workloads of any other CA under its roots will be REFUSED.")
    if not stock and coverage.supplied_until():
        lines.append("Keep the supplied CRLs fresh: if one expires while the CA is away, sidecars refuse every peer.")
    return lines


def hands_out_crls(state: State, now: datetime) -> bool:
    """Whether proxies get a set while anything is revoked. It has no CRL from a dropped signer, whose leaves fail."""
    return bool(state.revocation.own) and not Coverage(state, now).obstacles(stock=False)


def _after_emergency(state: State, now: datetime, *, stock: bool) -> list[str]:
    dropped, lines = dropped_signers(state), []
    if dropped and state.rotation.split_until and now < state.rotation.split_until:
        lines.append("Workloads that have not renewed or restarted since the emergency will be REFUSED too.")
    if stock:  # ztunnel passes a CA that has no CRL.
        lines += [
            f"ztunnels will NOT refuse the leaves of the stolen {name_of(each)} until a supplied CRL lists it."
            for each in unrevoked(state, now)
            if each in dropped
        ]
    return lines


def count_revoked(state: State, now: datetime) -> int:
    return len({leaf.serial for leaf in revoked_leaves(state) if now < leaf.expires})


def revocations_json(state: State, now: datetime) -> dict[str, Any] | None:
    """Returns the data of `revocations` in `citadel root status --output json`."""
    if not state.revocation.own:
        return None
    coverage = Coverage(state, now)
    return {
        "certificates": count_revoked(state, now),
        "until": revoked_until(state),
        "reaches_agents": bool(coverage.handout(stock=False).crls),
        "reaches_stock_proxies": state.policy.publish_revocations and bool(coverage.handout(stock=True).crls),
        "searching_for": [*map(key_of, state.revocation.names)],
    }


def revocation_summary(state: State, now: datetime) -> str:
    """Returns the line of `citadel root status`, which is empty in ordinary times."""
    report = revocations_json(state, now)
    if not report:
        return ""
    reached = [who for who in ("agents", "stock proxies") if report[f"reaches_{who.replace(' ', '_')}"]]
    where = f"go to {' and '.join(reached)} until {format_time(report['until'])}" if reached else "go to no proxy"
    searching = "".join(f" The ledger is still searched for the {name}." for name in report["searching_for"])
    return f"Revoked certificates: {report['certificates']}. Citadel's CRLs {where}.{searching}"


def _generated(state: State) -> str:
    return state.target.authority.key_id if state.target.generated else ""
