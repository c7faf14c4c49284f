"""The X.509 half of the SPIFFE Workload API. The other methods answer UNIMPLEMENTED."""

from collections.abc import Callable, Iterable

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from citadel._proto.workload_pb2 import X509SVID, X509BundlesResponse, X509SVIDResponse
from citadel.agent.catalog import PATIENCE, Catalog

_HEADER = "workload.spiffe.io"


def workload_handler(catalog: Catalog) -> grpc.GenericRpcHandler:
    methods = {"FetchX509SVID": _streaming(catalog, _svid), "FetchX509Bundles": _streaming(catalog, _bundles)}
    return grpc.method_handlers_generic_handler("SpiffeWorkloadAPI", methods)


def _streaming(catalog: Catalog, build: Callable[[Catalog], bytes | None]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def stream(request: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        # The standard asks for this header so that a program tricked into forwarding a request cannot fetch a key.
        if [value for key, value in context.invocation_metadata() or () if key == _HEADER] != ["true"]:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"send the header '{_HEADER}: true'")
        await catalog.changes.until(lambda: build(catalog), PATIENCE)
        if not build(catalog):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the agent has no valid certificate: its log says why")
        sent = None
        with catalog.changes.listen() as changed:
            while True:
                changed.clear()
                if (message := build(catalog)) and message != sent:
                    await context.write(message)
                    sent = message
                await changed.wait()

    return grpc.unary_stream_rpc_method_handler(stream)


def _svid(catalog: Catalog) -> bytes | None:
    if not (identity := catalog.valid_identity()):
        return None
    svid = X509SVID(
        spiffe_id=str(identity.spiffe_id),
        x509_svid=b"".join(_der(identity.chain)),
        x509_svid_key=identity.key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
        bundle=b"".join(_der(identity.roots)),
    )
    return X509SVIDResponse(svids=[svid], crl=_der(catalog.crls)).SerializeToString()


def _bundles(catalog: Catalog) -> bytes | None:
    if not (identity := catalog.identity):
        return None
    bundles = {f"spiffe://{identity.spiffe_id.trust_domain}": b"".join(_der(identity.roots))}
    return X509BundlesResponse(bundles=bundles, crl=_der(catalog.crls)).SerializeToString()


def _der(items: Iterable[x509.Certificate | x509.CertificateRevocationList]) -> list[bytes]:
    return [item.public_bytes(Encoding.DER) for item in items]
