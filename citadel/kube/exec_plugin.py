"""Loads a kubeconfig as the `kubernetes` library does, except that a failed `exec` plugin is an error."""

import base64
import re
from pathlib import Path
from typing import Any

from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.config.config_exception import ConfigException
from kubernetes.aio.config.exec_provider import ExecProvider
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from citadel.errors import CitadelError

_OTHER_CREDENTIALS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")


class PluginFailed(CitadelError):
    """The message names the plugin, and quotes nothing that it printed."""


async def load_kubeconfig(path: Path, settings: Configuration) -> None:
    path.open("rb").close()  # The library takes a missing file for an empty one.
    config = KubeConfigMerger(str(path)).config  # type: ignore[no-untyped-call]
    await _Loader(config, config_base_path=None).load_and_set(settings)  # type: ignore[no-untyped-call]


class _Loader(KubeConfigLoader):
    _user: Any

    async def load_from_exec_plugin(self) -> bool:
        """Puts what the plugin gives into the user's entry. False has the library go on to read that entry."""
        try:
            self._user.value.update(await _run(self._user["exec"]))
        except PluginFailed:
            if not any(self._user.safe_get(name) for name in _OTHER_CREDENTIALS):
                raise
        return False


async def _run(plugin: Any) -> dict[str, str]:
    """The plugin's credentials, as the fields of a kubeconfig's user."""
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
    raise PluginFailed(f"its exec plugin {plugin.safe_get('command')!r} {cause}")
