"""Certificates and CRLs written out as DER, so that they can have the flaws that no library will build."""

import base64
import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from tests.pki.verifiers import Peer
from tests.testbed.authorities import YEAR, private_pem

UTF8, PRINTABLE, TELETEX, IA5, VISIBLE, UNIVERSAL, BMP = 0x0C, 0x13, 0x14, 0x16, 0x1A, 0x1C, 0x1E
HOUR = timedelta(hours=1)
NULL = b"\x05\x00"
# For each hash, the last arcs of its own OID, of RSA's with it, and of ECDSA's with it.
_HASHES = {
    "SHA1": (None, "5", "1"),
    "SHA224": ("4", "14", "3.1"),
    "SHA256": ("1", "11", "3.2"),
    "SHA384": ("2", "12", "3.3"),
    "SHA512": ("3", "13", "3.4"),
}


def tlv(tag, *parts):
    body = b"".join(parts)
    size = len(body).to_bytes(4).lstrip(b"\0")
    return bytes([tag]) + (bytes([len(body)]) if len(body) < 128 else bytes([0x80 | len(size)]) + size) + body


def sequence(*parts):
    return tlv(0x30, *parts)


def integer(value):
    return tlv(0x02, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def oid(dotted):
    return x509.ExtendedKeyUsage([x509.ObjectIdentifier(dotted)]).public_bytes()[2:]


def name(common, tag=UTF8, organization="Example"):
    encoding = {BMP: "utf-16-be", UNIVERSAL: "utf-32-be", TELETEX: "latin-1"}.get(tag, "utf-8")
    parts = ("2.5.4.10", organization), ("2.5.4.3", common)
    return sequence(*(tlv(0x31, sequence(oid(kind), tlv(tag, text.encode(encoding)))) for kind, text in parts))


def armored(label, der):
    return f"-----BEGIN {label}-----\n{base64.encodebytes(der).decode()}-----END {label}-----\n".encode()


def usage(*, certificates=True, crls=True):
    return x509.KeyUsage(True, False, False, False, False, certificates, crls, False, False)


def _time(offset):
    return tlv(0x17, f"{datetime.now(UTC) + offset:%y%m%d%H%M%S}Z".encode())


class Extensions(dict):
    def add(self, value, critical=False):
        self.raw(value.oid.dotted_string, value.public_bytes(), critical)

    def raw(self, dotted, der, critical=False):
        self[dotted] = sequence(oid(dotted), b"\x01\x01\xff" * critical, tlv(0x04, der))

    def drop(self, kind):
        self[kind.oid.dotted_string] = b""

    def der(self, *defaults):
        """`defaults` are pairs for `add`. They give way to whatever was added or dropped."""
        usual = Extensions()
        for default in defaults:
            usual.add(*default)
        body = b"".join((usual | self).values())
        return sequence(body) if body else b""


@dataclass
class Signed:
    start: timedelta = -HOUR
    end: timedelta = YEAR
    hash: str = "SHA256"
    salt: int | None = None
    """If set, an RSA issuer signs with PSS."""
    version: int | None = None
    extensions: Extensions = field(default_factory=Extensions)

    def algorithm(self, key):
        own, with_rsa, with_ec = _HASHES[self.hash]
        if isinstance(key, ed25519.Ed25519PrivateKey):
            return sequence(oid("1.3.101.112"))
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return sequence(oid(f"1.2.840.10045.4.{with_ec}"))
        if self.salt is None or own is None:
            return sequence(oid(f"1.2.840.113549.1.1.{with_rsa}"), NULL)
        digest = sequence(oid(f"2.16.840.1.101.3.4.2.{own}"), NULL)
        mask = sequence(oid("1.2.840.113549.1.1.8"), digest)
        parameters = sequence(tlv(0xA0, digest), tlv(0xA1, mask), tlv(0xA2, integer(self.salt)))
        return sequence(oid("1.2.840.113549.1.1.10"), parameters)

    def signed(self, body, key):
        digest = getattr(hashes, self.hash)()
        if isinstance(key, ed25519.Ed25519PrivateKey):
            signature = key.sign(body)
        elif isinstance(key, ec.EllipticCurvePrivateKey):
            signature = key.sign(body, ec.ECDSA(digest))
        elif self.salt is None or self.hash == "SHA1":
            signature = key.sign(body, padding.PKCS1v15(), digest)
        else:
            signature = key.sign(body, padding.PSS(padding.MGF1(digest), self.salt), digest)
        return sequence(body, self.algorithm(key), tlv(0x03, b"\0", signature))


@dataclass
class Crl(Signed):
    listed: list = field(default_factory=list)
    entry_extensions: Extensions = field(default_factory=Extensions)

    def pem(self, ca):
        entries = [sequence(integer(serial), _time(-HOUR), self.entry_extensions.der()) for serial in self.listed]
        extensions = self.extensions.der((x509.CRLNumber(1),), (ca.named(),))
        body = sequence(
            b"" if self.version == 1 else integer(1),
            self.algorithm(ca.key),
            ca.subject,
            _time(self.start),
            _time(self.end) if self.end else b"",
            sequence(*entries) if entries else b"",
            b"" if self.version == 1 else tlv(0xA0, extensions),
        )
        return armored("X509 CRL", self.signed(body, ca.key))


@dataclass
class Specimen(Signed):
    """A sound CA, until its fields are changed."""

    subject: bytes = b""
    parent: "Specimen | None" = None
    key: object = field(default_factory=lambda: ec.generate_private_key(ec.SECP256R1()))
    serial: int = field(default_factory=x509.random_serial_number)
    issuer: bytes | None = None
    key_info: bytes | None = None
    unique_id: bytes = b""
    crl: Crl = field(default_factory=Crl)

    def public_key(self):
        return self.key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)

    def identifier(self):
        return hashlib.sha256(self.public_key()).digest()[:20]

    def named(self):
        return x509.AuthorityKeyIdentifier(self.identifier(), None, None)

    def pem(self):
        above = self.parent or self
        extensions = self.extensions.der(
            (x509.BasicConstraints(True, None), True),
            (usage(), True),
            (x509.SubjectKeyIdentifier(self.identifier()),),
            (above.named(),),
        )
        body = sequence(
            b"" if self.version == 1 else tlv(0xA0, integer(2)),
            integer(self.serial),
            self.algorithm(above.key),
            self.issuer or above.subject,
            sequence(_time(self.start), _time(self.end)),
            self.subject,
            self.key_info or self.public_key(),
            self.unique_id,
            tlv(0xA3, extensions) if extensions and self.version != 1 else b"",
        )
        return armored("CERTIFICATE", self.signed(body, above.key))


