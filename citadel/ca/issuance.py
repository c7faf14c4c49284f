"""One request's way from credentials to certificate: authenticate, authorise, check the CSR, sign."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from cryptography import x509

from citadel.auth.authenticator import AuthenticatorChain
from citadel.auth.caller import Credentials, Grant
from citadel.auth.deny import check_not_denied
from citadel.ca.reconciler import Reconciler
from citadel.durations import format_duration, utc_now
from citadel.errors import InvalidRequest, Unavailable
from citadel.keys.manager import in_hsm
from citadel.pki.builders import Validity
from citadel.pki.csr import VerifiedCsr, verify_csr
from citadel.server.batches import next_step
from citadel.trust.rules import leaf_end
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


@dataclass(slots=True)
class Request:
    credentials: Credentials
    csr: str
    seconds: int
    grant: Grant | None = None
    """Set once the caller is known, for the audit line of a refusal."""


class Issuance:
    def __init__(
        self,
        reconciler: Reconciler,
        authenticator: AuthenticatorChain,
        default_lifetime: timedelta,
        max_lifetime: timedelta,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._reconciler, self._authenticator, self._clock = reconciler, authenticator, clock
        self._default_lifetime, self._max_lifetime = default_lifetime, max_lifetime
        # Its own thread, so that a token that hangs holds up nothing else.
        self._token_thread = ThreadPoolExecutor(1, "token")
        self._token_turn = asyncio.Lock()

    async def issue(self, request: Request) -> Issued:
        """The state that judges a request signs it. If another arrives on the way, the request starts again."""
        may_wait = True
        while True:
            now = self._clock()
            state = self._reconciler.current(now).state
            request.grant = grant = await self._authenticator.admit(request.credentials, state, now)
            check_not_denied(state.denials, grant, now)
            await next_step()
            csr, lifetime = verify_csr(request.csr), self._lifetime(request.seconds)
            await next_step()
            if may_wait and await self._reconciler.make_room(lifetime):
                # Tokens expire and pods go in that time too. A wait that changed nothing is not repeated.
                may_wait = self._reconciler.current(self._clock()).state != state
            elif issued := await self._sign(state, grant, csr, lifetime, request.credentials.peer):
                return issued
            else:
                may_wait = True

    async def _sign(
        self, state: State, grant: Grant, csr: VerifiedCsr, lifetime: timedelta, peer: str
    ) -> Issued | None:
        """None if `state` is no longer the replica's."""
        is_slow = in_hsm(state.keys[state.newest.config.authority.key_id])
        # A request waits for the HSM before it looks at the state, so that none is signed by a state that has gone.
        async with self._turn_at_token() if is_slow else nullcontext():
            now = self._clock()
            snapshot = self._reconciler.current(now)
            if snapshot.state != state or snapshot.issuer is None:
                return None
            validity = Validity.between(now, leaf_end(state, lifetime, now))
            issuer = snapshot.usable_issuer()
            sign = partial(issuer.signer.sign_workload, grant.identity, csr, validity)
            leaf = await asyncio.wrap_future(self._token_thread.submit(sign)) if is_slow else sign()
        return Issued(now, grant, csr, leaf, state.newest, issuer.reply_tail, peer)

    def _lifetime(self, seconds: int) -> timedelta:
        if seconds > self._max_lifetime.total_seconds():
            detail = f"{seconds} s is over the longest lifetime, {format_duration(self._max_lifetime)}"
            raise InvalidRequest("ttl_too_long", detail, "lower SECRET_TTL, or raise MAX_WORKLOAD_CERT_TTL")
        return timedelta(seconds=seconds) if seconds > 0 else self._default_lifetime

    @asynccontextmanager
    async def _turn_at_token(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_TOKEN_SECONDS), self._token_turn:
                yield
        except TimeoutError:
            detail = f"the token did not sign within {_TOKEN_SECONDS} s"
            raise Unavailable("token_unavailable", detail, "check the token") from None
