"""A CA whose answers a test can spoil, or shape like istiod's. A token is simply NAMESPACE/ACCOUNT."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import grpc
from cryptography import x509

from citadel._proto.ca_pb2 import IstioCertificateRequest, IstioCertificateResponse
from citadel.addresses import Address
from citadel.agent.identity import Identity
from citadel.durations import utc_now
from citadel.pki.builders import Validity
from citadel.pki.certificates import certificates_pem
from citadel.pki.csr import VerifiedCsr, verify_csr
from citadel.pki.keys import generate_key, key_pem
from citadel.pki.spiffe import SpiffeId
from tests.testbed.builders import LeafSigner, make_root
from tests.testbed.process import free_port

DAY = timedelta(days=1)
WEB = SpiffeId("cluster.local", "shop", "web")


def pem(*certificates):
    return certificates_pem(certificates).decode()


class Root:
    def __init__(self):
        self.key = generate_key()
        self.certificate = make_root(self.key, "cluster.local", utc_now() - 30 * DAY, 3650 * DAY)
        self.signer = LeafSigner(self.certificate, self.key)

    def leaf(self, public_key, name=WEB, now=None, ttl=DAY):
        now = now or utc_now()
        return self.signer.sign_workload(name, VerifiedCsr(public_key), Validity.between(now, now + ttl))

    def identity(self, name=WEB, now=None, ttl=DAY, also_trusting=()):
        key, now = generate_key(), now or utc_now()
        roots = tuple(root.certificate for root in (self, *also_trusting))
        return Identity.checked(key, (self.leaf(key.public_key(), name, now, ttl),), roots, now)

    def crl(self, *serials):
        now = utc_now()
        draft = x509.CertificateRevocationListBuilder().issuer_name(self.certificate.subject)
        draft = draft.last_update(now - DAY).next_update(now + DAY)
        for serial in serials:
            draft = draft.add_revoked_certificate(x509.RevokedCertificateBuilder(serial, now - DAY).build())
        return draft.sign(self.key, self.certificate.signature_hash_algorithm)


@dataclass
class Call:
    request: IstioCertificateRequest
    headers: dict
    peer: x509.Certificate | None


class ScriptedCa:
    def __init__(self, root_file):
        self.root = Root()
        self.bundle = [self.root]
        self.root_file = root_file
        root_file.write_text(pem(self.root.certificate))
        self.address, self.mtls_address = (Address("127.0.0.1", free_port()) for _ in range(2))
        self.calls = []
        self.spoil = lambda elements, key: elements
        self._server = None

    def start(self, name="localhost", tls_root=None, clock_ahead=timedelta(0)):
        """Or starts again, with a new certificate of its own."""
        self.stop()
        key, now = generate_key(), utc_now() + clock_ahead
        own = (tls_root or self.root).signer.sign_server([name], key.public_key(), Validity.between(now, now + DAY))
        pair = [(key_pem(key), pem(own).encode())]
        method = grpc.unary_unary_rpc_method_handler(self._sign, IstioCertificateRequest.FromString)
        service = grpc.method_handlers_generic_handler(
            "istio.v1.auth.IstioCertificateService", {"CreateCertificate": method}
        )
        self._server = grpc.server(ThreadPoolExecutor(8), [service, *self.more_services()])
        self._server.add_secure_port(str(self.address), grpc.ssl_server_credentials(pair))
        self._server.add_secure_port(
            str(self.mtls_address), grpc.ssl_server_credentials(pair, self._bundle().encode(), True)
        )
        self._server.start()
        return self

    def more_services(self):
        return []

    def stop(self):
        if self._server:
            self._server.stop(None).wait()

    def _bundle(self):
        return pem(*(root.certificate for root in self.bundle))

    def _sign(self, request, context):
        headers = dict(context.invocation_metadata())
        shown = context.auth_context().get("x509_pem_cert")
        peer = x509.load_pem_x509_certificate(shown[0]) if shown else None
        self.calls.append(Call(request, headers, peer))
        namespace, _, account = headers.get("authorization", "").removeprefix("Bearer ").partition("/")
        if not peer and not account:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "request authenticate failure")
        name = SpiffeId.of(peer) if peer else SpiffeId("cluster.local", namespace, account)
        key = verify_csr(request.csr).public_key
        leaf = self.root.leaf(key, name, ttl=timedelta(seconds=request.validity_duration))
        reply = self.spoil([pem(leaf), self._bundle()], key)
        return reply if isinstance(reply, bytes) else IstioCertificateResponse(cert_chain=reply).SerializeToString()
