"""Checks the upstream's reach and login for `citadel doctor`. Nothing is signed."""

import asyncio
from pathlib import Path

from citadel.diagnose.doctor import Finding
from citadel.durations import format_duration
from citadel.errors import CitadelError
from citadel.kube.client import Api
from citadel.replica.inputs import load_certificates
from citadel.store.locations import Location
from citadel.upstream.opening import open_upstream
from citadel.upstream.settings import UpstreamSettings


def compare_upstreams(settings: UpstreamSettings | None, in_use: str) -> list[Finding]:
    """Warns if the replicas ask an upstream that this command was not told of."""
    if not in_use or (settings and settings.name == in_use):
        return []
    detail = f"the CA asks {in_use}, which this command was not given and did not check"
    return [Finding("upstream", "warning", detail, "run it in the CA's pod, or with the CA's settings")]


async def check_upstream(settings: UpstreamSettings, api: Api | None, state: Location, istio_namespace: str) -> Finding:
    namespace = istio_namespace if isinstance(state, Path) else state.namespace
    try:
        if settings.roots:
            load_certificates(settings.roots)
        async with (
            asyncio.timeout(settings.timeout.total_seconds()),
            open_upstream(settings, api, namespace) as upstream,
        ):
            return Finding("upstream", "ok", await upstream.check())
    except TimeoutError:
        detail = f"{settings.name} gave no answer in {format_duration(settings.timeout)}"
        return Finding("upstream", "failed", detail, "check that it can be reached, or raise --upstream-timeout")
    except CitadelError as error:
        return Finding("upstream", "failed", str(error))
