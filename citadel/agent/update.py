"""What Citadel tells an agent about trust, over the stream and with each signing reply. No I/O and no clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from google.protobuf.message import DecodeError

from citadel._proto import trust_pb2
from citadel.errors import CitadelError
from citadel.pki.bundles import BadBundle, Bundle, parse_bundle
from citadel.pki.certificates import UNREADABLE
from citadel.pki.crl import Crls
from citadel.pki.keys import PublicKey
from citadel.pki.paths import Certificates
from citadel.pki.pem import parse_der_certificate, parse_der_crl
from citadel.pki.spiffe import InvalidIdentity, check_trust_domain

# The CA's state has at most 1 MiB, and an update holds only parts of it.
MAX_UPDATE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Revocations:
    """CRLs that are passed on together or not at all. An empty set turns checking off."""

    crls: Crls = ()
    leaf_only: bool = False
    """They cover the issuers of leaves, but not the CAs above them."""
    until: datetime | None = None


@dataclass(frozen=True, slots=True)
class TrustUpdate:
    """proto/trust.proto describes the fields. Two updates are equal if they say the same, whatever their generation."""

    state_id: str
    generation: int = field(compare=False)
    roots: Certificates
    serving_root: x509.Certificate
    signers: Certificates
    revocations: Revocations
    margin: timedelta
    max_staleness: timedelta
    message: bytes = field(compare=False, repr=False)
    jwt_keys: Mapping[str, PublicKey] = field(default_factory=dict, hash=False)
    partners: Mapping[str, Bundle] = field(default_factory=dict, hash=False)

    @classmethod
    def parse(cls, message: bytes) -> "TrustUpdate":
        try:
            sent = trust_pb2.TrustUpdate.FromString(message)
            until = datetime.fromtimestamp(sent.crls_until, UTC) if sent.crls_until else None
            update = cls(
                sent.state_id,
                sent.generation,
                tuple(dict.fromkeys(map(parse_der_certificate, sent.roots))),
                parse_der_certificate(sent.serving_root),
                tuple(map(parse_der_certificate, sent.signers)),
                Revocations(tuple(map(parse_der_crl, sent.crls)), sent.leaf_only, until),
                timedelta(seconds=sent.margin_seconds),
                timedelta(seconds=sent.max_staleness_seconds),
                message,
                parse_bundle("its JWT keys", sent.jwt_keys).jwt_keys if sent.jwt_keys else {},
                {check_trust_domain(name): parse_bundle(name, sent.partners[name]) for name in sorted(sent.partners)},
            )
        except (BadBundle, DecodeError, InvalidIdentity, OverflowError, OSError, *UNREADABLE):
            raise CitadelError("the trust update is damaged") from None
        if update.serving_root not in update.roots or not update.signers:
            raise CitadelError("the trust update lacks the signer or its root")
        return update

    def with_crls_of(self, earlier: "TrustUpdate") -> "TrustUpdate":
        """Puts them in the message too, which is what a restart reads."""
        sent, other = (trust_pb2.TrustUpdate.FromString(each.message) for each in (self, earlier))
        sent.crls[:], sent.leaf_only, sent.crls_until = other.crls, other.leaf_only, other.crls_until
        return self.parse(sent.SerializeToString())
