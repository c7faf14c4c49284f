"""Leader election on a Lease. Two may lead for a moment, so whatever a leader writes must be conditional."""

import asyncio
import math
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import structlog

from citadel.durations import utc_now
from citadel.kube.client import Api, ApiError, Json

log = structlog.get_logger()

_DURATION_SECONDS = 15
_HOLD_SECONDS = 10
_ROUND_SECONDS = 2
_ASIDE_SECONDS = 0.25
_RELEASE_TIMEOUT = timedelta(seconds=2)


def leases_in(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Lease:
    """One candidate in the election. `held` says whether it leads, and `problem` why it cannot take part."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self.problem = ""
        self._api, self._name = api, name
        self._collection = leases_in(namespace)
        self._path = f"{self._collection}/{name}"
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._version = ""
        # Both are by this process's own clock, so that no two clocks are ever compared.
        self._changed_at = self._held_until = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    async def run(self, wanted: Callable[[], bool] = lambda: True) -> NoReturn:
        """Claims and renews the Lease while `wanted()` is true, and gives it up while it is false."""
        while True:
            if not wanted():
                await self.release()
                await asyncio.sleep(_ASIDE_SECONDS)
                continue
            try:
                await self._claim()
                self.problem = ""
            except ApiError as error:
                if error.status != 409:
                    if not self.problem:
                        log.warning("cannot elect a leader", lease=self._name, error=str(error))
                    self.problem = str(error)
            await asyncio.sleep(_ROUND_SECONDS)

    async def release(self) -> None:
        """Gives up the Lease, so that another candidate can take over at once."""
        if not self.held:
            return
        self._held_until = -math.inf
        with suppress(ApiError):
            lease = (await self._api.request("GET", self._path, timeout=_RELEASE_TIMEOUT)).body
            if lease["spec"].get("holderIdentity") == self._identity:
                vacated = _patch(lease, {"holderIdentity": None})
                await self._api.request("PATCH", self._path, body=vacated, timeout=_RELEASE_TIMEOUT)

    async def _claim(self) -> None:
        started = time.monotonic()
        claim = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": f"{utc_now():%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        try:
            lease = (await self._api.request("GET", self._path)).body
        except ApiError as error:
            if error.status != 404:
                raise
            await self._api.request("POST", self._collection, body={"metadata": {"name": self._name}, "spec": claim})
        else:
            if self._is_anothers(lease):
                self._held_until = -math.inf
                return
            await self._api.request("PATCH", self._path, body=_patch(lease, claim))
        self._held_until = started + _HOLD_SECONDS

    def _is_anothers(self, lease: Json) -> bool:
        if lease["metadata"]["resourceVersion"] != self._version:
            self._version, self._changed_at = lease["metadata"]["resourceVersion"], time.monotonic()
        holder = lease.get("spec", {}).get("holderIdentity")
        return holder not in (None, "", self._identity) and time.monotonic() - self._changed_at < _DURATION_SECONDS


def _patch(lease: Json, spec: Json) -> Json:
    return {"metadata": {"resourceVersion": lease["metadata"]["resourceVersion"]}, "spec": spec}
