"""One cluster as authentication sees it: its caches, and the calls for what they cannot answer."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from citadel.auth.cluster import Account, Bearer, Forbidden, Placement, Pod
from citadel.auth.jwks import JwksCache
from citadel.auth.settings import AuthSettings, TokenCheck
from citadel.auth.tokens import KeySet
from citadel.auth.workloads import find, look_up_placement, read_account, read_dataplane_mode, read_pod
from citadel.errors import Unavailable
from citadel.kube.client import Api, ApiError, Json
from citadel.kube.informer import MALFORMED, Informer
from citadel.pki.spiffe import SpiffeId

T = TypeVar("T")

# A deletion has to be remembered only for the ten seconds in which TokenReview may repeat an earlier yes.
_DELETIONS_REMEMBERED = 10_000


class WatchedCluster:
    """Implements `citadel.auth.cluster.Cluster` while `run` runs."""

    def __init__(self, name: str, api: Api, settings: AuthSettings) -> None:
        self.name = name
        self._api = api
        self._settings = settings
        self._deleted: OrderedDict[str, None] = OrderedDict()
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._retired = False
        self._by_place: dict[tuple[str, str, str], tuple[Pod, ...]] = {}

        self.jwks = JwksCache(self._fetch_keys, 2 * settings.watch_period)
        self._pods = self._mirror("pods", read_pod, self._pod_changed)
        self._accounts = self._mirror("serviceaccounts", read_account, self._changed)
        self._namespaces = self._mirror("namespaces", read_dataplane_mode)

        # What the settings do not need is never run, and so takes neither memory nor a permission.
        local = settings.token_check is TokenCheck.LOCAL
        self.informers: dict[str, Informer[Any]] = {}
        if local or settings.trusted_node_accounts:
            self.informers["pods"] = self._pods
        if local:
            self.informers["serviceaccounts"] = self._accounts
        if settings.trusted_node_accounts and settings.ambient_only:
            self.informers["namespaces"] = self._namespaces

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.jwks.run())
            for informer in self.informers.values():
                tasks.create_task(informer.run())

    async def pods_synced(self) -> None:
        if "pods" in self.informers:
            await self._pods.synced.wait()

    def pod(self, namespace: str, name: str) -> Pod | None:
        return self._pods.items.get(f"{namespace}/{name}")

    def account(self, namespace: str, name: str) -> Account | None:
        return self._accounts.items.get(f"{namespace}/{name}")

    def was_deleted(self, uid: str) -> bool:
        return uid in self._deleted

    def has_ended(self, uid: str) -> bool:
        return uid in self._deleted or uid in self._finished

    def retire(self) -> None:
        """From now on it vouches for nobody, not even for a request that is already waiting for it."""
        self._retired = True

    def check_in_use(self) -> None:
        if self._retired:
            raise Unavailable("auth_unavailable", f"cluster {self.name} has just been removed or changed", "retry")

    def token_age(self) -> timedelta:
        return max(self.jwks.age(), self._pods.age(), self._accounts.age())

    def placement(self, bearer: Bearer, target: SpiffeId) -> Placement:
        caller = self.pod(bearer.identity.namespace, bearer.pod)
        targets = self._by_place.get((caller.node, target.namespace, target.account), ()) if caller else ()
        return Placement(caller, targets, self._namespaces.items.get(target.namespace, ""))

    def placement_age(self) -> timedelta:
        return max(self._pods.age(), self._namespaces.age()) if self._settings.ambient_only else self._pods.age()

    async def look_up_placement(self, bearer: Bearer, target: SpiffeId) -> Placement:
        with self._asking():
            return await look_up_placement(self._api, bearer, target, with_mode=self._settings.ambient_only)

    async def look_up_account(self, namespace: str, name: str) -> Account | None:
        return await self._look_up(f"/api/v1/namespaces/{namespace}/serviceaccounts", name, read_account)

    async def look_up_pod(self, namespace: str, name: str) -> Pod | None:
        return await self._look_up(f"/api/v1/namespaces/{namespace}/pods", name, read_pod)

    async def review(self, token: str) -> Json:
        body = {"spec": {"token": token, "audiences": self._settings.audiences}}
        with self._asking():
            reply = await self._api.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", body=body)
            return dict(reply.body["status"])

    async def _look_up(self, path: str, name: str, read: Callable[[Json], T]) -> T | None:
        with self._asking():
            try:
                found = await find(self._api, path, name)
            except ApiError as error:
                if error.status == 403:
                    raise Forbidden from None
                raise
            return read(found) if found else None

    def _mirror(
        self,
        resource: str,
        keep: Callable[[Json], T],
        on_change: Callable[[str, T | None, T | None], None] | None = None,
    ) -> Informer[T]:
        period, fresh_for = self._settings.watch_period, self._settings.fresh_for
        return Informer(self._api, f"/api/v1/{resource}", keep, on_change=on_change, period=period, fresh_for=fresh_for)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise Unavailable("auth_unavailable", f"cluster {self.name}: {error}") from None
        except MALFORMED:
            raise Unavailable("auth_unavailable", f"cluster {self.name} gave a malformed reply") from None

    async def _fetch_keys(self) -> KeySet:
        # The advertised jwks_uri may be on the internet; the API server always serves the same keys itself.
        with self._asking():
            discovery = await self._api.request("GET", "/.well-known/openid-configuration")
            keys = await self._api.request("GET", "/openid/v1/jwks")
            return KeySet.parse(discovery.body["issuer"], keys.body)

    def _changed(self, _key: str, old: Account | Pod | None, new: Account | Pod | None) -> None:
        if old and (new is None or new.uid != old.uid):
            _remember(self._deleted, old.uid)

    def _pod_changed(self, key: str, old: Pod | None, new: Pod | None) -> None:
        self._changed(key, old, new)
        if not self._settings.trusted_node_accounts:
            return
        if old and new and new.finished:
            _remember(self._finished, new.uid)
        if old and old.node and not old.finished:
            place = (old.node, old.namespace, old.account)
            if others := tuple(pod for pod in self._by_place.pop(place) if pod is not old):
                self._by_place[place] = others
        if new and new.node and not new.finished:
            place = (new.node, new.namespace, new.account)
            self._by_place[place] = (*self._by_place.get(place, ()), new)


def _remember(uids: OrderedDict[str, None], uid: str) -> None:
    uids[uid] = None
    if len(uids) > _DELETIONS_REMEMBERED:
        uids.popitem(last=False)
