"""One replica's term as the publisher: it keeps every object current, and tells the trust state when they are."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import structlog

from citadel.ca.reconciler import Reconciler
from citadel.durations import utc_now
from citadel.errors import CitadelError, Unavailable
from citadel.kube.client import Api
from citadel.kube.informer import Informer
from citadel.pki.certificates import certificates_pem
from citadel.pki.crl import crls_pem
from citadel.publish.istiod import ISTIOD_SERVICES, ISTIOD_TLS, istiod_files, istiod_hosts
from citadel.publish.objects import Desired, Family, Observed, crl_config_maps, takes_config_maps
from citadel.publish.settings import PublishSettings
from citadel.publish.writer import Survey, Writer
from citadel.trust.holds import mark_published
from citadel.trust.revocation import crls_in_force
from citadel.trust.state import State

log = structlog.get_logger()

# Between batches the objects are surveyed again, so a new namespace never waits behind thousands of writes.
_BATCH = 200
_PENDING_SECONDS = 1.0
_IDLE_SECONDS = 5.0
_REPORT_SECONDS = 3.0
_KEY_WAIT_SECONDS = 10.0
_FRESH = timedelta(minutes=3)


@dataclass(frozen=True)
class Scope:
    """The objects that this CA publishes, and where."""

    settings: PublishSettings
    istio_namespace: str
    roots: Family


@dataclass(frozen=True, slots=True)
class IstiodSecret:
    """The Secret `istiod-tls` as it was last seen, with its files."""

    seen: Observed
    files: Mapping[str, str] = field(repr=False)


class Term:
    """The informers and writers of a leader, which last until it stops leading."""

    def __init__(
        self, api: Api, scope: Scope, reconciler: Reconciler, secret: Informer[IstiodSecret], results: Counter[str]
    ) -> None:
        self.pending = self.conflicts = 0
        self.hindered = False
        """True while publishing fails for a cause that another replica may not have: its settings or its key."""
        self._scope, self._reconciler, self._secret = scope, reconciler, secret
        self._changed = True
        self._basis: object = None
        self._stepped_at = self._reported_at = 0.0
        self._issued: Mapping[str, str] = {}

        settings, changed = scope.settings, self._on_change
        families = [scope.roots, *([crl_config_maps(settings.crl_config_map)] if settings.crl_config_map else [])]
        self._writers = {family: Writer(api, results) for family in (*families, ISTIOD_TLS)}
        self._objects = {
            family: Informer(api, family.collection(), family.read, selectors=family.selectors, on_change=changed)
            for family in families
        }
        selectors = {"labelSelector": settings.namespace_selector}
        self._namespaces = Informer(
            api, "/api/v1/namespaces", takes_config_maps, selectors=selectors, on_change=changed
        )
        self._services: Informer[str] = Informer(
            api,
            f"/api/v1/namespaces/{scope.istio_namespace}/services",
            lambda service: service["metadata"]["name"],
            selectors=ISTIOD_SERVICES,
            on_change=changed,
        )
        self.informers: list[Informer[Any]] = [*self._objects.values(), self._services]
        """The caller runs these for the length of the term."""
        if any(family.kind == "ConfigMap" for family in families):
            self.informers.append(self._namespaces)

    async def step(self) -> bool:
        """Writes one batch, and says whether there is more to write at once."""
        state = self._reconciler.current(utc_now()).state
        basis = (state.generation, dict(self._secret.items))
        due = time.monotonic() - self._stepped_at >= (_PENDING_SECONDS if self.pending else _IDLE_SECONDS)
        if not due and not self._changed and basis == self._basis:
            return False
        self._changed, self._basis, self._stepped_at = False, basis, time.monotonic()

        informers = (*self.informers, self._secret)
        problems = [informer.problem for informer in informers if informer.problem]
        if not all(informer.synced.is_set() for informer in informers):
            self._changed, self.hindered = True, bool(problems)
            await self._report(state, problems)
            return False

        surveys = [await self._publish(family, state) for family in self._objects]
        # This goes last, because replicas turn ready when they see it.
        surveys.append(await self._publish_istiod_tls(state))
        if not self._still_wanted(state):
            return True
        self.pending = sum(survey.pending for survey in surveys)
        self.conflicts = sum(len(survey.conflicts) for survey in surveys)
        problems += [problem for survey in surveys for problem in (*survey.conflicts, *survey.failures)]
        if self.pending or problems:
            await self._report(state, problems)
        elif all(informer.age() < _FRESH for informer in informers):
            await self._confirm(state)
        return any(len(survey.due) > _BATCH for survey in surveys)

    async def _publish(self, family: Family, state: State) -> Survey:
        # Withdrawn CRLs leave an empty file, as with istiod: pilot-agent tells Envoy of the file only if it exists.
        is_roots = family == self._scope.roots
        contents = certificates_pem(state.newest.config.bundle) if is_roots else crls_pem(crls_in_force(state))
        desired = Desired(family, {family.keys[0]: contents.decode()}, state.id, state.generation)
        chosen = (name for name, active in self._namespaces.items.items() if active)
        namespaces = list(dict.fromkeys((self._scope.istio_namespace, *chosen))) if family.kind == "ConfigMap" else [""]
        return await self._write(state, desired, namespaces, self._objects[family].items)

    async def _publish_istiod_tls(self, state: State) -> Survey:
        if not self._still_wanted(state):
            return Survey(pending=1)  # A key that an emergency has dropped must not sign again.
        secrets = dict(self._secret.items)
        if not secrets and not state.policy.publishing:
            # This replica is being replaced by one that does not publish, so nothing would renew a new Secret.
            return Survey()
        namespace = self._scope.istio_namespace
        hosts = istiod_hosts(namespace, self._services.items.values(), self._scope.settings.istiod_hosts)
        known = [*(secret.files for secret in secrets.values()), self._issued]
        try:
            async with asyncio.timeout(_KEY_WAIT_SECONDS):
                self._issued = await asyncio.to_thread(istiod_files, state, hosts, known, utc_now())
        except (CitadelError, TimeoutError) as error:
            self.hindered = True
            return Survey(pending=1, failures=[f"cannot issue istiod-tls: {str(error) or 'the key did not answer'}"])
        self.hindered = False
        desired = Desired(ISTIOD_TLS, self._issued, state.id, state.generation)
        return await self._write(state, desired, [namespace], {key: secret.seen for key, secret in secrets.items()})

    async def _write(
        self, state: State, desired: Desired, namespaces: list[str], objects: Mapping[str, Observed]
    ) -> Survey:
        writer = self._writers[desired.family]
        survey = writer.survey(desired, namespaces, objects)
        # A pod cannot start without its roots, so a new namespace goes before a rotation's backlog.
        survey.due.sort(key=lambda namespace: desired.family.key_in(namespace) in objects)
        await writer.write(desired, survey.due[:_BATCH], objects, lambda: self._still_wanted(state))
        return survey

    def _still_wanted(self, state: State) -> bool:
        """Says whether the replica may still act, and its latest state would publish the same as `state`."""
        try:
            return _publish_alike(state, self._reconciler.current(utc_now()).state)
        except Unavailable:
            return False

    async def _confirm(self, state: State) -> None:
        def confirmed(latest: State) -> State:
            return mark_published(latest, state.newest.number, utc_now()) if _publish_alike(state, latest) else latest

        if state.publication_problem or any(epoch.published for epoch in state.epochs):
            await self._reconciler.update(confirmed)

    async def _report(self, state: State, problems: list[str]) -> None:
        """Records the problems in the state, for `status` to show. Objects that are only pending are not recorded."""
        text = f"{min(problems)} (and {len(problems) - 1} more)" if len(problems) > 1 else "".join(problems)
        if text != state.publication_problem and time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            if text:
                log.warning("publishing is blocked", problem=text)
            await self._reconciler.update(lambda latest: latest.with_publication_problem(text))

    def _on_change(self, *_: object) -> None:
        self._changed = True


def _publish_alike(one: State, other: State) -> bool:
    def sources(state: State) -> tuple[object, ...]:
        newest = state.newest
        return state.id, state.policy.publishing, newest.number, newest.config, state.bridges, crls_in_force(state)

    return one is other or sources(one) == sources(other)
