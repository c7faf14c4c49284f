"""Loads an API server's address and credentials from a pod's service account, a kubeconfig or a remote Secret.

Files are read in threads, as credentials are loaded again while the CA serves.
"""

import asyncio
import base64
import re
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import incluster_config
from kubernetes.aio.config.config_exception import ConfigException
from kubernetes.aio.config.exec_provider import ExecProvider
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from citadel.errors import CitadelError
from citadel.http_client import in_no_proxy_network, tls_context
from citadel.kube.decoding import MALFORMED

_OTHER_CREDENTIALS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")
_MAX_BYTES = 64 * 1024
_CLUSTER_FIELDS = ("server", "certificate-authority-data", "tls-server-name", "proxy-url")
_USER_FIELDS = ("token", "client-certificate-data", "client-key-data")
_HARMLESS_FIELDS = ("extensions", "disable-compression")


class CredentialsError(CitadelError):
    """The credentials cannot be loaded. The message quotes none of them."""


@dataclass(frozen=True, slots=True)
class Access:
    """The result of loading the credentials once: all that a request needs."""

    host: str
    authorization: str | None
    transport: RESTClientObject
    # Everything that the transport was built from: while it is the same, connections are kept.
    fingerprint: tuple[object, ...]
    has_credentials: bool


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """An API server and its credentials as plain data, which can name no file and no program."""

    server: str
    server_name: str | None = None
    proxy: str | None = None
    roots: str | None = None
    token: str | None = None
    certificate_and_key: str | None = None


async def load_own(kubeconfig: Path | None) -> Access:
    """Loads the operator's own kubeconfig or, given None, the pod's service account."""
    source = f"the kubeconfig {kubeconfig}" if kubeconfig else "this pod's service account"
    settings = Configuration()
    try:
        if kubeconfig is None:
            await asyncio.to_thread(incluster_config.load_incluster_config, settings, try_refresh_token=False)
        else:
            await _load_kubeconfig(kubeconfig, settings)
        return await asyncio.to_thread(_access, settings)
    except _PluginFailed as error:
        raise CredentialsError(f"cannot use {source}: {error}; run it by hand to see why") from None
    except UnicodeDecodeError:
        raise CredentialsError(f"cannot use {source}: it or its token file is not UTF-8; save it as UTF-8") from None
    except Exception as error:  # The loaders raise whatever a malformed file leads them into.
        # Their messages can quote the file, credentials and all.
        quotable = isinstance(error, OSError) or (not kubeconfig and type(error) is ConfigException)
        cause = str(error) if quotable else "it has no usable current context"
        fix = "check it with `kubectl config view`" if kubeconfig else "outside a pod use --kubeconfig"
        raise CredentialsError(f"cannot use {source}: {cause.rstrip('.')}; {fix}") from None


async def load_endpoint(endpoint: Endpoint) -> Access:
    return await asyncio.to_thread(_endpoint_access, endpoint)


def _endpoint_access(endpoint: Endpoint) -> Access:
    settings = Configuration(
        host=endpoint.server.rstrip("/"),
        tls_server_name=endpoint.server_name,
        proxy=endpoint.proxy,
        ca_cert_data=endpoint.roots,
        api_key={"BearerToken": f"Bearer {endpoint.token}"} if endpoint.token else None,
    )
    try:
        if endpoint.certificate_and_key is None:
            return _access(settings)
        # The ssl module loads a client key only from a file.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(endpoint.certificate_and_key)
            file.flush()
            settings.cert_file = file.name
            return _access(settings)
    except (OSError, ValueError, TypeError) as error:
        raise CredentialsError(f"cannot load the certificates for {endpoint.server}: {error}") from None


def _access(settings: Configuration) -> Access:
    if not settings.host.startswith("https://"):
        raise OSError("its server is not an https:// address")
    files = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
    fingerprint = (
        settings.host,
        settings.tls_server_name,
        settings.proxy,
        settings.verify_ssl,
        *(Path(name).read_bytes() for name in files if name),
    )
    settings.client_session_kwargs = {"trust_env": not in_no_proxy_network(settings.host)}
    transport = RESTClientObject(settings)
    transport.ssl_context = _tls_context(settings)
    # The library has read the token file, and kept any byte-order mark.
    scheme, _, token = settings.api_key.get("BearerToken", "").partition(" ")
    token = token.removeprefix("\ufeff").strip()
    authorization = f"{scheme} {token}" if token else None
    return Access(settings.host, authorization, transport, fingerprint, bool(token or settings.cert_file))


def _tls_context(settings: Configuration) -> ssl.SSLContext:
    context = tls_context(cast(str | None, settings.ca_cert_data), roots_file=settings.ssl_ca_cert)
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:  # The operator's own kubeconfig says insecure-skip-tls-verify.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class _PluginFailed(CitadelError):
    """An `exec` plugin gave no credentials. The message names it, and quotes nothing that it printed."""


