"""Which DNS names and common name an identity gets. They come from the operator, and never from the CSR."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from cryptography import x509

from citadel.auth.caller import Grant
from citadel.auth.settings import parse_lists
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.pki.names import allows, constrains
from citadel.pki.spiffe import SpiffeId
from citadel.pki.templates import MAX_COMMON_NAME, NO_NAMES, LeafNames, Template, can_be_named, check_apart, is_dns_name
from citadel.store.flags import ISTIO_NAMESPACE
from citadel.trust.state import State

_MAX_TEMPLATES = 16


@dataclass(frozen=True)
class Naming:
    """The operator's templates, and the names that no workload may have."""

    dns_names: tuple[Template, ...] = ()
    common_name: Template | None = None
    namespaces: frozenset[str] = frozenset()
    """The namespaces that the templates apply to. If it is empty, they apply to all."""
    own_hosts: tuple[str, ...] = ()
    """The names of this CA and of istiod."""
    istio_namespace: str = ISTIO_NAMESPACE

    def __post_init__(self) -> None:
        check_apart(self.templates)

    @property
    def templates(self) -> tuple[Template, ...]:
        return (*self.dns_names, *([self.common_name] if self.common_name else []))

    def names_for(self, grant: Grant, state: State) -> LeafNames:
        """A name that cannot be given is left out with its reason, since the workload still needs its certificate."""
        identity = grant.identity
        applies = bool(self.templates) and (not self.namespaces or identity.namespace in self.namespaces)
        if not (applies or grant.dns_names):
            return NO_NAMES
        config, left_out = state.newest.config, {}
        above = (*config.chain, *config.own_roots)

        def given(name: str, fault: str | None) -> bool:
            if fault := fault or self._fault(name, grant, state, above):
                left_out[name] = fault
            return not fault

        ambiguous = None if can_be_named(identity) else "the namespace or the account is not a lower-case DNS label"
        rendered = [template.render(identity) for template in self.dns_names if applies]
        names = [name for name in rendered if given(name, ambiguous or _dns_fault(name))]
        names += [name for name in grant.dns_names if name not in rendered and given(name, self._vm_fault(name, state))]
        common_name = self.common_name.render(identity) if self.common_name and applies else ""
        if common_name and not given(common_name, ambiguous or _common_name_fault(common_name, above)):
            common_name = ""
        return LeafNames(tuple(dict.fromkeys(names)), common_name, tuple(left_out.items()))

    def _vm_fault(self, name: str, state: State) -> str | None:
        if not state.access.gives(name):
            return "it is not given to a VM, or no longer"
        return "a template could give it too" if any(each.could_give(name) for each in self.templates) else None

    def _fault(self, name: str, grant: Grant, state: State, above: Sequence[x509.Certificate]) -> str | None:
        host, owner = name.lower(), _owner(grant)
        if is_reserved(host, (*self.own_hosts, *stored_hosts(state)), self.istio_namespace):
            return "it is reserved"
        if state.access.owner_of(host) not in (None, owner):
            return "it is given to another identity"
        # OpenSSL also holds a common name against the constraints, if it looks like a host.
        if "." in host and not all(allows(ca, x509.DNSName(host)) for ca in above):
            return "a name constraint forbids it"
        return None


@dataclass(frozen=True)
class NameSettings:
    """The flags that add names to workloads' leaves."""

    dns_name: Annotated[
        tuple[str, ...],
        Flag(
            "CITADEL_DNS_NAME",
            "Add a name such as {account}.{namespace}.svc to each leaf. Repeat it, or separate with commas.",
            "TEMPLATE",
        ),
    ] = ()
    common_name: Annotated[
        str | None, Flag("CITADEL_COMMON_NAME", "Give each leaf a subject such as {namespace}/{account}.", "TEMPLATE")
    ] = None
    dns_namespace: Annotated[
        tuple[str, ...],
        Flag(
            "CITADEL_DNS_NAMESPACE",
            "Apply those templates only in this namespace. Repeat it, or separate with commas.",
            "NAME",
        ),
    ] = ()

    def naming(self, own_hosts: Sequence[str], istio_namespace: str) -> Naming:
        texts, namespaces = parse_lists(self.dns_name), parse_lists(self.dns_namespace)
        if len(texts) > _MAX_TEMPLATES:
            raise CitadelError(f"--dns-name is given over {_MAX_TEMPLATES} times, which is the limit")
        if self.dns_namespace and not (namespaces and (texts or self.common_name)):
            raise CitadelError("--dns-namespace narrows --dns-name or --common-name: give it a name, and one of those")
        return Naming(
            dns_names=tuple(dict.fromkeys(_template("--dns-name", Template.for_dns, text) for text in texts)),
            common_name=_template("--common-name", Template.for_common_name, self.common_name)
            if self.common_name
            else None,
            namespaces=frozenset(SpiffeId("any", name, "any").namespace for name in namespaces),
            own_hosts=tuple(own_hosts),
            istio_namespace=istio_namespace,
        )


def _template(flag: str, parse: Callable[[str], Template], text: str) -> Template:
    try:
        return parse(text)
    except CitadelError as error:
        raise CitadelError(f"{flag} {error}") from None


def has_vm_names(grant: Grant, state: State) -> bool:
    """Whether the state gives the identity each name that its credential carries."""
    return all(state.access.owner_of(name) == _owner(grant) for name in grant.dns_names)


def stored_hosts(state: State) -> list[str]:
    """Returns the CA's names. A holder of the JWT issuer's could serve keys of its own to verifiers."""
    issuer = urlsplit(state.policy.jwt.issuer).hostname if state.policy.jwt else None
    return [*state.policy.server_names, *([issuer] if issuer else [])]


def is_reserved(name: str, own_hosts: Iterable[str], istio_namespace: str) -> bool:
    """Whether a holder of this name could pose as the CA, istiod or the API server, and collect tokens."""
    # Each revision of istiod has a Service of its own, and every Service has longer names too.
    services = rf"((istiod|istio-pilot)(-[^.]*)?\.{re.escape(istio_namespace)}|kubernetes\.default)(\..*)?"
    # Inside its own namespace, a Service is also reached by its bare name.
    bare = r"(istiod|istio-pilot)(-[^.]*)?|kubernetes"
    if name.rpartition(".")[2] == "localhost" or re.fullmatch(f"{services}|{bare}", name):
        return True
    always = "istiod.istio-system.svc", "localhost.localdomain"
    hosts = {host.lower().removesuffix(".") for host in (*own_hosts, *always)}
    is_longer = any(name.startswith(f"{host}.") for host in hosts if host.endswith(".svc"))
    return name in hosts or f"*.{name.partition('.')[2]}" in hosts or is_longer


def _owner(grant: Grant) -> str:
    return f"{grant.identity.namespace}/{grant.identity.account}"


def _dns_fault(name: str) -> str | None:
    return None if is_dns_name(name) else "it is too long, or otherwise no DNS name"


def _common_name_fault(name: str, above: Sequence[x509.Certificate]) -> str | None:
    if any(constrains(ca, x509.DirectoryName) for ca in above):
        return "a name constraint forbids a subject"
    return "it is too long for a common name" if len(name) > MAX_COMMON_NAME else None
