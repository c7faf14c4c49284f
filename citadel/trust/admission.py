"""The strict verdict of `pki/verdict.py`, applied to what an operator supplies.

A fault refuses new input. In a state that already has it, it is a warning, so that the state signs as it did and can
be rotated away from.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

from citadel.errors import CitadelError
from citadel.pki.authority import Authority
from citadel.pki.material import Material
from citadel.pki.paths import Certificates, InvalidPath, issued_by
from citadel.pki.verdict import Fault, bundle_faults, link_faults, path_faults, rival_faults, root_faults, stale_copies
from citadel.trust.state import Policy, SigningConfig, State


def check_material(material: Material, policy: Policy) -> None:
    """Refuses CA files that have a fault of their own."""
    authority = material.authority
    faults = (*_own_faults(authority, policy), *_shared_faults([authority], authority.roots, policy))
    for fault in _fatal(faults, policy):
        raise CitadelError(f"{material.sources[fault.certificate]}: {fault.text}")


def check_change(before: State, after: State, now: datetime, source: str) -> None:
    """Refuses a change that brings in a fault, such as a root that proxies would mistake for another in use."""
    known = {fault.text for fault in _faults_in(before, now)}
    for fault in _fatal(_faults_in(after, now), after.policy):
        if fault.text not in known:
            raise CitadelError(f"{source}: {fault.text}")


def check_first_state(state: State, now: datetime) -> None:
    for fault in _fatal(_faults_in(state, now), state.policy):
        source = "--extra-roots" if fault.certificate in state.extra_roots else "the CA's root file"
        raise CitadelError(f"{source}: {fault.text}")


def check_crossing(path: Certificates, policy: Policy) -> None:
    """Refuses a cross-certificate that is yet to be made. In `path`, the new root stands in for it."""
    for fault in _fatal(path_faults(path, policy.trust_domain, policy.server_names), policy):
        raise InvalidPath(fault.text)


def check_crossed(path: Certificates, roots: Certificates, policy: Policy) -> None:
    """Refuses a faulty path through a supplied cross-certificate, up to one of `roots`."""
    crossed = Authority(path, roots)
    for fault in _fatal((*_path_faults(crossed, policy), *_rivals(crossed, roots, policy)), policy):
        raise InvalidPath(fault.text)


def certificate_problems(state: State, now: datetime) -> list[str]:
    return list(dict.fromkeys(fault.text for fault in _faults_in(state, now)))


def _fatal(faults: Iterable[Fault], policy: Policy) -> Iterator[Fault]:
    return (fault for fault in faults if policy.node_proxies or not fault.only_webpki)


def _faults_in(state: State, now: datetime) -> Iterator[Fault]:
    configs = [
        SigningConfig(state.wanted.authority),
        *(e.config for e in state.live(now) if now < e.config.authority.expiry),
    ]
    authorities = list(dict.fromkeys(config.authority for config in configs))
    bundle = tuple(dict.fromkeys((*(root for config in configs for root in config.own_roots), *state.extra_roots)))
    for authority in authorities:
        yield from _own_faults(authority, state.policy)
        yield from stale_copies(authority.path, bundle, now)
    for config in configs:
        for root in bundle:
            if config.signed_cross and issued_by(config.signed_cross, root):
                yield from _path_faults(Authority((*config.chain, root), (root,)), state.policy)
    for root in state.extra_roots:
        yield from root_faults(root)
    yield from _shared_faults(authorities, bundle, state.policy)


def _own_faults(authority: Authority, policy: Policy) -> Iterator[Fault]:
    yield from _path_faults(authority, policy)
    for root in authority.roots:
        yield from root_faults(root)


def _path_faults(authority: Authority, policy: Policy) -> Iterator[Fault]:
    yield from path_faults(authority.path, policy.trust_domain, policy.server_names)
    yield from link_faults(authority.path)


def _shared_faults(authorities: Iterable[Authority], bundle: Certificates, policy: Policy) -> Iterator[Fault]:
    for authority in authorities:
        yield from _rivals(authority, bundle, policy)
    yield from bundle_faults(bundle)


def _rivals(authority: Authority, bundle: Certificates, policy: Policy) -> Iterator[Fault]:
    return rival_faults(authority.path, bundle, policy.trust_domain, policy.server_names)