async def _load_kubeconfig(path: Path, settings: Configuration) -> None:
    loader = await asyncio.to_thread(_Loader, path)
    # The plugin runs on the event loop, where a request that times out can stop waiting for it.
    await loader.run_plugin()
    # The library's coroutine reads and writes files, so it gets a thread and a loop of its own.
    await asyncio.to_thread(lambda: asyncio.run(loader.load_and_set(settings)))  # type: ignore[no-untyped-call]


class _Loader(KubeConfigLoader):
    """The library's loader, except that a missing file or a failed `exec` plugin is an error."""

    _user: Any

    def __init__(self, path: Path) -> None:
        path.open("rb").close()  # The library takes a missing file for an empty one.
        super().__init__(KubeConfigMerger(str(path)).config, config_base_path=None)  # type: ignore[no-untyped-call]

    async def run_plugin(self) -> None:
        """Puts the credentials that the `exec` plugin gives, if there is one, into the user's entry."""
        # The library prefers these two providers to a plugin.
        if not self._user or "exec" not in self._user or self.provider in ("gcp", "oidc"):
            return
        try:
            self._user.value.update(await _run(self._user["exec"]))
        except _PluginFailed:
            if not any(self._user.safe_get(name) for name in _OTHER_CREDENTIALS):
                raise

    async def load_from_exec_plugin(self) -> bool:
        """Returns False, so that the library goes on to read the entry that `run_plugin` has filled in."""
        return False


async def _run(plugin: Any) -> dict[str, str]:
    """Runs an `exec` plugin, and returns its credentials as the fields of a kubeconfig's user."""
    cause = "gave no credentials"
    try:
        status = await ExecProvider(plugin).run()  # type: ignore[no-untyped-call]
        fields = {"token": status["token"]} if status.get("token") else {}
        if status.get("clientCertificateData"):
            fields["client-certificate-data"] = base64.b64encode(status["clientCertificateData"].encode()).decode()
            fields["client-key-data"] = base64.b64encode(status["clientKeyData"].encode()).decode()
        if fields:
            return fields
    except OSError as error:
        cause = f"cannot be run ({error.strerror})"
    except (ConfigException, KeyError, TypeError, AttributeError) as error:
        if exited := re.match(r"exec: process returned (-?\d+)", str(error)):
            cause = f"exited with status {exited[1]}"
    raise _PluginFailed(f"its exec plugin {plugin.safe_get('command')!r} {cause}")


def read_kubeconfig(data: bytes) -> Endpoint:
    """Reads a remote cluster's kubeconfig, and accepts only inline credentials.

    It is not trusted, and an ordinary kubeconfig can run programs and read any file. No message quotes a value, as
    any of them may be a credential.
    """
    if len(data) > _MAX_BYTES:
        raise CitadelError("its kubeconfig is over the limit of 64 KiB: keep only the one cluster")
    try:
        config = yaml.safe_load(data)
        context = _named(config, "context", config["current-context"])
        cluster = _only(_named(config, "cluster", context["cluster"]), _CLUSTER_FIELDS)
        user = _only(_named(config, "user", context["user"]), _USER_FIELDS)
        certificate = _decoded(user, "client-certificate-data")
        endpoint = Endpoint(
            server=cluster["server"],
            server_name=cluster.get("tls-server-name"),
            proxy=cluster.get("proxy-url"),
            roots=_decoded(cluster, "certificate-authority-data"),
            token=user.get("token"),
            certificate_and_key=certificate and f"{certificate}\n{_decoded(user, 'client-key-data')}",
        )
    except (yaml.YAMLError, RecursionError, *MALFORMED):
        raise CitadelError(
            "its kubeconfig is malformed, or has no current context: make it with `istioctl create-remote-secret`"
        ) from None
    if not endpoint.server.startswith("https://"):
        raise CitadelError("its kubeconfig names a server without TLS: give an https:// address")
    if "@" in endpoint.server:  # Errors quote the address.
        raise CitadelError("its kubeconfig has a user name in the server's address: remove it, and give a token")
    return endpoint


def _named(config: Any, kind: str, name: object) -> Any:
    if not isinstance(name, str):
        raise TypeError
    (entry,) = (entry for entry in config[f"{kind}s"] if entry["name"] == name)
    return entry[kind]


def _only(section: Any, allowed: tuple[str, ...]) -> dict[str, str]:
    fields = {name: value for name, value in section.items() if value and name not in _HARMLESS_FIELDS}
    for name, value in fields.items():
        if name not in allowed:
            raise CitadelError(
                f"its kubeconfig uses {name!r:.40}, which is not safe here: use only {', '.join(allowed)}"
            )
        if not isinstance(value, str):
            raise TypeError
    return fields


def _decoded(section: dict[str, str], name: str) -> str | None:
    return base64.b64decode(section[name]).decode("utf-8-sig") if name in section else None
