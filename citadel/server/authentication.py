"""Builds the part of the server that decides who is calling."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from cryptography import x509
from prometheus_client import CollectorRegistry

from citadel.auth.caller import Credentials, Grant
from citadel.auth.join import verify_join_token
from citadel.errors import Unauthenticated

if TYPE_CHECKING:
    from citadel.kube.client import Api


@dataclass(frozen=True)
class AuthSettings:
    trust_domain: str = "cluster.local"
    max_staleness: timedelta = timedelta(minutes=10)
    istio_namespace: str = "istio-system"


class Gatekeeper:
    def __init__(self, settings: AuthSettings, join_key: Callable[[], bytes]) -> None:
        self._settings = settings
        self._join_key = join_key

    async def admit(self, credentials: Credentials, now: datetime) -> Grant:
        """Raises a `Refusal` unless the caller may have a certificate."""
        if credentials.impersonate:
            raise Unauthenticated("impersonation_disabled", "no account may ask for another's identity")
        for name, value in credentials.headers:
            if name == "authorization" and isinstance(value, str) and value.startswith("Bearer "):
                token = value.removeprefix("Bearer ")
                identity = verify_join_token(self._join_key(), token, self._settings.trust_domain, now)
                return Grant(identity, identity, "join-token")
        raise Unauthenticated("no_credentials", "the request has no bearer token")

    def unready(self) -> str | None:
        """Called from another thread."""
        return None


@asynccontextmanager
async def open_gatekeeper(
    settings: AuthSettings,
    *,
    api: "Api | None",
    registry: CollectorRegistry,
    join_key: Callable[[], bytes],
    crls: Callable[[], Sequence[x509.CertificateRevocationList]],
) -> AsyncIterator[Gatekeeper]:
    """Returns at once, whether or not the cluster answers. The callables read the current trust state."""
    yield Gatekeeper(settings, join_key)
