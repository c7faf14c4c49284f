"""One request's way from credentials to certificate: authenticate, authorise, check the CSR, sign."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cryptography import x509

from citadel.auth.caller import Credentials, Grant
from citadel.auth.deny import check_not_denied
from citadel.auth.gatekeeper import Gatekeeper
from citadel.durations import format_duration, utc_now
from citadel.errors import InvalidRequest, Unauthenticated, Unavailable
from citadel.pki.certificates import name_of
from citadel.pki.csr import VerifiedCsr, verify_csr
from citadel.pki.leaf import Validity
from citadel.pki.paths import Certificates, InvalidPath, verify_leaf
from citadel.server.batches import next_step
from citadel.trust.issuer import Issuer
from citadel.trust.replica import Replica
from citadel.trust.state import Epoch, State

_TOKEN_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Issued:
    at: datetime
    grant: Grant
    csr: VerifiedCsr
    leaf: x509.Certificate
    epoch: Epoch
    reply_tail: tuple[str, ...]
    peer: str


class Issuance:
    def __init__(
        self, replica: Replica, gatekeeper: Gatekeeper, default_lifetime: timedelta, max_lifetime: timedelta
    ) -> None:
        self._replica, self._gatekeeper = replica, gatekeeper
        self._default_lifetime, self._max_lifetime = default_lifetime, max_lifetime
        # Its own thread, so that a token that hangs holds up nothing else.
        self._token_thread = ThreadPoolExecutor(1, "token")

    async def authenticate(self, credentials: Credentials) -> Grant:
        now = utc_now()
        state = self._replica.current(now).state
        if credentials.certificate:
            credentials = replace(credentials, chain=_issuing_path(credentials.certificate, state, now))
        return await self._gatekeeper.admit(credentials, now)

    async def issue(self, grant: Grant, csr_pem: str, seconds: int, peer: str) -> Issued:
        await next_step()
        now = utc_now()
        check_not_denied(self._replica.current(now).state.denials, grant, now)
        csr = verify_csr(csr_pem)
        await next_step()
        state, issuer, now, end = await self._replica.issuer_for(self._lifetime(seconds))
        validity = Validity.between(now, end)
        if issuer.in_token:
            leaf = await self._sign_in_token(issuer, grant, csr, validity)
        else:
            leaf = issuer.signer.sign_workload(grant.identity, csr, validity)
        return Issued(now, grant, csr, leaf, state.newest, issuer.reply_tail, peer)

    def _lifetime(self, seconds: int) -> timedelta:
        if seconds > self._max_lifetime.total_seconds():
            detail = f"{seconds} s is over the longest lifetime, {format_duration(self._max_lifetime)}"
            raise InvalidRequest("ttl_too_long", detail, "lower SECRET_TTL, or raise MAX_WORKLOAD_CERT_TTL")
        return timedelta(seconds=seconds) if seconds > 0 else self._default_lifetime

    async def _sign_in_token(
        self, issuer: Issuer, grant: Grant, csr: VerifiedCsr, validity: Validity
    ) -> x509.Certificate:
        signing = self._token_thread.submit(issuer.signer.sign_workload, grant.identity, csr, validity)
        try:
            async with asyncio.timeout(_TOKEN_SECONDS):
                return await asyncio.wrap_future(signing)
        except TimeoutError:
            detail = f"the token did not sign within {_TOKEN_SECONDS} s"
            raise Unavailable("token_unavailable", detail, "check the token") from None


def _issuing_path(certificate: x509.Certificate, state: State, now: datetime) -> Certificates:
    """TLS checked it once, against roots that others may sign under too. A connection can outlast both facts."""
    authorities = [epoch.answer.authority for epoch in state.live(now)]
    paths = {authority.signer: authority.path for authority in authorities}
    try:
        return paths[verify_leaf(certificate, (), list(paths), state.policy.trust_domain, now)[0]]
    except InvalidPath:
        detail = f"{name_of(certificate)} has expired, or was not issued by a signer that is still in use"
        raise Unauthenticated("certificate_not_current", detail, "join again with a token") from None
