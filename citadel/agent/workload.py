"""The SPIFFE Workload API."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from google.protobuf.message import DecodeError

from citadel._proto.workload_pb2 import (
    JWTSVID,
    X509SVID,
    JWTBundlesResponse,
    JWTSVIDRequest,
    JWTSVIDResponse,
    ValidateJWTSVIDRequest,
    ValidateJWTSVIDResponse,
    X509BundlesResponse,
    X509SVIDResponse,
)
from citadel.agent.calls import Context, Handler, handler
from citadel.agent.catalog import PATIENCE, Catalog
from citadel.agent.client import NoJwtSvid
from citadel.agent.identity import Identity
from citadel.agent.jwt_svids import JwtSvids
from citadel.durations import utc_now
from citadel.errors import CitadelError, InvalidRequest
from citadel.pki.bundles import jwk_of
from citadel.pki.jwt_svid import InvalidJwt, check_audiences, validate
from citadel.pki.keys import PublicKey

_HEADER = "workload.spiffe.io"
_NOT_READY = "the agent has no valid certificate: its log says why"


def workload_handler(catalog: Catalog, tokens: JwtSvids) -> grpc.GenericRpcHandler:
    methods = {
        "FetchX509SVID": _streaming(catalog, _svid),
        "FetchX509Bundles": _streaming(catalog, _bundles),
        "FetchJWTBundles": _streaming(catalog, _jwt_bundles),
        "FetchJWTSVID": _unary(catalog, partial(_jwt_svid, tokens)),
        "ValidateJWTSVID": _unary(catalog, _validated),
    }
    return grpc.method_handlers_generic_handler("SpiffeWorkloadAPI", methods)


async def _check_header(context: Context) -> None:
    # The standard asks for this header so that a program tricked into forwarding a request cannot fetch a key.
    if [value for key, value in context.invocation_metadata() or () if key == _HEADER] != ["true"]:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"send the header '{_HEADER}: true'")


def _streaming(catalog: Catalog, build: Callable[[Catalog], bytes | None]) -> Handler:
    async def stream(request: bytes, context: Context) -> None:
        await _check_header(context)
        await catalog.changes.until(lambda: build(catalog), PATIENCE)
        if not build(catalog):
            await context.abort(grpc.StatusCode.UNAVAILABLE, _NOT_READY)
        sent = None
        with catalog.changes.listen() as changed:
            while True:
                changed.clear()
                if (message := build(catalog)) and message != sent:
                    await context.write(message)
                    sent = message
                await changed.wait()

    return handler(stream)


def _unary(catalog: Catalog, answer: Callable[[Identity, bytes], Awaitable[bytes]]) -> Handler:
    async def call(request: bytes, context: Context) -> bytes:
        await _check_header(context)
        await catalog.changes.until(catalog.valid_identity, PATIENCE)
        try:
            if not (identity := catalog.valid_identity()):
                raise CitadelError(_NOT_READY)
            return await answer(identity, request)
        except (DecodeError, InvalidJwt, InvalidRequest) as error:
            code, text = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except NoJwtSvid as error:
            code, text = grpc.StatusCode.PERMISSION_DENIED, str(error)
        except CitadelError as error:
            code, text = grpc.StatusCode.UNAVAILABLE, str(error)
        return await context.abort(code, text)

    return handler(call)


def _svid(catalog: Catalog) -> bytes | None:
    if not (identity := catalog.valid_identity()):
        return None
    svid = X509SVID(
        spiffe_id=str(identity.spiffe_id),
        x509_svid=b"".join(_der(identity.chain)),
        x509_svid_key=identity.key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
        bundle=b"".join(_der(identity.roots)),
    )
    reply = X509SVIDResponse(svids=[svid], crl=_der(catalog.crls), federated_bundles=_partners_roots(identity))
    return reply.SerializeToString(deterministic=True)


def _bundles(catalog: Catalog) -> bytes | None:
    if not (identity := catalog.identity):
        return None
    bundles = {
        f"spiffe://{identity.spiffe_id.trust_domain}": b"".join(_der(identity.roots)),
        **_partners_roots(identity),
    }
    return X509BundlesResponse(bundles=bundles, crl=_der(catalog.crls)).SerializeToString(deterministic=True)


def _partners_roots(identity: Identity) -> dict[str, bytes]:
    return {f"spiffe://{name}": b"".join(_der(each.roots)) for name, each in identity.partners.items() if each.roots}


def _jwt_bundles(catalog: Catalog) -> bytes | None:
    if not (identity := catalog.identity):
        return None
    bundles = {f"spiffe://{name}": _key_set(keys) for name, keys in identity.jwt_keys.items()}
    return JWTBundlesResponse(bundles=bundles).SerializeToString(deterministic=True)


def _key_set(keys: Mapping[str, PublicKey]) -> bytes:
    """A plain JWK set. JWT libraries skip a key that has a SPIFFE bundle's `use`."""
    return json.dumps({"keys": [{"kid": name, **jwk_of(key)} for name, key in keys.items()]}).encode()


async def _jwt_svid(tokens: JwtSvids, identity: Identity, message: bytes) -> bytes:
    request, own = JWTSVIDRequest.FromString(message), str(identity.spiffe_id)
    audiences = check_audiences(request.audience)
    if request.spiffe_id not in ("", own):
        raise NoJwtSvid(f"this agent serves only {own}")
    token = await tokens.token(identity, audiences)
    return JWTSVIDResponse(svids=[JWTSVID(spiffe_id=own, svid=token)]).SerializeToString()


async def _validated(identity: Identity, message: bytes) -> bytes:
    request = ValidateJWTSVIDRequest.FromString(message)
    if not (request.audience and request.svid):
        raise InvalidJwt("give the token, and the audience that it must be for")
    try:
        claims = validate(request.svid, request.audience, identity.jwt_keys, utc_now())
        reply = ValidateJWTSVIDResponse(spiffe_id=claims["sub"])
        reply.claims.update(claims)
        return reply.SerializeToString()
    except (InvalidJwt, OverflowError, RecursionError, ValueError) as error:
        cause = error if isinstance(error, InvalidJwt) else "its claims cannot be passed on"
        raise InvalidJwt(f"the token is refused: {cause}") from None


def _der(items: Iterable[x509.Certificate | x509.CertificateRevocationList]) -> list[bytes]:
    return [item.public_bytes(Encoding.DER) for item in items]
