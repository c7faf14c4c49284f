"""The trust state and CA files in Secrets, and the roots that a cluster has already been given."""

import base64
from collections.abc import Mapping

from citadel.errors import CitadelError, Forbidden
from citadel.kube.client import TIMEOUT, Api, ApiError, Json, Reply
from citadel.pki.material import FILE_NAMES, ISTIO_GENERATED
from citadel.store.base import Conflict, Reading, Stored, write_record
from citadel.store.folder import RECORD_FILE, ROOTS_FILE, STATE_FILE
from citadel.trust.codec import DamagedState, encode_for_storage
from citadel.trust.state import Document

_ISTIO_ROOT_TYPE = "istio.io/ca-root"


class _Secret:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api = api
        self.namespace = namespace
        self._name = name
        self._collection = f"/api/v1/namespaces/{namespace}/secrets"
        self._path = f"{self._collection}/{name}"

    def __str__(self) -> str:
        return f"secret://{self.namespace}/{self._name}"

    async def _create(self, files: Mapping[str, bytes]) -> Reply:
        # No owner and no labels, so that nothing which cleans up after Citadel takes this with it.
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self._name}, "data": _encoded(files)}
        return await self._api.request("POST", self._collection, body=secret)


class SecretStore(_Secret):
    """A trust state in a Secret."""

    @property
    def record(self) -> "ConfigMapRecord":
        return ConfigMapRecord(self._api, self.namespace, self._name)

    async def read(self) -> Reading:
        reply = await _get(self._api, self._path)
        if reply is None:
            return Reading(None, (await self._api.request("GET", "/version")).date)
        document = _decoded(reply.body).get(STATE_FILE)
        if document is None:
            raise DamagedState(f"{self} has no key {STATE_FILE}, and is left as it is: give --state another name")
        return Reading.of(document, str(self), reply.body["metadata"]["resourceVersion"], reply.date)

    async def write(self, state: Document, version: str | None) -> Stored[Document]:
        files = {STATE_FILE: encode_for_storage(state)}
        try:
            if version is None:
                reply = await self._create(files)
            else:
                # A patch that names a version is conditional, and leaves others' labels and annotations alone.
                patch = {"metadata": {"resourceVersion": version}, "data": _encoded(files)}
                reply = await self._api.request("PATCH", self._path, body=patch)
        except ApiError as error:
            if error.status == 409 or (error.status == 404 and version):
                raise Conflict(f"{self} was changed by another writer") from None
            raise
        await write_record(self, state)
        return Stored(state, reply.body["metadata"]["resourceVersion"])


class ConfigMapRecord:
    """The public record in a ConfigMap. Like the Secret it has no owner, so that no uninstall removes it."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._collection = f"/api/v1/namespaces/{namespace}/configmaps"

    def __str__(self) -> str:
        return f"the ConfigMap {self._namespace}/{self._name}"

    async def read(self) -> bytes | None:
        reply = await _get(self._api, f"{self._collection}/{self._name}")
        text = (reply.body.get("data") or {}).get(RECORD_FILE) if reply else None
        return None if text is None else text.encode()

    async def write(self, data: bytes) -> None:
        contents = {"data": {RECORD_FILE: data.decode()}}
        try:
            await self._api.request("PATCH", f"{self._collection}/{self._name}", body=contents)
        except ApiError as error:
            if error.status != 404:
                raise
            config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self._name}, **contents}
            await self._api.request("POST", self._collection, body=config_map)


class SecretFiles(_Secret):
    """CA files in a Secret."""

    async def read(self) -> Mapping[str, bytes]:
        reply = await self._api.get_if_present(self._path)
        if reply is None:
            return {}
        files = {name: data for name, data in _decoded(reply.body).items() if name in FILE_NAMES}
        if not files:
            raise CitadelError(f"{self} holds no CA files: its keys should be those of Istio's `cacerts`, or tls.crt's")
        generated = self._name == "istio-ca-secret" and reply.body.get("type") == _ISTIO_ROOT_TYPE
        return {**files, ISTIO_GENERATED: b""} if generated else files

    async def create(self, files: Mapping[str, bytes]) -> None:
        try:
            await self._create(files)
        except ApiError as error:
            if error.status == 409:
                raise CitadelError(f"{self} exists: delete it first, or choose another name") from None
            raise


async def published_roots(api: Api, istio_namespace: str, config_map: str, trust_bundle: str) -> dict[str, bytes]:
    """Returns the roots that pods are given.

    istiod's own namespace speaks for the mesh. Others count only without it, since nobody deletes a stale copy.
    """
    found = {}
    if bundle := await api.get_if_present(f"/apis/certificates.k8s.io/v1/clustertrustbundles/{trust_bundle}"):
        found[f"ClusterTrustBundle {trust_bundle}"] = bundle.body["spec"]["trustBundle"].encode()
    params = {"fieldSelector": f"metadata.name={config_map}", "limit": "10"}
    for path in (f"/api/v1/namespaces/{istio_namespace}/configmaps", "/api/v1/configmaps"):
        for namespace, roots in () if found else (await api.page(path, params, _roots_in, timeout=TIMEOUT)).items:
            if roots:
                found[f"ConfigMap {namespace}/{config_map}"] = roots
    return found


async def _get(api: Api, path: str) -> Reply | None:
    try:
        return await api.get_if_present(path)
    except ApiError as error:
        if error.status == 403:
            raise Forbidden(str(error)) from None
        raise


def _roots_in(config_map: Json) -> tuple[str, bytes]:
    return config_map["metadata"]["namespace"], config_map.get("data", {}).get(ROOTS_FILE, "").strip().encode()


def _encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(data).decode() for name, data in files.items()}


def _decoded(secret: Json) -> dict[str, bytes]:
    return {name: base64.b64decode(text or "") for name, text in (secret.get("data") or {}).items()}
