"""Which upstream CA signs the intermediates, and how it is reached. The command line imports this, so it is light."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from citadel.errors import CitadelError

CERT_MANAGER_GROUP = "cert-manager.io"
AUTH_MOUNT = "kubernetes"
LIFETIME = timedelta(days=30)
TIMEOUT = timedelta(seconds=30)

_OWN_KINDS = {"issuer": "Issuer", "clusterissuer": "ClusterIssuer"}
_DNS_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_ISSUER_REF = re.compile(rf"([A-Za-z][A-Za-z0-9]{{0,62}})(?:\.({_DNS_NAME}))?/({_DNS_NAME})")
_VAULT_SEGMENT = re.compile(r"\w[\w.@-]{0,127}", re.ASCII)


@dataclass(frozen=True, slots=True)
class KubernetesLogin:
    """A login at Vault's Kubernetes auth method, with a service account's token."""

    role: str
    jwt_file: Path
    mount: str = AUTH_MOUNT


@dataclass(frozen=True, slots=True)
class VaultSettings:
    """A PKI mount of Vault or OpenBao."""

    address: str
    mount: str
    login: KubernetesLogin | Path
    """A path names a file that holds a Vault token."""
    issuer: str = ""
    """One of the mount's issuers. If it is empty, the mount's default signs."""
    ca_file: Path | None = None
    namespace: str = ""


@dataclass(frozen=True, slots=True)
class IssuerRef:
    """An issuer that takes cert-manager's CertificateRequests."""

    kind: str
    name: str
    group: str = CERT_MANAGER_GROUP

    @classmethod
    def parse(cls, text: str) -> "IssuerRef":
        """Reads KIND/NAME, or KIND.GROUP/NAME for an external issuer."""
        if not (match := _ISSUER_REF.fullmatch(text)):
            raise CitadelError(f"{text[:300]!r} is not an issuer: write it like cert-manager:ClusterIssuer/corporate")
        kind, group, name = match[1], match[2] or CERT_MANAGER_GROUP, match[3]
        if group != CERT_MANAGER_GROUP:
            return cls(kind, name, group)
        if kind.lower() not in _OWN_KINDS:
            raise CitadelError(
                f"{kind} is neither Issuer nor ClusterIssuer: name an external issuer as cert-manager:KIND.GROUP/NAME"
            )
        return cls(_OWN_KINDS[kind.lower()], name)

    def __str__(self) -> str:
        return f"{self.kind}{'' if self.group == CERT_MANAGER_GROUP else f'.{self.group}'}/{self.name}"


@dataclass(frozen=True, slots=True)
class Program:
    """A program that turns a CSR into a chain."""

    path: str
    """A name without a slash is looked for in PATH."""


@dataclass(frozen=True, slots=True)
class UpstreamSettings:
    """The upstream CA, and what is asked of it."""

    name: str
    """The text of --upstream, such as `vault:pki`."""
    source: VaultSettings | IssuerRef | Program
    lifetime: timedelta = LIFETIME
    roots: Path | None = None
    """The only roots that an answer may chain to."""
    timeout: timedelta = TIMEOUT


def parse_vault_path(flag: str, text: str) -> str:
    """Returns a mount, a namespace or an issuer's name without the slashes around it, and safe to put in a URL."""
    path = text.strip().strip("/")
    if not all(_VAULT_SEGMENT.fullmatch(segment) for segment in path.split("/")):
        raise CitadelError(f"{flag}: {text[:300]!r} is not a name in Vault: use letters, digits, '-', '_' and '.'")
    return path


def parse_vault_address(text: str) -> str:
    """Returns the URL if a token can be sent there safely. No error repeats it, since it may hold a password."""
    address, example = text.strip().rstrip("/"), "write it like https://vault.example.com:8200"
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", address):
        raise CitadelError(f"--vault-addr (VAULT_ADDR) is not a URL: {example}")
    if set(address) & set("@?#\\"):
        raise CitadelError(f"--vault-addr (VAULT_ADDR) has a user name, a query or a fragment: {example}")
    if parts.scheme == "http" and not is_loopback(address):
        raise CitadelError(
            "--vault-addr (VAULT_ADDR) is plain HTTP to another machine, which would show the token to the network: "
            "use https://, or a Vault proxy on 127.0.0.1"
        )
    return address


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
