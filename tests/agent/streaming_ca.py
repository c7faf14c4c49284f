"""A scripted CA with a trust stream, whose stream and replies can each be made to say something else."""

import time

import grpc
from cryptography.hazmat.primitives.serialization import Encoding

from citadel._proto.ca_pb2 import IstioCertificateResponse
from citadel._proto.trust_pb2 import TrustUpdate
from tests.agent.scripted_ca import ScriptedCa


def update(generation, roots, *, signers=None, crls=(), until=None, staleness=600, **fields):
    """The first of the roots signs. All of them have live leaves, unless `signers` says otherwise."""
    return TrustUpdate(
        **{"state_id": "state", "margin_seconds": 1, **fields},
        generation=generation,
        roots=[root.certificate.public_bytes(Encoding.DER) for root in roots],
        serving_root=roots[0].certificate.public_bytes(Encoding.DER),
        signers=[root.certificate.public_bytes(Encoding.DER) for root in signers or roots],
        crls=[crl.public_bytes(Encoding.DER) for crl in crls],
        crls_until=int(until.timestamp()) if until else 0,
        max_staleness_seconds=staleness,
    ).SerializeToString()


class StreamingCa(ScriptedCa):
    """`pushed` is what streams get, or the status that ends them. `replied` is what goes with a certificate."""

    def __init__(self, root_file):
        super().__init__(root_file)
        self.pushed = self.replied = update(1, [self.root])
        self.streams = []
        self.signs = True

    def reply_with(self, generation, roots, **fields):
        self.root, self.bundle, self.replied = roots[0], roots, update(generation, roots, **fields)

    def move_to(self, generation, roots, **fields):
        self.reply_with(generation, roots, **fields)
        self.pushed = self.replied

    def more_services(self):
        methods = {"WatchTrust": grpc.unary_stream_rpc_method_handler(self._watch)}
        return [grpc.method_handlers_generic_handler("citadel.trust.v1.TrustService", methods)]

    def _watch(self, request, context):
        self.streams.append((dict(context.invocation_metadata()), context.auth_context().get("x509_pem_cert")))
        sent = None
        while context.is_active():
            if isinstance(pushed := self.pushed, grpc.StatusCode):
                context.abort(pushed, "as scripted")
            if pushed != sent:
                yield (sent := pushed)
            time.sleep(0.005)

    def _sign(self, request, context):
        if not self.signs:
            context.abort(grpc.StatusCode.UNAVAILABLE, "as scripted")
        return super()._sign(request, context) + IstioCertificateResponse(trust_update=self.replied).SerializeToString()
