"""Parses and opens STATE and FILES, each of which is a folder or secret://NAMESPACE/NAME."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from citadel.errors import CitadelError

if TYPE_CHECKING:
    from citadel.kube.client import Api
    from citadel.store.base import Files, Store

_SECRET = re.compile(r"secret://([a-z0-9](?:[a-z0-9-]{0,62}))/([a-z0-9][a-z0-9.-]{0,252})")


@dataclass(frozen=True, slots=True)
class SecretName:
    """The location of a Secret."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"secret://{self.namespace}/{self.name}"


Location: TypeAlias = Path | SecretName


@dataclass(frozen=True, slots=True)
class RootNames:
    """The objects through which a cluster's pods are given the roots."""

    istio_namespace: str = "istio-system"
    config_map: str = "istio-ca-root-cert"
    trust_bundle: str = "istio.io:istiod-ca:root-cert"


def parse_location(text: str) -> Location:
    if match := _SECRET.fullmatch(text):
        return SecretName(*match.groups())
    # A mistyped Secret must not quietly become a new folder, with a new root in it.
    if not text.strip() or re.match(r"(?i)secrets?:|\w+:/", text):
        raise CitadelError(f"{text!r} is neither a folder nor secret://NAMESPACE/NAME")
    return Path(text)


def open_store(location: Location, api: "Api | None") -> "Store":
    if isinstance(location, Path):
        from citadel.store.folder import FolderStore

        return FolderStore(location)
    from citadel.store.secret import SecretStore

    return SecretStore(_needed(api, location), location.namespace, location.name)


def open_files(location: Location, api: "Api | None") -> "Files":
    if isinstance(location, Path):
        from citadel.store.folder import FolderFiles

        return FolderFiles(location)
    from citadel.store.secret import SecretFiles

    return SecretFiles(_needed(api, location), location.namespace, location.name)


def left_by_istiod(state: Location, api: "Api | None") -> "list[Files]":
    """Returns the Secrets in which istiod keeps its CA, in the order of istiod's own preference."""
    if isinstance(state, Path):
        return []
    return [open_files(SecretName(state.namespace, name), api) for name in ("cacerts", "istio-ca-secret")]


async def published_roots(state: Location, api: "Api | None", names: RootNames) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    if isinstance(state, Path):
        from citadel.store.folder import FolderStore

        found |= await FolderStore(state).published_roots()
    if api:
        from citadel.store import secret as cluster

        found |= await cluster.published_roots(api, names.istio_namespace, names.config_map, names.trust_bundle)
    return found


def _needed(api: "Api | None", location: SecretName) -> "Api":
    if api is None:
        raise CitadelError(f"{location} is in a cluster: pass --kubeconfig FILE or --in-cluster")
    return api
