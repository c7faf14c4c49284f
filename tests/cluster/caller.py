"""Runs in a pod, and asks for certificates without end. It prints one JSON line for each call.

Each call has a connection of its own, and none is tried again. The verifier is not Citadel's.
"""

import hashlib
import json
import time
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.verification import ExtensionPolicy, PolicyBuilder, Store, VerificationError

from citadel._proto.ca_pb2 import IstioCertificateRequest, IstioCertificateResponse

ADDRESS = "citadel.istio-system.svc:15012"
METHOD = "/istio.v1.auth.IstioCertificateService/CreateCertificate"
MOUNTED = Path("/mounted")
PAUSE_SECONDS = 0.1


def request(csr):
    """Returns the leaf, the intermediates and the roots."""
    tls = grpc.ssl_channel_credentials((MOUNTED / "root-cert.pem").read_bytes())
    headers = [("authorization", f"Bearer {(MOUNTED / 'token').read_text()}")]
    with grpc.secure_channel(ADDRESS, tls, [("grpc.enable_retries", 0)]) as channel:
        call = channel.unary_unary(
            METHOD, IstioCertificateRequest.SerializeToString, IstioCertificateResponse.FromString
        )
        reply = call(IstioCertificateRequest(csr=csr), metadata=headers, timeout=10)
    *chain, roots = (tuple(x509.load_pem_x509_certificates(each.encode())) for each in reply.cert_chain)
    return chain[0][0], tuple(link for links in chain[1:] for link in links), roots


def verify(leaf, intermediates, roots, now):
    policies = {"ca_policy": ExtensionPolicy.webpki_defaults_ca(), "ee_policy": ExtensionPolicy.permit_all()}
    builder = PolicyBuilder().store(Store(list(roots))).time(now).extension_policies(**policies)
    builder.build_client_verifier().verify(leaf, list(intermediates))


def call_and_check(csr, peers):
    """`peers` has the last leaf of each kind of reply. The new leaf and each unexpired one must accept each other."""
    leaf, intermediates, roots = request(csr)
    now = datetime.now(UTC)
    peers[leaf.issuer, intermediates, roots] = leaf
    for (_, peer_intermediates, peer_roots), peer in peers.items():
        if now < peer.not_valid_after_utc:
            verify(leaf, intermediates, peer_roots, now)
            verify(peer, peer_intermediates, roots, now)
    (name,) = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    der = serialization.Encoding.DER
    return {"identity": name.value, "roots": [hashlib.sha256(root.public_bytes(der)).hexdigest() for root in roots]}


def main():
    key, peers = ec.generate_private_key(ec.SECP256R1()), {}
    csr = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    while True:
        try:
            result = call_and_check(csr.public_bytes(serialization.Encoding.PEM).decode(), peers)
        except grpc.RpcError as error:
            result = {"error": error.code().name, "detail": error.details()}
        except VerificationError as error:
            result = {"error": "REJECTED_BY_A_PEER", "detail": str(error)}
        print(json.dumps({"at": time.strftime("%T"), **result}), flush=True)
        time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    main()
