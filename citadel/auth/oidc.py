"""Authenticates tokens from the OpenID Connect issuer that JWT_RULE names."""

import asyncio
import json
import time
from datetime import datetime, timedelta
from typing import Any

import aiohttp

from citadel.auth.bulkhead import Bulkhead
from citadel.auth.caller import Credentials, Grant
from citadel.auth.settings import EXACT_ISSUER, AuthSettings, JwtRule, check_key_url
from citadel.auth.tokens import (
    JwksCache,
    Key,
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
        if pod and not node and any(denial.kind == "node" for denial in in_force(state.access.denials, now)):
            detail = f"a node is on the deny list, and the token of pod {pod!r:.300} does not say where it runs"
            raise Unauthenticated("denied", detail, "let this CA check it with its cluster, which knows the node")
        return Grant(identity, identity, "oidc", pod=pod, node=node)

    async def _verify(self, token: Token, peer: str, now: datetime) -> SpiffeId:
        check_algorithm(token)
        if not any(key.signed(token) for key in self._keys_for(token)):
            # Unless the token names a known key, the issuer may have signed it with a new one.
            if not any(key.id and key.id == token.key_id for key in self._keys_for(token)):
                started = time.monotonic()
                await self._refetches.run(None, peer, self.jwks.refetched)
                now += timedelta(seconds=time.monotonic() - started)
                if self.jwks.problem:
                    raise Unavailable("auth_unavailable", self.jwks.problem, "check the issuer, and JWT_RULE")
            if not (keys := self._keys_for(token)):
                detail = f"{self.rule.issuer} publishes no usable key with the ID {token.key_id!r:.100}"
                raise Unauthenticated("token_signature", detail, "check jwks_uri in JWT_RULE")
            check_signature(token, keys)
        check_dates(token, now)
        check_audience(token.claims.get("aud"), self.rule.audiences, "JWT_RULE")
        return identity_of(token.claims.get("sub"), self._settings.trust_domain)

    def _keys_for(self, token: Token) -> list[Key]:
        """A key ID is only a hint, which either side may leave out."""
        if self.jwks.age() > self._settings.max_staleness:
            return []
        return [key for key in self.jwks.current.keys if not token.key_id or key.id in ("", token.key_id)]

    async def _fetch_keys(self) -> KeySet:
        issuer = self.rule.issuer
        if not (url := self.rule.jwks_uri):
            discovery = await _fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if discovery.get("issuer") != issuer:
                raise CitadelError(f"{issuer} calls itself {discovery.get('issuer')!r:.200}: {EXACT_ISSUER}")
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
    except aiohttp.ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", "it is not valid")
        raise CitadelError(
            f"cannot fetch {url}: its certificate is refused ({cause}): if a private CA signed it, "
            "set SSL_CERT_FILE to a file that holds that CA's root"
        ) from None
    except (OSError, ValueError, RecursionError, aiohttp.ClientError) as error:
        raise CitadelError(f"cannot fetch {url}: {str(error) or 'timed out'}") from None
    return document
