"""Authenticates tokens from the OpenID Connect issuer that JWT_RULE names."""

import asyncio
import json
import time
from datetime import datetime, timedelta
from typing import Any

import aiohttp
import jwt

from citadel.auth.bulkhead import Bulkhead
from citadel.auth.caller import Credentials, Grant
from citadel.auth.settings import AuthSettings, JwtRule, check_key_url
from citadel.auth.tokens import (
    JwksCache,
    KeySet,
    Token,
    check_algorithm,
    check_audience,
    check_dates,
    check_signature,
    identity_of,
)
from citadel.errors import CitadelError, Unauthenticated, Unavailable
from citadel.http_client import open_session, read_body, tls_context
from citadel.pki.spiffe import SpiffeId
from citadel.trust.denials import in_force
from citadel.trust.state import State

_MAX_DOCUMENT_BYTES = 1024 * 1024
_TIMEOUT = aiohttp.ClientTimeout(total=5)


class OidcAuthenticator:
    """Admits a caller by a token of the OIDC issuer. `jwks.run` must be running, to fetch the issuer's keys."""

    def __init__(self, rule: JwtRule, settings: AuthSettings) -> None:
        self.rule = rule
        self.jwks = JwksCache(self._fetch_keys, 2 * settings.watch_period)
        self._settings = settings
        self._refetches: Bulkhead[None] = Bulkhead("a fetch of the JWT_RULE issuer's keys", running=1, queue=32)

    async def authenticate(self, credentials: Credentials, state: State, now: datetime) -> Grant | None:
        token = credentials.token
        if token is None or token.issuer != self.rule.issuer:
            return None
        identity = await self._verify(token, credentials.peer, now)
        # The issuer may be a cluster, whose pods must not escape the denial of their node.
        pod, node = token.bound_to("pod"), token.bound_to("node")
        if pod and not node and any(denial.kind == "node" for denial in in_force(state.denials, now)):
            detail = f"a node is on the deny list, and the token of pod {pod!r:.300} does not say where it runs"
            raise Unauthenticated("denied", detail, "let this CA check it with its cluster, which knows the node")
        return Grant(identity, identity, "oidc", pod=pod, node=node)

    async def _verify(self, token: Token, peer: str, now: datetime) -> SpiffeId:
        check_algorithm(token)
        if not self._key_for(token):
            started = time.monotonic()
            await self._refetches.run(None, peer, self.jwks.refetched)
            now += timedelta(seconds=time.monotonic() - started)
        key = self._key_for(token)
        if key is None and self.jwks.problem:
            raise Unavailable("auth_unavailable", self.jwks.problem, "check the issuer, and JWT_RULE")
        if key is None:
            detail = f"{self.rule.issuer} publishes no key with the ID {token.key_id!r:.100}"
            raise Unauthenticated("token_signature", detail, "check jwks_uri in JWT_RULE")
        check_signature(token, key)
        check_dates(token, now)
        check_audience(token.claims.get("aud"), self.rule.audiences, "JWT_RULE")
        return identity_of(token.claims.get("sub"), self._settings.trust_domain)

    def _key_for(self, token: Token) -> jwt.PyJWK | None:
        if self.jwks.age() > self._settings.max_staleness:
            return None
        keys = self.jwks.current.keys
        # An issuer with only one key need not name it.
        return next(iter(keys.values())) if len(keys) == 1 and not token.key_id else keys.get(token.key_id)

    async def _fetch_keys(self) -> KeySet:
        issuer = self.rule.issuer
        if not (url := self.rule.jwks_uri):
            discovery = await _fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if discovery.get("issuer") != issuer:
                raise CitadelError(f"{issuer} calls itself {discovery.get('issuer')!r:.200}")
            url = check_key_url(discovery.get("jwks_uri"))
        return KeySet.parse(issuer, await _fetch(url))


async def _fetch(url: str) -> dict[str, Any]:
    try:
        # A redirect could lead from HTTPS to plain HTTP.
        async with (
            open_session(url, await asyncio.to_thread(tls_context), timeout=_TIMEOUT) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise ValueError(f"the status is {response.status}")
            data = await read_body(response, _MAX_DOCUMENT_BYTES)
        document = json.loads(data)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError, aiohttp.ClientError) as error:
        raise CitadelError(f"cannot fetch {url}: {str(error) or 'timed out'}") from None
    return document
