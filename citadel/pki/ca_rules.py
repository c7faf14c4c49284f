"""The rules that a CA certificate must meet, taken by itself, for every verifier to read it alike.

Each rule returns what is wrong and what to ask for, as the rest of a sentence that starts with the certificate's
name.
"""

import re
from collections.abc import Callable
from typing import TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import CertificatePoliciesOID, ExtensionOID, PublicKeyAlgorithmOID

from citadel.pki import der
from citadel.pki.certificates import extension, is_self_signed, key_identifiers_agree
from citadel.pki.keys import RSA_BITS, describe_key
from citadel.pki.names import constrains, describe, host_name, is_domain, subtrees

Rule: TypeAlias = Callable[[x509.Certificate], str | None]

# By tag, the string types that Go reads in a name, and the bytes that both Go and `cryptography` allow in each.
_STRINGS = {
    0x0C: ("UTF8String", rb".*"),
    0x12: ("NumericString", rb"[0-9 ]*"),
    0x13: ("PrintableString", rb"[A-Za-z0-9 '()+,./:=?-]*"),
    0x14: ("TeletexString", rb"([\x00-\x7f]|[\xc2-\xf4][\x80-\xbf]+)*"),
    0x16: ("IA5String", rb"[\x00-\x7f]*"),
    0x1E: ("BMPString", rb"([^\xd8-\xdf\xfd\xff].)*"),
}
_KNOWN_TO_GO = (x509.DNSName, x509.IPAddress, x509.RFC822Name, x509.UniformResourceIdentifier)
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(//([\w-]+(\.[\w-]+)*(:\d+)?)?(?=/|$)|(?!//))([!-$&-~]|%[0-9A-Fa-f]{2})*")
# OpenSSL acts on these even when they are not critical, and `cryptography` does not read them.
_NOT_EVALUATED = {
    "1.3.6.1.5.5.7.1.7": "IP address delegation",
    "1.3.6.1.5.5.7.1.8": "AS number delegation",
    "1.3.6.1.5.5.7.1.14": "proxy certificate",
}
_NETSCAPE_TYPE = x509.ObjectIdentifier("2.16.840.1.113730.1.1")
_ANY_POLICY = bytes.fromhex("551d2000")
_CRITICAL_IN_WEBPKI = {
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.CRL_DISTRIBUTION_POINTS,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.NAME_CONSTRAINTS,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
}


def encoding_fault(fields: der.Fields) -> str | None:
    """Returns a fault in the encoding. It takes bytes, as the library cannot load every such certificate."""
    for rdn in (*fields.subject.children, *fields.issuer.children):
        for _, value in (attribute.children for attribute in rdn.children):
            kind, allowed = _STRINGS.get(value.tag, (f"string of ASN.1 type {value.tag}", b"(?!)"))
            if not re.fullmatch(allowed, value.content, re.DOTALL):
                text = value.content.replace(b"\0", b"").decode(errors="replace")[:64]
                cause = f"has {text!r} in a name as a {kind}, which not every parser reads"
                return f"{cause}: have it reissued with UTF8String"
    algorithm, *parameters = fields.key.children[0].children
    if algorithm.content == bytes.fromhex("2a8648ce3d0201") and [each.tag for each in parameters] != [0x06]:
        return "has an EC key whose curve is spelled out, which verifiers refuse: have it reissued with a named curve"
    return None


def _encoding(ca: x509.Certificate) -> str | None:
    fields = der.fields(ca)
    if fields.algorithm.der != der.signature_algorithm(ca):
        return "names two different signature algorithms: have it reissued"
    if ca.version is x509.Version.v1 and fields.optional:
        return "is of version 1, yet has extensions: have it reissued as version 3"
    return encoding_fault(fields)


def _subject(ca: x509.Certificate) -> str | None:
    if not ca.subject.rdns:
        return "has an empty subject: have it reissued with one"
    # Go and webpki find an issuer by the bytes of its name, and Citadel writes that name into what it signs.
    if ca.subject.public_bytes() != der.fields(ca).subject.der:
        return "has a subject that cannot be copied byte for byte: have it reissued with UTF8String"
    return None


def _key(ca: x509.Certificate) -> str | None:
    key = ca.public_key()
    if ca.public_key_algorithm_oid == PublicKeyAlgorithmOID.RSASSA_PSS:
        return "has a key typed as RSA-PSS, which proxies refuse: have it reissued with a plain RSA key"
    if isinstance(key, rsa.RSAPublicKey):
        known = 1024 <= key.key_size <= RSA_BITS[-1]
        if key.public_numbers().e >= 1 << 31:
            return "has an RSA exponent that is too large for Go: ask for a key with the exponent 65537"
    elif isinstance(key, ec.EllipticCurvePublicKey):
        known = isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1 | ec.SECP521R1)
    else:
        known = isinstance(key, ed25519.Ed25519PublicKey)
    if not known:
        return f"has a key of type {describe_key(key)}, which not every proxy accepts: ask for RSA, P-256 or P-384"
    if key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo) != der.fields(ca).key.der:
        return "has a compressed or oddly encoded key, which Go refuses: have it reissued with the usual encoding"
    return None


def _own_identifier(ca: x509.Certificate) -> str | None:
    if is_self_signed(ca) and not key_identifiers_agree(ca, ca):
        return (
            "is self-signed, but its authority key identifier names another certificate, so OpenSSL takes it for no "
            "root: have it reissued without that extension"
        )
    return None


