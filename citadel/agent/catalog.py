"""What the agent has to serve right now."""

import os
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from functools import partial

from citadel.agent.file_secrets import watch_secret
from citadel.agent.identity import Identity
from citadel.agent.secrets import Secret, certificate_secret, roots_secret, trust_domain_secret
from citadel.agent.settings import AgentSettings
from citadel.agent.watch import Changes, WatchedFiles
from citadel.durations import utc_now
from citadel.pki.crl import Crls
from citadel.pki.pem import read_crls
from citadel.tasks import off_loop

CERTIFICATE, ROOTS = "default", "ROOTCA"
# How long a call that must be answered waits for an agent that is still starting.
PATIENCE = timedelta(seconds=3)


class Catalog:
    def __init__(self, settings: AgentSettings, now: Callable[[], datetime] = utc_now) -> None:
        self._settings, self._now = settings, now
        self._own: dict[str, Secret] = {}
        self._files: dict[str, WatchedFiles[Secret]] = {}
        self._crl_file: WatchedFiles[Crls] | None = None
        self.identity: Identity | None = None
        self.changes = Changes()
        self._poll_crl()

    @property
    def crls(self) -> Crls:
        return (self._crl_file.value if self._crl_file else None) or ()

    def valid_identity(self) -> Identity | None:
        identity = self.identity
        return identity if identity and self._now() < identity.expires else None

    def publish(self, identity: Identity) -> None:
        if self._settings.spiffe_validator:
            roots = trust_domain_secret(ROOTS, identity.spiffe_id.trust_domain, identity.roots, self.crls)
        else:
            roots = roots_secret(ROOTS, identity.roots, self.crls)
        self._own = {CERTIFICATE: certificate_secret(CERTIFICATE, identity.chain, identity.key), ROOTS: roots}
        self.identity = identity
        self.changes.announce()

    def secret(self, name: str) -> Secret | None:
        """None if there is none yet. Raises `UnknownSecret` if there never will be."""
        if name == CERTIFICATE and not self.valid_identity():
            return None
        if name in (CERTIFICATE, ROOTS):
            return self._own.get(name)
        if name not in self._files:
            self._files[name] = watch_secret(name, self._settings.secret_folders)
            self._files[name].poll()
        return self._files[name].value

    async def poll_files(self, names_in_use: Collection[str]) -> None:
        self._files = {name: files for name, files in self._files.items() if name in names_in_use}
        for files in list(self._files.values()):
            if await files.refresh():
                self.changes.announce()
        crl_changed = await off_loop(self._settings.crl_file, self._poll_crl) if self._settings.crl_file else False
        if crl_changed and self.identity:
            self.publish(self.identity)

    def _poll_crl(self) -> bool:
        # Istio's CRL volume is optional, so a file that has never been there is no problem.
        path = self._settings.crl_file
        if path and not self._crl_file and os.path.lexists(path):
            self._crl_file = WatchedFiles([path], partial(read_crls, str(path)))
        return bool(self._crl_file and self._crl_file.poll())
