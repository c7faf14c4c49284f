"""Ways in which a corporate PKI's files differ from plain ones. Each changes one CA of a hierarchy."""

import copy
from functools import cache
from ipaddress import ip_network

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509 import DirectoryName, DNSName, IPAddress, RFC822Name
from cryptography.x509 import UniformResourceIdentifier as Uri
from cryptography.x509.oid import ExtendedKeyUsageOID as Use

from tests.pki import specimens as der
from tests.pki.specimens import HOUR, Specimen, name, oid, sequence, tlv, usage
from tests.testbed.authorities import YEAR, openssl, private_pem, rsa_key

_POLICY, _ANY_POLICY = "1.3.6.1.4.1.32473.1", "2.5.29.32.0"
_URL = [Uri("http://pki.example/ca.crl")]


def _set(**fields):
    return lambda ca, _: vars(ca).update(fields)


def _add(value, critical=False):
    return lambda ca, _: ca.extensions.add(value, critical)


def _raw(dotted, value, critical=False):
    return lambda ca, _: ca.extensions.raw(dotted, value, critical)


def _drop(kind):
    return lambda ca, _: ca.extensions.drop(kind)


def _all(*traits):
    return lambda ca, hierarchy: [trait(ca, hierarchy) for trait in traits]


def _below(trait):
    return lambda ca, hierarchy: [trait(lower, hierarchy) for lower in hierarchy.cas if lower.parent is ca]


def _crl(trait):
    def change(ca, hierarchy):
        hierarchy.with_crls = True
        trait(ca.crl, hierarchy)

    return change


def _curve(curve):
    return lambda ca, _: vars(ca).update(key=ec.generate_private_key(curve))


@cache
def _small_rsa(level):
    return rsa.generate_private_key(65537, 1024)


def _rsa(ca, hierarchy, source=rsa_key):
    ca.key = source([each is ca for each in hierarchy.cas].index(True))


def _pss(salt, digest="SHA256"):
    return _all(lambda ca, hierarchy: _rsa(ca.parent or ca, hierarchy), _set(salt=salt, hash=digest))


def _pss_key(ca, _):
    numbers = ca.key.public_key().public_bytes(Encoding.DER, PublicFormat.PKCS1)
    ca.key_info = sequence(sequence(oid("1.2.840.113549.1.1.10")), tlv(0x03, b"\0", numbers))


def _ec_key(*options):
    def change(ca, _):
        ca.key = ec.generate_private_key(ec.SECP256R1())
        ca.key_info = openssl("ec", "-pubout", "-outform", "DER", *options, stdin=private_pem(ca.key))

    return change


def _named(suffix, tag, organization="Example"):
    def change(ca, hierarchy):
        level = [each is ca for each in hierarchy.cas].index(True)
        ca.subject = name(f"{suffix} {level}", tag, organization)

    return change


def _permit(*names, critical=True):
    return _add(x509.NameConstraints(names, None), critical)


def _exclude(*names, critical=True):
    return _add(x509.NameConstraints(None, names), critical)


def _directory(text):
    return DirectoryName(x509.Name.from_rfc4514_string(text))


def _alternative(*names, critical=False):
    return _add(x509.SubjectAlternativeName(names), critical)


def _policies(*dotted, critical=False):
    return _raw("2.5.29.32", sequence(*(sequence(oid(each)) for each in dotted)), critical)


def _issuer_serial(shift, issuer="CN=root,O=Example"):
    def change(ca, _):
        above = ca.parent or ca
        ca.extensions.add(x509.AuthorityKeyIdentifier(above.identifier(), [_directory(issuer)], above.serial + shift))

    return change


def _namesake_root(_, hierarchy):
    hierarchy.other_roots.append(Specimen(subject=hierarchy.cas[-1].subject))


def _copy_of_root(trait):
    def change(_, hierarchy):
        hierarchy.other_roots.append(twin := copy.copy(hierarchy.cas[-1]))
        twin.extensions, twin.serial = copy.copy(twin.extensions), twin.serial + 1
        trait(twin, hierarchy)

    return change


def _anchor(_, hierarchy):
    hierarchy.cas[-1].parent = Specimen(subject=name("absent"))


