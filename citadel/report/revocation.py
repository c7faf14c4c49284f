"""What operators are told about a revocation: who learns of it, and who does not."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from citadel.durations import format_time
from citadel.pki.certificates import name_of
from citadel.pki.crl import crl_name
from citadel.report.lines import Line, when
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.entries import dropped_signers, key_of, revoked_leaves, revoked_until, unshared_roots
from citadel.trust.state import RevokedLeaf, RevokedName, State
from citadel.trust.stolen import unrevoked

NOT_PUBLISHED = "`citadel serve` runs without --publish-revocations"


def stock_obstacles(state: State, now: datetime) -> list[str]:
    """Returns why Istio's sidecars and ztunnels would get no CRL of Citadel's."""
    return [*([] if state.policy.publish_revocations else [NOT_PUBLISHED]), *Coverage(state, now).obstacles(stock=True)]


def about_serial(serial: int, holder: str | None, leaves: Sequence[RevokedLeaf], now: datetime) -> Iterator[Line]:
    """`holder` is the identity that the ledger has for it."""
    if holder:
        yield Line(f"The certificate {serial:x} of {holder} will be revoked.", "key")
    else:
        yield Line(
            f"No ledger entry has the serial {serial:x}, so check it. Every signer in use will list it in its CRL.",
            "key",
        )
    yield Line(f"It stays revoked until {when(max(leaf.expires for leaf in leaves), now)}.")
    yield Line("Nothing is denied, and a certificate that its holder has already renewed to stays valid.")


def about_name(
    state: State, name: RevokedName, found: Sequence[RevokedLeaf] | None, gaps: Iterable[object], *, denies: bool
) -> Iterator[Line]:
    """`found` is None if no ledger could be searched."""
    kind, value = name.kind, name.value
    for gap in gaps:
        yield Line(f"Some may be missed: {gap}. Find those in the audit log, and use --serial.", "warning")
    if found is None:
        yield Line(
            "So no certificate is revoked unless a replica has a ledger. Find them in the audit log, and use --serial."
        )
    elif found:
        yield Line(f"Valid certificates of the {kind} {value} that will be revoked: {len(found)}.", "key")
        yield Line(f"The last of them ends at {when(max(leaf.expires for leaf in found), name.began)}.")
    else:
        yield Line(
            f"The ledger has no valid certificate of the {kind} {value}: check the name with `citadel certs`.",
            "warning",
        )
    yield Line(
        "The ledger lags, so replicas go on looking for more for a while (--max-staleness, by default 10 minutes)."
    )
    if any(epoch.held for epoch in state.rotation.epochs):
        yield Line(
            "istiod or another CA may have signed under this root. What it signed is in no ledger, and needs --serial.",
            "warning",
        )
    if denies:
        yield Line(f"The {kind} is also denied, and gets no new certificate until `citadel deny remove`.")
    else:
        yield Line("Nothing is denied: whoever has its token, or renews before this arrives, gets a new certificate.")
    if not found:
        yield Line("No certificate is revoked now. What follows holds only for any that a replica finds.", "key")


def about_switch(until: datetime, now: datetime, *, withdrawing: bool) -> Line:
    if withdrawing:
        return Line(
            "Proxies will lose Citadel's CRLs, and accept revoked certificates again. Those still cannot renew.", "key"
        )
    return Line(f"Citadel's CRLs will be handed out for the revoked certificates, until {when(until, now)}.", "key")


def reach(state: State, now: datetime) -> Iterator[Line]:
    """Says who would refuse a revoked certificate in this state, who would not, and at what cost."""
    coverage = Coverage(state, now)
    agents, stock = coverage.obstacles(stock=False), stock_obstacles(state, now)
    if agents:
        yield Line(f"Citadel's agents will NOT refuse them: {'; '.join(agents)}.", "warning")
    else:
        yield Line("Envoy behind Citadel's agent will refuse them within 5 seconds, if the agent reaches the CA.")
    if stock:
        yield Line(f"Istio's sidecars and ztunnels will NOT refuse them: {'; '.join(stock)}.", "warning")
    else:
        yield Line(
            "Istio's sidecars, and ztunnels from 1.29 with peerCaCrl, will refuse them once the kubelet has updated "
            "their CRL file, which can take a minute or two."
        )
        yield Line(
            "While CRLs are published, a sidecar's verified TLS to servers outside the mesh FAILS, unless that proxy "
            "has PILOT_ENABLE_CA_CRL=false.",
            "warning",
        )
    yield Line("Istio's gateways and waypoints, and ztunnels without peerCaCrl, never learn of it.")
    yield Line("Open connections stay open, except in ztunnel from 1.31: restart the servers that matter.")
    if agents and stock:
        return
    yield from (Line(text, "warning") for text in _after_emergency(state, now, stock=not stock))
    if coverage.siblings:
        others = ", ".join(map(crl_name, coverage.siblings))
        yield Line(f"Of other signers, the set holds {others}. Workloads of any further CA will be REFUSED.", "warning")
    elif set(unshared_roots(state)) - {*state.rotation.generated, _generated(state)}:
        yield Line(
            "Citadel is declared the sole issuer: workloads of any other CA under its roots will be REFUSED.", "warning"
        )
    if not stock and coverage.supplied_until():
        yield Line("Keep the supplied CRLs fresh: if one expires while the CA is away, sidecars refuse every peer.")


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
