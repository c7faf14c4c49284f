"""Templates for the names in leaves, such as `{account}.{namespace}.svc`. No two identities can get one name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from citadel.errors import CitadelError
from citadel.pki.spiffe import SpiffeId

_PLACEHOLDER = re.compile(r"\{account\}|\{namespace\}")
_LABEL = re.compile(r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")
# What a namespace or an account cannot contain, and so can stand between them.
_SEPARATOR = re.compile(r"([^a-z0-9{}-])")
_IN_A_COMMON_NAME = re.compile(r"[A-Za-z0-9._:/@-]+")
_MAX_LABEL, _MAX_DNS_NAME = 63, 253
MAX_COMMON_NAME = 64


@dataclass(frozen=True, slots=True)
class LeafNames:
    """What a workload's leaf is called, beside its SPIFFE ID."""

    dns: tuple[str, ...] = ()
    common_name: str = ""
    left_out: tuple[tuple[str, str], ...] = ()
    """Each name that it could not be given, with the reason."""


NO_NAMES = LeafNames()


@dataclass(frozen=True, slots=True)
class Template:
    """A name with a place for the namespace and one for the account, each in a part of its own."""

    text: str

    @classmethod
    def for_dns(cls, text: str) -> "Template":
        template = cls._checked(text.strip().lower().removesuffix("."))
        if not is_dns_name(template.example):
            raise CitadelError(f"{text!r} does not give a DNS name: use letters, digits, '-' and '.', and no wildcard")
        return template

    @classmethod
    def for_common_name(cls, text: str) -> "Template":
        template = cls._checked(text.strip())
        if not _IN_A_COMMON_NAME.fullmatch(template.example) or len(template.example) > MAX_COMMON_NAME:
            raise CitadelError(f"{text!r} does not give a common name: use up to 64 letters, digits and any of ._:/@-")
        return template

    @classmethod
    def _checked(cls, text: str) -> "Template":
        example = "write it like {account}.{namespace}.svc"
        if set("{}") & set(_PLACEHOLDER.sub("", text)):
            raise CitadelError(f"{text!r} has a placeholder other than {{account}} and {{namespace}}: {example}")
        template = cls(text)
        if len(set(_PLACEHOLDER.findall(text))) < 2:
            raise CitadelError(f"{text!r} would give many identities one name, as it lacks a placeholder: {example}")
        if any(len(_PLACEHOLDER.findall(part)) > 1 for part in template.parts):
            raise CitadelError(
                f"{text!r} could give two identities one name, as what stands between its placeholders may also be "
                f"in a namespace or an account: {example}"
            )
        return template

    @property
    def parts(self) -> list[str]:
        """The labels and the separators between them. Most verifiers ignore case, so this does too."""
        return _SEPARATOR.split(self.text.lower())

    @property
    def example(self) -> str:
        return self.text.format(account="a", namespace="n")

    def render(self, identity: SpiffeId) -> str:
        """The result is this identity's alone only if it `can_be_named`."""
        return self.text.format(account=identity.account, namespace=identity.namespace)

    def could_give(self, name: str) -> bool:
        return _may_meet(self.parts, _SEPARATOR.split(name.lower()))


def can_be_named(identity: SpiffeId) -> bool:
    """With a dot or a capital letter, an account could pass for another, or for another part of the template."""
    return bool(_LABEL.fullmatch(identity.namespace) and _LABEL.fullmatch(identity.account))


def is_dns_name(name: str) -> bool:
    labels = name.split(".")
    is_address = labels[-1].isdigit()
    fits = len(name) <= _MAX_DNS_NAME and all(len(label) <= _MAX_LABEL for label in labels)
    return fits and not is_address and all(map(_LABEL.fullmatch, labels))


def parse_dns_name(text: str) -> str:
    """Returns a name as leaves have it: in lower case, and with no dot at its end."""
    if not is_dns_name(name := text.strip().lower().removesuffix(".")) or not text.isascii():
        raise CitadelError(
            f"{text[:300]!r} is not a DNS name: use letters, digits, '-' and '.', and no wildcard or address"
        )
    return name


def check_apart(templates: Sequence[Template]) -> None:
    for one, other in combinations(templates, 2):
        if one.parts != other.parts and _may_meet(one.parts, other.parts):
            raise CitadelError(
                f"{one.text!r} and {other.text!r} could give two identities one name: make them differ in a fixed part"
            )


def _may_meet(one: list[str], other: list[str]) -> bool:
    return len(one) == len(other) and all(map(_parts_may_meet, one, other))


def _parts_may_meet(one: str, other: str) -> bool:
    match _PLACEHOLDER.split(one), _PLACEHOLDER.split(other):
        case [start, end], [other_start, other_end]:
            starts_agree = start.startswith(other_start) or other_start.startswith(start)
            return starts_agree and (end.endswith(other_end) or other_end.endswith(end))
        case ([start, end], [fixed]) | ([fixed], [start, end]):
            return bool(re.fullmatch(f"{re.escape(start)}.+{re.escape(end)}", fixed))
    return one == other
