"""Says how each kind of published object is read, compared and written. It does no I/O."""

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from sys import intern
from typing import Literal

from citadel.kube.client import Json

STATE_ANNOTATION = "citadel/state"
GENERATION_ANNOTATION = "citadel/generation"
TRUST_BUNDLE_SIGNER = "istio.io/istiod-ca"
_SKIPPED_NAMESPACES = frozenset({"kube-public", "kube-node-lease", "local-path-storage"})
_PEM_BLOCK = re.compile(r"^-----BEGIN [A-Z0-9 ]+-----\r?\n[A-Za-z0-9+/=\r\n]+-----END [A-Z0-9 ]+-----", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Observed:
    """What is kept of a published object in the cluster."""

    version: str
    digest: str
    state: str
    generation: int


@dataclass(frozen=True)
class Family:
    """The objects of one kind and name. Only `keys` are Citadel's: the rest of an object is left alone."""

    kind: Literal["ConfigMap", "Secret", "ClusterTrustBundle"]
    name: str
    keys: tuple[str, ...]

    @property
    def selectors(self) -> dict[str, str]:
        return {"fieldSelector": f"metadata.name={self.name}"}

    def collection(self, namespace: str = "") -> str:
        if self.kind == "ClusterTrustBundle":
            return "/apis/certificates.k8s.io/v1/clustertrustbundles"
        return f"/api/v1{f'/namespaces/{namespace}' if namespace else ''}/{self.kind.lower()}s"

    def key_in(self, namespace: str) -> str:
        return f"{namespace}/{self.name}" if namespace else self.name

    def files(self, item: Json) -> dict[str, str]:
        held = item.get(self._section) or {}
        found = {key: held[key] or "" for key in self.keys if key in held}
        if self.kind == "Secret":
            return {key: base64.b64decode(text).decode(errors="replace") for key, text in found.items()}
        return found

    def read(self, item: Json) -> Observed:
        annotations = item["metadata"].get("annotations") or {}
        generation = annotations.get(GENERATION_ANNOTATION, "")
        return Observed(
            version=item["metadata"]["resourceVersion"],
            digest=digest_of(self.files(item)),
            state=intern(annotations.get(STATE_ANNOTATION, "")[:64]),
            generation=int(generation) if re.fullmatch(r"[0-9]{1,20}", generation) else 0,
        )

    def body(self, files: Mapping[str, str]) -> Json:
        if self.kind == "Secret":
            files = {key: base64.b64encode(text.encode()).decode() for key, text in files.items()}
        return {self._section: dict(files)}

    @property
    def _section(self) -> str:
        return "spec" if self.kind == "ClusterTrustBundle" else "data"


class SyncStatus(Enum):
    """How an object in the cluster compares with what is desired."""

    CURRENT = auto()
    MISSING = auto()
    UNSTAMPED = auto()
    """The contents are right, but another writer, such as istiod, wrote them."""
    DIFFERENT = auto()
    AHEAD = auto()
    """It was written from a later generation, and is left alone so that nothing published goes back."""


@dataclass(frozen=True)
class Desired:
    """What every object of a family should hold, by one generation of the state."""

    family: Family
    files: Mapping[str, str]
    state: str
    generation: int

    @cached_property
    def digest(self) -> str:
        return digest_of(self.files)

    def sync_status(self, seen: Observed | None) -> SyncStatus:
        if seen is None:
            return SyncStatus.MISSING
        if seen.digest == self.digest:
            return SyncStatus.CURRENT if seen.state == self.state else SyncStatus.UNSTAMPED
        ahead = seen.state == self.state and seen.generation > self.generation
        return SyncStatus.AHEAD if ahead else SyncStatus.DIFFERENT

    def new_object(self) -> Json:
        kind = self.family.kind
        created = self.family.body(self.files) | {"metadata": {"name": self.family.name, "annotations": self._stamp}}
        if kind == "ConfigMap":
            created["metadata"]["labels"] = {"istio.io/config": "true"}
        elif kind == "Secret":
            created["type"] = "kubernetes.io/tls"
        else:
            created["spec"]["signerName"] = TRUST_BUNDLE_SIGNER
        return created

    def patch(self, seen: Observed) -> Json:
        """Returns a patch for the version seen. Equal contents keep their bytes, or istiod would put them back."""
        contents = {} if seen.digest == self.digest else self.family.body(self.files)
        return contents | {"metadata": {"resourceVersion": seen.version, "annotations": self._stamp}}

    def replacement(self, whole: Json, seen: Observed) -> Json:
        """Returns the whole object as `patch` would leave it. It too is refused unless the version is the one seen."""
        return _merged(whole, self.patch(seen))

    @property
    def _stamp(self) -> dict[str, str]:
        return {STATE_ANNOTATION: self.state, GENERATION_ANNOTATION: str(self.generation)}


def _merged(item: Json, patch: Json) -> Json:
    return item | {
        key: _merged(item.get(key) or {}, value) if isinstance(value, dict) else value for key, value in patch.items()
    }


def root_config_maps(name: str) -> Family:
    return Family("ConfigMap", name, ("root-cert.pem",))


def crl_config_maps(name: str) -> Family:
    return Family("ConfigMap", name, ("ca-crl.pem",))


def trust_bundle(name: str) -> Family:
    return Family("ClusterTrustBundle", name, ("trustBundle",))


def takes_config_maps(namespace: Json) -> bool:
    metadata = namespace["metadata"]
    return metadata["name"] not in _SKIPPED_NAMESPACES and "deletionTimestamp" not in metadata


def blocks_of(text: str) -> list[str]:
    """Returns each PEM block, without its white space."""
    blocks = ["".join(block.split()) for block in _PEM_BLOCK.findall(text)]
    # A client may still read a block that is too odd for this pattern, so that must count as a difference.
    return [*blocks, text] if text.count("-----BEGIN") > len(blocks) else blocks


def digest_of(files: Mapping[str, str]) -> str:
    """Hashes the files. Comments, line lengths and the order of roots or CRLs do not count; a chain's order does."""
    meaning = []
    for key, text in sorted(files.items()):
        blocks = blocks_of(text) or [text.strip()]
        meaning.append((key, blocks if key == "tls.crt" else sorted(set(blocks))))
    return intern(hashlib.sha256(ascii(meaning).encode()).hexdigest())
