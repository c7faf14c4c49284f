"""Finds out who runs a command, and stores that in the same write as the change."""

import os
import pwd
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.store.base import Reading, Store, Stored
from citadel.store.locations import Location
from citadel.trust.actions import with_change_recorded
from citadel.trust.state import ActionKind, Author, Document, State

if TYPE_CHECKING:
    from citadel.kube.client import Api


class RecordingStore:
    """A `Store` that adds an action to each state that it writes, so no change can be stored without its author."""

    def __init__(self, store: Store, kind: ActionKind, author: Author) -> None:
        self._store, self._kind, self._author = store, kind, author
        self._before: State | None = None
        self.record = store.record

    def __str__(self) -> str:
        return str(self._store)

    async def read(self) -> Reading:
        reading = await self._store.read()
        self._before = reading.stored.state if reading.stored else None
        return reading

    async def write(self, state: Document, version: str | None) -> Stored[Document]:
        if isinstance(state, State):
            state = with_change_recorded(self._before, state, self._kind, self._author, utc_now())
        return await self._store.write(state, version)


async def find_author(location: Location, api: "Api | None", in_pod: bool, reason: str) -> Author:
    """Asks whatever guards the state for the caller's name: the API server for a Secret, else this machine."""
    if in_pod:
        # The API server would name the pod's account, whoever ran `kubectl exec`. The pod finds them in its audit log.
        return Author(socket.gethostname(), "pod", reason)
    if api and not isinstance(location, Path):
        # An API server before 1.28 does not say. That must not stop a change.
        with suppress(CitadelError, KeyError):
            review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
            reply = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=review)
            return Author(reply.body["status"]["userInfo"]["username"], "kubernetes", reason)
    return Author(f"{_login()}@{socket.gethostname()}", "login", reason)


def _login() -> str:
    """Anyone can set a variable. So sudo's is believed only from root, who could forge the entry anyway."""
    uid = os.getuid()
    if uid == 0 and (caller := os.environ.get("SUDO_USER")):
        return caller
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # Containers often run as a user without a name.
        return f"uid {uid}"