def _alternative_names(ca: x509.Certificate) -> str | None:
    names = extension(ca, x509.SubjectAlternativeName)
    if names is None:
        return None
    readable = [name for name in names if isinstance(name, _KNOWN_TO_GO)]
    if not len(names) or (_is_critical(ca, names) and not readable):
        return "has no alternative name that Go can read: have it reissued without that extension"
    for name in readable:
        malformed_uri = isinstance(name, x509.UniformResourceIdentifier) and not _URI.fullmatch(name.value)
        if malformed_uri or not str(name.value).isascii() or hasattr(name.value, "netmask"):
            return f"has the malformed alternative name {describe(name)}: have it reissued without that"
    return None


def _name_constraints(ca: x509.Certificate) -> str | None:
    constraints = extension(ca, x509.NameConstraints)
    if constraints is None:
        return None
    if constraints.public_bytes() != der.extension_value(ca, constraints.oid):
        return "has name constraints with a minimum, a maximum or an odd encoding: have it reissued with plain ones"
    for subtree in subtrees(ca):
        if not isinstance(subtree, _KNOWN_TO_GO) and _is_critical(ca, constraints):
            kind = type(subtree).__name__
            return (
                f"has critical name constraints on a {kind[0].lower()}{kind[1:]}, which Go refuses: "
                "have it reissued with only DNS, IP, email and URI constraints"
            )
        if not _is_well_formed(subtree):
            return f"has the malformed name constraint {describe(subtree)}: have it reissued with a bare domain name"
    return None


def _is_well_formed(subtree: x509.GeneralName) -> bool:
    if isinstance(subtree, x509.IPAddress):
        return hasattr(subtree.value, "netmask")
    if not isinstance(subtree.value, str) or not subtree.value:
        return True
    text = subtree.value.removeprefix(".")
    if isinstance(subtree, x509.RFC822Name):
        text = re.sub(r"^[\w+-]+(\.[\w+-]+)*@", "", text)
    if not is_domain(text) or not re.fullmatch(r"[\w.-]+", text):
        return False
    return not isinstance(subtree, x509.UniformResourceIdentifier) or isinstance(host_name(text), x509.DNSName)


def _policies(ca: x509.Certificate) -> str | None:
    policies = [policy.policy_identifier for policy in extension(ca, x509.CertificatePolicies) or ()]
    if len(set(policies)) < len(policies):
        return "lists a certificate policy twice, which Go refuses: have it reissued with each policy once"
    if any(item.oid == ExtensionOID.POLICY_MAPPINGS for item in ca.extensions):
        try:
            (mappings,) = der.elements(der.extension_value(ca, ExtensionOID.POLICY_MAPPINGS))
            pairs = [mapping.children for mapping in mappings.children]
            sound = all(oid.tag == 0x06 and oid.content != _ANY_POLICY for one, two in pairs for oid in (one, two))
        except ValueError:
            pairs, sound = [], False
        if not pairs or not sound:
            any_policy = CertificatePoliciesOID.ANY_POLICY.dotted_string
            return f"has policy mappings that are malformed or map {any_policy}: have it reissued without them"
    return None


def _counts(ca: x509.Certificate) -> str | None:
    for item in ca.extensions:
        for count in ("path_length", "skip_certs", "require_explicit_policy", "inhibit_policy_mapping"):
            if (getattr(item.value, count, None) or 0) >= 1 << 63:
                return (
                    f"has a number in extension {item.oid.dotted_string} that is too large for Go: "
                    "have it reissued with a small one"
                )
    return None


def _other_extensions(ca: x509.Certificate) -> str | None:
    for item in ca.extensions:
        if kind := _NOT_EVALUATED.get(item.oid.dotted_string):
            return f"has the {kind} extension, which Citadel cannot evaluate: have it reissued without that"
        if item.oid == _NETSCAPE_TYPE and not re.fullmatch(b"\x03\x02[\0-\7].", item.value.value, re.DOTALL):
            return "has a malformed Netscape certificate type: have it reissued without that"
    if any(point.relative_name for point in extension(ca, x509.CRLDistributionPoints) or ()):
        return "has a CRL distribution point with a relative name, which Go refuses: have it reissued with a URL"
    return None


def _is_critical(ca: x509.Certificate, value: x509.ExtensionType) -> bool:
    return ca.extensions.get_extension_for_oid(value.oid).critical


def _constraints_in_webpki(ca: x509.Certificate) -> str | None:
    for kind, label in (x509.UniformResourceIdentifier, "URI"), (x509.DirectoryName, "directoryName"):
        if constrains(ca, kind):
            return f"has {label} name constraints, which ztunnel's verifier refuses: have it reissued without them"
    return None


def _form_in_webpki(ca: x509.Certificate) -> str | None:
    key = ca.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size not in RSA_BITS:
        return f"has an {describe_key(key)} key, which ztunnel's verifier refuses: ask for 2048 bits or more"
    if der.fields(ca).optional.keys() - {0xA3}:
        return "has a unique identifier field, which ztunnel's verifier refuses: have it reissued without that"
    if len(ca.tbs_certificate_bytes) >= 0xFFFF:
        return "is over 64 KiB, which ztunnel's verifier refuses: have it reissued with fewer extensions"
    return None


def critical_in_webpki(ca: x509.Certificate) -> str | None:
    """Returns a critical extension's fault in an intermediate. In a root, webpki skips what it does not know."""
    for item in ca.extensions:
        if item.critical and item.oid not in _CRITICAL_IN_WEBPKI:
            return (
                f"has critical extension {item.oid.dotted_string}, which ztunnel's verifier "
                "refuses: have it reissued with that extension not critical"
            )
    return None


RULES: tuple[Rule, ...] = (
    _encoding,
    _subject,
    _key,
    _own_identifier,
    _alternative_names,
    _name_constraints,
    _policies,
    _counts,
    _other_extensions,
)
WEBPKI_RULES: tuple[Rule, ...] = (_constraints_in_webpki, _form_in_webpki)