def _among_roots(ca, hierarchy):
    hierarchy.among_roots.append(ca)


def _namesake_crl(trait):
    """Adds a newer CRL from a CA of the same name, as after a change of key."""

    def change(ca, hierarchy):
        hierarchy.other_crls.append(twin := Specimen(subject=ca.subject))
        for each in (ca, twin):
            _crl(trait)(each, hierarchy)
        twin.crl.start = -HOUR / 2

    return change


def _point(reasons=None, critical=False):
    return _add(x509.CRLDistributionPoints([x509.DistributionPoint(_URL, None, reasons, None)]), critical)


def _scope(**fields):
    plain = dict.fromkeys(("only_contains_user_certs", "only_contains_ca_certs", "indirect_crl"), False)
    plain |= {"full_name": None, "relative_name": None, "only_some_reasons": None}
    return _crl(_add(x509.IssuingDistributionPoint(**plain | fields, only_contains_attribute_certs=False), True))


def _revoke(ca, hierarchy):
    hierarchy.with_crls = True
    (ca.parent or ca).crl.listed.append(ca.serial)


TRAITS = {
    "plain": _set(),
    # Keys
    "RSA-2048": _rsa,
    "RSA-1024": lambda ca, hierarchy: _rsa(ca, hierarchy, _small_rsa),
    "P-384": _curve(ec.SECP384R1()),
    "P-521": _curve(ec.SECP521R1()),
    "P-224": _curve(ec.SECP224R1()),
    "secp256k1": _curve(ec.SECP256K1()),
    "Ed25519": lambda ca, _: vars(ca).update(key=ed25519.Ed25519PrivateKey.generate()),
    "key typed as RSA-PSS": _all(_rsa, _pss_key),
    "curve spelled out": _ec_key("-param_enc", "explicit"),
    "compressed point": _ec_key("-conv_form", "compressed"),
    # Signatures
    **{digest: _set(hash=digest) for digest in ("SHA1", "SHA224", "SHA384", "SHA512")},
    "RSA with SHA-1": _pss(None, "SHA1"),
    "PSS": _pss(32),
    "PSS with SHA-384": _pss(48, "SHA384"),
    "PSS with a long salt": _pss(190),
    "PSS with no salt": _pss(0),
    # Names
    "PrintableString": _named("CA", der.PRINTABLE),
    "& in a PrintableString": _named("R&D", der.PRINTABLE),
    "_ in a PrintableString": _named("my_ca", der.PRINTABLE),
    "UTF-8": _named("München", der.UTF8),
    "TeletexString": _named("CA", der.TELETEX),
    "Latin-1 in a TeletexString": _named("München", der.TELETEX),
    "BMPString": _named("München", der.BMP),
    "IA5String": _named("CA", der.IA5),
    "VisibleString": _named("CA", der.VISIBLE),
    "UniversalString": _named("CA", der.UNIVERSAL),
    "another organization": _named("CA", der.UTF8, "Other"),
    "issuer in another encoding": _all(
        _set(subject=name("recoded")), _below(_set(issuer=name("recoded", der.PRINTABLE)))
    ),
    "issuer in another case": _all(_set(subject=name("recased")), _below(_set(issuer=name("RECASED")))),
    "empty subject": _set(subject=sequence()),
    "its issuer's subject": lambda ca, _: vars(ca).update(subject=(ca.parent or ca).subject),
    "DNS name": _alternative(DNSName("ca.elsewhere.example")),
    "URI name": _alternative(Uri("spiffe://cluster.local")),
    "URI name with no host": _alternative(Uri("urn:example:ca")),
    "malformed URI name": _alternative(Uri("http://a b/")),
    "email name": _alternative(RFC822Name("pki@example.org")),
    "critical directory name": _alternative(_directory("O=Example"), critical=True),
    # Name constraints
    "DNS permitted": _permit(DNSName("corp.example")),
    "DNS permitted, leading dot": _permit(DNSName(".example")),
    "DNS permitted, wildcard": _raw("2.5.29.30", sequence(tlv(0xA0, sequence(tlv(0x82, b"*.example"))))),
    "DNS permitted, trailing dot": _permit(DNSName("corp.example.")),
    "DNS excluded": _exclude(DNSName("localhost"), DNSName("elsewhere.example")),
    "CA's name excluded": _exclude(DNSName("corp.example")),
    "IP permitted": _permit(IPAddress(ip_network("10.0.0.0/8"))),
    "loopback permitted": _permit(IPAddress(ip_network("127.0.0.0/8")), IPAddress(ip_network("::1/128"))),
    "IP excluded": _exclude(IPAddress(ip_network("10.0.0.0/8"))),
    "email permitted": _permit(RFC822Name("example.com")),
    "URI permitted": _permit(Uri("cluster.local")),
    "URI permitted by suffix": _permit(Uri(".local")),
    "URI of a parent permitted": _permit(Uri("local")),
    "URI of a parent excluded": _exclude(Uri("local")),
    "URI with a scheme": _permit(Uri("spiffe://cluster.local"), Uri("cluster.local")),
    "directory permitted": _permit(_directory("O=Example"), critical=False),
    "directory permitted in another case": _permit(_directory("O=EXAMPLE"), critical=False),
    "directory permitted, critical": _permit(_directory("O=Example")),
    "another directory permitted": _permit(_directory("O=Other"), critical=False),
    "directory excluded": _exclude(_directory("O=Example"), critical=False),
    "constraint with a maximum": _raw(
        "2.5.29.30", sequence(tlv(0xA0, sequence(tlv(0x86, b"cluster.local"), tlv(0x81, b"\1"))))
    ),
    # What it may do
    "version 1": _set(version=1),
    "no basic constraints": _drop(x509.BasicConstraints),
    "basic constraints not critical": _add(x509.BasicConstraints(True, None)),
    "not a CA": _add(x509.BasicConstraints(False, None), True),
    **{f"path length {length}": _add(x509.BasicConstraints(True, length), True) for length in (0, 1)},
    "path length 2^63": _add(x509.BasicConstraints(True, 1 << 63), True),
    "no key usage": _drop(x509.KeyUsage),
    "no keyCertSign": _add(usage(certificates=False), True),
    "both TLS usages": _add(x509.ExtendedKeyUsage([Use.SERVER_AUTH, Use.CLIENT_AUTH]), True),
    "serverAuth only": _add(x509.ExtendedKeyUsage([Use.SERVER_AUTH])),
    "any usage": _add(x509.ExtendedKeyUsage([Use.ANY_EXTENDED_KEY_USAGE])),
    "Netscape mail CA": _raw("2.16.840.1.113730.1.1", b"\x03\x02\x01\x02"),
    # Policies
    "a policy": _policies(_POLICY),
    "a critical policy": _policies(_POLICY, critical=True),
    "a policy twice": _policies(_POLICY, _POLICY),
    **{f"explicit policy after {skip}": _add(x509.PolicyConstraints(skip, None)) for skip in range(4)},
    "explicit policy, critical": _all(_policies(_ANY_POLICY), _add(x509.PolicyConstraints(0, None), True)),
    "mapping inhibited": _add(x509.PolicyConstraints(None, 0), True),
    "any policy inhibited": _add(x509.InhibitAnyPolicy(0), True),
    "any policy inhibited after 2^63": _add(x509.InhibitAnyPolicy(1 << 63)),
    "mapping inhibited after 2^63": _add(x509.PolicyConstraints(None, 1 << 63)),
    "a policy mapped": _raw("2.5.29.33", sequence(sequence(oid(_POLICY), oid(f"{_POLICY}.1")))),
    "any policy mapped": _all(
        _policies(_POLICY), _raw("2.5.29.33", sequence(sequence(oid(_POLICY), oid(_ANY_POLICY))))
    ),
    # Other fields
    "unknown extension": _raw(_POLICY, der.NULL),
    "unknown critical extension": _raw(_POLICY, der.NULL, True),
    "proxy certificate": _raw("1.3.6.1.5.5.7.1.14", sequence(sequence(oid("1.3.6.1.5.5.7.21.1")))),
    "distribution point": _point(),
    "critical distribution point": _point(critical=True),
    "unique identifier": _set(unique_id=tlv(0x82, b"\0\1")),
    "serial zero": _set(serial=0),
    "negative serial": _set(serial=-5),
    "expired": _set(start=-YEAR, end=-HOUR),
    "not begun": _set(start=HOUR),
    # Finding the issuer
    "no subject key identifier": _drop(x509.SubjectKeyIdentifier),
    "no authority key identifier": _drop(x509.AuthorityKeyIdentifier),
    "wrong authority key identifier": _add(x509.AuthorityKeyIdentifier(b"other", None, None)),
    "issuer named by serial": _issuer_serial(0),
    "issuer named by a wrong serial": _issuer_serial(1),
    "issuer named by a wrong name": _issuer_serial(0, "CN=other"),
    "namesake root": _namesake_root,
    "namesake root, no authority key identifier": _all(_namesake_root, _drop(x509.AuthorityKeyIdentifier)),
    "namesake root, no subject key identifier": _all(_namesake_root, _drop(x509.SubjectKeyIdentifier)),
    "a copy of the root": _copy_of_root(_set()),
    "an expired copy of the root": _copy_of_root(_set(start=-YEAR, end=-HOUR)),
    "a copy of the root that ends soon": _copy_of_root(_set(end=48 * HOUR)),
    "a copy of the root that ends first": _copy_of_root(_set(end=YEAR / 2)),
    "a future copy of the root": _copy_of_root(_set(start=HOUR)),
    "a constrained copy of the root": _copy_of_root(_permit(Uri("elsewhere.example"))),
    "anchor not self-signed": _anchor,
    "among the roots": _among_roots,
    # CRLs
    "CRLs": _crl(_set()),
    "CRL with entries": _crl(_all(_set(listed=[7]), lambda crl, _: crl.entry_extensions.raw("2.5.29.21", b"\n\1\1"))),
    "CRL without cRLSign": _all(_crl(_set()), _add(usage(crls=False), True)),
    "CRL under an anchor not self-signed": _all(_crl(_set()), _anchor),
    "CRL beside a copy of the root without cRLSign": _all(_crl(_set()), _copy_of_root(_add(usage(crls=False), True))),
    "CRL for a distribution point": _scope(full_name=_URL),
    "CRL and a distribution point with reasons": _all(
        _crl(_set()), _point(frozenset([x509.ReasonFlags.key_compromise]))
    ),
    "CRL of a CA among the roots": _all(_crl(_set()), _among_roots),
    "CRL of a namesake": _namesake_crl(_set()),
    "CRL of a namesake, no authority key identifier": _namesake_crl(_drop(x509.AuthorityKeyIdentifier)),
    "CRL for leaves only": _scope(only_contains_user_certs=True),
    "CRL for CAs only": _scope(only_contains_ca_certs=True),
    "indirect CRL": _scope(indirect_crl=True),
    "delta CRL": _crl(_add(x509.DeltaCRLIndicator(1), True)),
    "CRL with a critical extension": _crl(_raw(_POLICY, der.NULL, True)),
    "CRL with a critical entry": _crl(
        _all(_set(listed=[7]), lambda crl, _: crl.entry_extensions.raw(_POLICY, der.NULL, True))
    ),
    "CRL of another key identifier": _crl(_add(x509.AuthorityKeyIdentifier(b"other", None, None))),
    "CRL with SHA-1": _crl(_set(hash="SHA1")),
    "CRL with PSS": _all(_rsa, _crl(_set(salt=32))),
    "CRL with a long salt": _all(_rsa, _crl(_set(salt=190))),
    "CRL of version 1": _crl(_set(version=1)),
    "CRL with no next update": _crl(_set(end=None)),
    "CRL expired": _crl(_set(start=-YEAR, end=-HOUR)),
    "CRL not begun": _crl(_set(start=HOUR)),
    "revoked": _revoke,
}


def hierarchy_with(*changes, depth=2, label=""):
    """Each change is a trait's name and a level, counted up from the signer."""
    hierarchy = der.Hierarchy(depth, label)
    for trait, level in changes:
        TRAITS[trait](hierarchy.cas[level], hierarchy)
    return hierarchy
