"""Picks the adapter that the settings name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from citadel.errors import CitadelError
from citadel.kube.client import Api
from citadel.upstream.base import Upstream
from citadel.upstream.cert_manager import CertManagerUpstream
from citadel.upstream.command import CommandUpstream
from citadel.upstream.settings import Program, UpstreamSettings, VaultSettings
from citadel.upstream.vault import VaultUpstream

_LONGEST_WAIT_SECONDS = 5


@asynccontextmanager
async def open_upstream(
    settings: UpstreamSettings, api: Api | None, namespace: str, owner: str = ""
) -> AsyncIterator[Upstream]:
    """Contacts nothing, so that a CA starts while its upstream is away.

    CertificateRequests go in `namespace`. `owner` names the trust state, as two CAs may share that namespace.
    """
    source = settings.source
    if isinstance(source, VaultSettings):
        yield VaultUpstream(source, settings.timeout.total_seconds())
    elif isinstance(source, Program):
        yield CommandUpstream(source)
    elif api is None:
        raise CitadelError(f"--upstream {settings.name} needs a cluster: pass --kubeconfig FILE or --in-cluster")
    else:
        # A wait for approval must end before the caller's deadline, or it would count as a failure.
        patience = min(_LONGEST_WAIT_SECONDS, settings.timeout.total_seconds() / 3)
        yield CertManagerUpstream(source, api, namespace, owner, patience)
