"""The heartbeat Lease, which ready replicas renew and `citadel doctor` watches to tell that one is running."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NoReturn

import structlog

from citadel.diagnose.doctor import Finding
from citadel.durations import format_time, utc_now
from citadel.kube.client import Api, ApiError, Json
from citadel.kube.lease import leases_in
from citadel.publish.settings import PUBLISHER_LEASE
from citadel.replica.reconciler import Reconciler
from citadel.trust.state import State

log = structlog.get_logger()

HEARTBEAT_LEASE = "citadel-heartbeat"
_BEAT_SECONDS = 3.0
_AFTER_REFUSAL_SECONDS = 60.0
_POLL_SECONDS = 0.25
# How long a Lease can stand still while a replica runs. The publisher's does so until a crashed holder's claim ends.
_PATIENCE_SECONDS = {HEARTBEAT_LEASE: 10.0, PUBLISHER_LEASE: 20.0}
_CLOCK_SKEW = timedelta(minutes=5)
_WRITE_DELAY = timedelta(seconds=10)


async def keep_heartbeat(
    api: Api, namespace: str, reconciler: Reconciler, unready: Callable[[], str | None]
) -> NoReturn:
    """Renews the Lease while this replica is ready. Only doctor depends on it, so a failure stops nothing."""
    failing = False
    while True:
        pause = _POLL_SECONDS
        if reconciler.snapshot and not unready():
            try:
                await _beat(api, namespace, reconciler.snapshot.state.id)
                failing, pause = False, _BEAT_SECONDS
            except ApiError as error:
                if not failing:
                    log.info("cannot renew the heartbeat that `citadel doctor` looks for", error=str(error))
                failing, pause = True, _AFTER_REFUSAL_SECONDS if error.status == 403 else _BEAT_SECONDS
        await asyncio.sleep(pause)


async def _beat(api: Api, namespace: str, state_id: str) -> None:
    spec = {"holderIdentity": state_id, "renewTime": f"{utc_now():%Y-%m-%dT%H:%M:%S.%fZ}"}
    # The patch goes first, so that an account which could not renew the Lease never creates it.
    try:
        await api.request("PATCH", f"{leases_in(namespace)}/{HEARTBEAT_LEASE}", body={"spec": spec})
    except ApiError as error:
        if error.status != 404:
            raise
        await api.request("POST", leases_in(namespace), body={"metadata": {"name": HEARTBEAT_LEASE}, "spec": spec})


async def check_replicas(api: Api, namespace: str, state: State) -> Finding:
    """Says whether a replica runs. It writes nothing, and waits for a renewal so as not to compare clocks."""
    fix = "start one, or see what its /ready says"
    read_at, started = utc_now(), time.monotonic()
    first = await _renewals(api, namespace, state)
    if not first:
        if _horizon_is_overdue(state, read_at):
            horizon = format_time(state.newest.horizon)
            return Finding(
                "replicas",
                "failed",
                f"no replica has written the trust state lately, which allows certificates only until {horizon}",
                fix,
            )
        detail = f"cannot tell whether one runs: no Lease {namespace}/{HEARTBEAT_LEASE} of this CA can be read"
        return Finding("replicas", "warning", detail, "let the replicas create and patch it, and this account get it")
    patience = min(_PATIENCE_SECONDS[name] for name in first)
    while time.monotonic() - started < patience:
        await asyncio.sleep(_POLL_SECONDS)
        for name, renewed in (await _renewals(api, namespace, state)).items():
            if renewed != first.get(name):
                return Finding("replicas", "ok", f"one has just renewed the Lease {name}")
    names = " or ".join(f"{namespace}/{name}" for name in first)
    return Finding("replicas", "failed", f"none is running and ready: nothing renewed {names} in {patience:g} s", fix)


async def _renewals(api: Api, namespace: str, state: State) -> dict[str, str]:
    """Returns when each Lease that this CA's replicas keep was last renewed."""
    found = {}
    if (spec := await _spec_of(api, namespace, HEARTBEAT_LEASE)).get("holderIdentity") == state.id:
        found[HEARTBEAT_LEASE] = spec.get("renewTime", "")
    if state.policy.publishing and (spec := await _spec_of(api, namespace, PUBLISHER_LEASE)):
        found[PUBLISHER_LEASE] = spec.get("renewTime", "")
    return found


async def _spec_of(api: Api, namespace: str, name: str) -> Json:
    try:
        return dict((await api.request("GET", f"{leases_in(namespace)}/{name}")).body.get("spec", {}))
    except ApiError as error:
        if error.status in (403, 404):
            return {}
        raise


def _horizon_is_overdue(state: State, now: datetime) -> bool:
    """Says whether the horizon is lower than a running replica keeps it: a lifetime ahead, or its signer's end."""
    newest, lifetime = state.newest, state.policy.lifetime
    least = now + lifetime - min(lifetime / 2, _CLOCK_SKEW) - _WRITE_DELAY
    return newest.opened + _WRITE_DELAY < now and newest.horizon < min(least, newest.config.authority.expiry)
