"""Fetches a partner's bundle, by the profile `https_web` or `https_spiffe`."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urljoin

import aiohttp
from cryptography import x509

from citadel.addresses import check_https_url
from citadel.errors import CitadelError
from citadel.http_client import open_session, read_body, tls_context
from citadel.pki.bundles import Bundle, parse_bundle
from citadel.pki.certificates import UNREADABLE, certificates_pem, extension
from citadel.pki.spiffe import trust_domain_of
from citadel.trust.state import Partner

MAX_REPLY_BYTES = 1 << 20
MAX_REDIRECTS = 3
TIMEOUT_SECONDS = 20
# A compressed reply could be far larger than the limit once it is unpacked.
_HEADERS = {"Accept-Encoding": "identity"}
_REDIRECTS = (301, 302, 303, 307, 308)
_SPIFFE_FIX = "check --endpoint-id; if the partner has replaced its root at once, add it again with the new --bundle"
_WEB_FIX = "give --web-roots if a private CA signed it, or --endpoint-id and --bundle if it is an SVID"


async def fetch_bundle(partner: Partner) -> Bundle:
    """A redirect's target is verified like the first URL, and is not remembered."""
    url = partner.url
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            context = await asyncio.to_thread(_tls_context, partner)
            for _ in range(MAX_REDIRECTS + 1):
                async with (
                    open_session(url, context, auto_decompress=False) as session,
                    session.get(url, allow_redirects=False, headers=_HEADERS) as reply,
                ):
                    if reply.status == 200:
                        return parse_bundle("its reply", await read_body(reply, MAX_REPLY_BYTES), partner.domain)
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        raise CitadelError(f"the status is {reply.status}")
                    url = check_https_url("its redirect", urljoin(url, reply.headers["Location"]))
            raise CitadelError(f"it redirects more than {MAX_REDIRECTS} times")
    except aiohttp.ClientConnectorCertificateError as error:
        reason = getattr(error.certificate_error, "verify_message", "no reason given")
        cause = f"its certificate is refused ({reason}): {_fix(partner, await _ids_shown_at(url))}"
    except aiohttp.ClientConnectorError as error:  # Its own text has an object's address, which would never repeat.
        cause = f"no connection to {error.host}:{error.port} ({str(error.os_error) or 'it was closed'})"
    except (CitadelError, OSError, ValueError, aiohttp.ClientError) as error:
        cause = str(error) or f"no answer in {TIMEOUT_SECONDS} s"
    raise CitadelError(f"cannot fetch {partner.url}: {cause}")


def _tls_context(partner: Partner) -> ssl.SSLContext:
    if not partner.endpoint_id:
        return tls_context(certificates_pem(partner.web_roots).decode() or None)
    if not (partner.bundle and partner.bundle.roots):
        raise CitadelError("its last bundle has no root to verify it with: add the partner again, with --bundle")

    def check(uris: list[str], is_ca: bool) -> None:
        if uris != [partner.endpoint_id] or is_ca:
            error = ssl.SSLCertVerificationError()
            error.verify_message = (
                f"it is not a leaf for {partner.endpoint_id} alone, and names {' '.join(uris)[:200]!r}"
            )
            raise error

    # In this profile the SPIFFE ID takes the place of the host name.
    return _checking(tls_context(certificates_pem(partner.bundle.roots).decode()), check)


def _checking(context: ssl.SSLContext, check: Callable[[list[str], bool], None]) -> ssl.SSLContext:
    """Has `check` judge the leaf's URIs, and whether it is a CA, before anything is sent."""

    class Connection(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            check(*_about(self.getpeercert(binary_form=True) or b""))

    context.check_hostname, context.sslobject_class = False, Connection
    return context


def _about(der: bytes) -> tuple[list[str], bool]:
    try:
        leaf = x509.load_der_x509_certificate(der)
        names, constraints = extension(leaf, x509.SubjectAlternativeName), extension(leaf, x509.BasicConstraints)
        uris = names.get_values_for_type(x509.UniformResourceIdentifier) if names else []
    except UNREADABLE:
        return [], False
    return uris, bool(constraints and constraints.ca)


async def _ids_shown_at(url: str) -> list[str] | None:
    """Looks at a certificate that was refused, only to word the advice. The connection ends with the handshake."""
    shown = None

    def look(uris: list[str], is_ca: bool) -> None:
        nonlocal shown
        shown = [uri for uri in uris if trust_domain_of(uri)]
        raise ssl.SSLCertVerificationError

    context = _checking(await asyncio.to_thread(tls_context), look)
    context.verify_mode = ssl.CERT_NONE
    with suppress(OSError, aiohttp.ClientError):
        async with asyncio.timeout(TIMEOUT_SECONDS), open_session(url, context) as session:
            await session.head(url)
    return shown


def _fix(partner: Partner, shown: list[str] | None) -> str:
    if partner.endpoint_id and shown == []:
        return (
            "the endpoint shows a web certificate (https_web), so add the partner again without --endpoint-id, and "
            "with --web-roots if a private CA signed it"
        )
    if shown and not partner.endpoint_id:
        return f"the endpoint shows an SVID (https_spiffe) for {shown[0]:.200}, so {_WEB_FIX}"
    return _SPIFFE_FIX if partner.endpoint_id else _WEB_FIX
