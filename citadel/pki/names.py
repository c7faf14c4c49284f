"""Evaluates name constraints. Where verifiers differ, a name is allowed only if all of them allow it."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from cryptography import x509

from citadel.pki.certificates import extension, folded

_DOMAIN = re.compile(r"[!-\-/-~]+(\.[!-\-/-~]+)*")


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def is_domain(text: str) -> bool:
    """Says whether Go takes the text for a domain name: printable ASCII, with no space and no empty label."""
    return bool(_DOMAIN.fullmatch(text))


def subtrees(ca: x509.Certificate) -> list[x509.GeneralName]:
    """Returns a CA's permitted and excluded subtrees together."""
    constraints = extension(ca, x509.NameConstraints)
    return [*(constraints.permitted_subtrees or ()), *(constraints.excluded_subtrees or ())] if constraints else []


def constrains(ca: x509.Certificate, kind: type[x509.GeneralName]) -> bool:
    return any(isinstance(subtree, kind) for subtree in subtrees(ca))


def names_in(certificate: x509.Certificate) -> list[x509.GeneralName]:
    """Returns every name in a certificate that the constraints of a CA above it apply to."""
    addresses = certificate.subject.get_attributes_for_oid(x509.NameOID.EMAIL_ADDRESS)
    return [
        x509.DirectoryName(certificate.subject),
        *(_email_name(str(address.value)) for address in addresses),
        *(extension(certificate, x509.SubjectAlternativeName) or ()),
    ]


def allowed_hosts(hosts: Iterable[str], authorities: Sequence[x509.Certificate]) -> list[str]:
    return [host for host in hosts if all(allows(ca, host_name(host)) for ca in authorities)]


def allows(ca: x509.Certificate, name: x509.GeneralName) -> bool:
    constraints = extension(ca, x509.NameConstraints)
    if constraints is None:
        return True
    host = _host_in(name)
    if host is not None and not is_domain(host):
        return False  # Under any constraint, Go refuses a name that it cannot match.
    # Envoy and gRPC cannot match other kinds of name, IP addresses included, so any constraint on them forbids all.
    permitted, excluded = (
        [base for base in bases or () if type(base) is type(name)]
        for bases in (constraints.permitted_subtrees, constraints.excluded_subtrees)
    )
    return (not permitted or any(_surely_within(name, base) for base in permitted)) and not any(
        _maybe_within(name, base) for base in excluded
    )


def describe(name: x509.GeneralName) -> str:
    value = name.value.rfc4514_string() if isinstance(name, x509.DirectoryName) else name.value
    return repr(str(value))


def _email_name(text: str) -> x509.RFC822Name:
    try:
        return x509.RFC822Name(text)
    except ValueError:
        return x509.RFC822Name("a-malformed-email-address")  # it has no host, so no constraint allows it


def _surely_within(name: x509.GeneralName, base: x509.GeneralName) -> bool:
    if isinstance(name, x509.DirectoryName):
        return folded(name.value)[: len(base.value.rdns)] == folded(base.value)
    host = _host_in(name)
    if host is None:
        return False
    if isinstance(name, x509.DNSName):
        return _in_domain(host, base.value)
    # For a URI or an address, OpenSSL takes a constraint with no leading dot to mean that one host.
    return bool(
        name.value == base.value if "@" in base.value else host == base.value.lower() or _under(host, base.value)
    )


def _maybe_within(name: x509.GeneralName, base: x509.GeneralName) -> bool:
    if isinstance(name, x509.DirectoryName):
        return _surely_within(name, base)
    host = _host_in(name)
    if host is None:
        return True
    if "@" in base.value:
        return bool(name.value.lower() == base.value.lower())
    wildcard_covers = host.startswith("*.") and base.value.lower().partition(".")[2] == host[2:]
    return _in_domain(host, base.value) or wildcard_covers


def _in_domain(host: str, domain: str) -> bool:
    return not domain or host == domain.lower() or _under(host, "." + domain.removeprefix("."))


def _under(host: str, suffix: str) -> bool:
    return suffix.startswith(".") and host.endswith(suffix.lower())


def _host_in(name: x509.GeneralName) -> str | None:
    """Returns a name's host: None if its kind has no host, and empty if it should have a domain name and has none."""
    if isinstance(name, x509.DNSName):
        return name.value.lower()
    if isinstance(name, x509.RFC822Name):
        mailbox, _, host = name.value.rpartition("@")
        return host.lower() if mailbox else ""
    if isinstance(name, x509.UniformResourceIdentifier):
        try:
            host = urlsplit(name.value).hostname or ""
            return host if isinstance(host_name(host), x509.DNSName) else ""
        except ValueError:
            return ""
    return None