class Hierarchy:
    """`cas` runs from the signer up to the root."""

    def __init__(self, depth, label=""):
        self.cas = []
        for level in ("root", *("middle", "signer")[3 - depth :]):
            self.cas.insert(0, Specimen(subject=name(label + level), parent=self.cas[0] if self.cas else None))
        self.other_roots, self.with_crls = [], False
        self.among_roots, self.other_crls = [], []

    def files(self):
        path = [ca.pem() for ca in self.cas]
        issuers = (*self.other_crls, *self.cas, *self.other_roots) if self.with_crls else ()
        crls = b"".join(ca.crl.pem(ca) for ca in issuers)
        listed = [data for ca, data in zip(self.cas[:-1], path, strict=False) if ca in self.among_roots]
        return {
            "ca-cert.pem": path[0],
            "ca-key.pem": private_pem(self.cas[0].key),
            "cert-chain.pem": b"".join(path[:-1]),
            "root-cert.pem": b"".join((*(root.pem() for root in self.other_roots), *listed, path[-1])),
        } | ({"ca-crl.pem": crls} if crls else {})

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        for file, data in self.files().items():
            (folder / file).write_bytes(data)
        return folder

    def peer(self, files):
        """A workload of a CA that would sign with these files, whatever is in them."""
        signer = self.cas[0]
        leaf = Specimen(subject=sequence(), parent=signer)
        leaf.extensions.add(x509.BasicConstraints(False, None), critical=True)
        leaf.extensions.add(usage(certificates=False, crls=False), critical=True)
        leaf.extensions.add(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]))
        uri = x509.UniformResourceIdentifier("spiffe://cluster.local/ns/shop/sa/web")
        leaf.extensions.add(x509.SubjectAlternativeName([uri]), critical=True)
        if signer.version == 1 or signer.extensions.get(x509.SubjectKeyIdentifier.oid.dotted_string) == b"":
            leaf.extensions.drop(x509.AuthorityKeyIdentifier)
        chain = leaf.pem() + files["cert-chain.pem"]
        crls = files.get("ca-crl.pem", b"")
        return Peer(chain, private_pem(leaf.key), files["root-cert.pem"], crls, bool(self.cas[-1].parent))
