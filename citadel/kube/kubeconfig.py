"""A remote cluster's kubeconfig, which is untrusted: an ordinary one can run programs and read any file."""

import base64
from typing import Any

import yaml

from citadel.errors import CitadelError
from citadel.kube.client import Endpoint
from citadel.kube.informer import MALFORMED

_MAX_BYTES = 64 * 1024
_CLUSTER_FIELDS = ("server", "certificate-authority-data", "tls-server-name", "proxy-url")
_USER_FIELDS = ("token", "client-certificate-data", "client-key-data")
_HARMLESS_FIELDS = ("extensions", "disable-compression")


def read_kubeconfig(data: bytes) -> Endpoint:
    """No message quotes a value, as any of them may be a credential."""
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
