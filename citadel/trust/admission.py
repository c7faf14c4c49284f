"""The strict verdict of `pki/verdict.py`, applied to what an operator supplies.

A fault refuses new input. In a state that already has it, it is a warning, so that the state signs as it did and can
be rotated away from. So is a fault of a root that workloads already trust, as Citadel may not drop such a root unasked.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from citadel.errors import CitadelError
from citadel.pki.authority import Authority
from citadel.pki.material import Material
from citadel.pki.paths import Certificates, InvalidPath, issued_by
from citadel.pki.verdict import (
    Fault,
    bundle_faults,
    ending_copies,
    link_faults,
    path_faults,
    rival_faults,
    root_faults,
    size_faults,
    stale_copies,
    stranded_intermediates,
    usage_faults,
)
from citadel.trust.state import SharedSettings, SigningConfig, State

_SOON = timedelta(days=30)


def trusted_roots(state: State) -> Certificates:
    """Returns the roots that workloads are given, or will be."""
    return tuple(dict.fromkeys((*state.target.authority.roots, *state.newest.config.bundle)))


def check_material(material: Material, policy: SharedSettings, trusted: Certificates) -> None:
    """Refuses CA files that have a fault of their own, unless it lies in a root that is already `trusted`."""
    authority = material.authority
    of_roots = _bundle_faults([authority], authority.roots, policy, trusted)
    for fault in _fatal(_unexcused(_path_faults(authority, policy), of_roots, trusted), policy):
        raise CitadelError(f"{material.sources[fault.certificate]}: {fault.text}")


def check_size(material: Material, trusted: Certificates) -> None:
    """The part of `check_material` that cannot wait until the certificates are stored."""
    authority = material.authority
    new_root = () if authority.root in trusted else (authority.root,)
    for fault in (*size_faults(authority.intermediates), *size_faults(new_root)):
        raise CitadelError(f"{material.sources[fault.certificate]}: {fault.text}")


def check_change(before: State, after: State, now: datetime, source: str) -> None:
    """Refuses a change that brings in a fault, such as a root that proxies would mistake for another in use."""
    for fault in new_faults(before, after, now):
        raise CitadelError(f"{source}: {fault.text}")


def new_faults(before: State, after: State, now: datetime) -> list[Fault]:
    """Returns the faults for which a change would be refused."""
    known = {fault.text for fault in _faults_in(before, now)}
    return [fault for fault in _fatal(_faults_in(after, now), after.policy) if fault.text not in known]


def check_first_state(state: State, trusted: Certificates, now: datetime) -> None:
    for fault in _fatal(_faults_in(state, now, trusted), state.policy):
        source = "--extra-roots" if fault.certificate in state.inputs.extra_roots else "the CA's root file"
        raise CitadelError(f"{source}: {fault.text}")


def check_crossing(path: Certificates, policy: SharedSettings) -> None:
    """Refuses a cross-certificate that is yet to be made. In `path`, the new root stands in for it."""
    for fault in _fatal(path_faults(path, policy.trust_domain, policy.server_names), policy):
        raise InvalidPath(fault.text)


def check_crossed(path: Certificates, roots: Certificates, policy: SharedSettings) -> None:
    """Refuses a faulty path through a supplied cross-certificate, up to one of `roots`."""
    crossed = Authority(path, roots)
    for fault in _fatal((*_path_faults(crossed, policy), *_rivals(crossed, roots, policy)), policy):
        raise InvalidPath(fault.text)


def certificate_problems(state: State, now: datetime) -> list[str]:
    wanted = state.target
    cross = wanted.cross if state.rotating else None
    faults = (
        *_faults_in(state, now),
        *_ending_copies(state, now, wanted.authority.expiry),
        *usage_faults(SigningConfig(wanted.authority, cross).chain),
    )
    return list(dict.fromkeys(fault.text for fault in faults))


def _fatal(faults: Iterable[Fault], policy: SharedSettings) -> Iterator[Fault]:
    return (fault for fault in faults if policy.node_proxies or not fault.only_webpki)


def _unexcused(of_paths: Iterable[Fault], of_roots: Iterable[Fault], trusted: Certificates) -> list[Fault]:
    """Leaves out the faults of trusted roots. What such a root forbids the path below it still counts."""
    of_roots = list(of_roots)
    excused = [fault for fault in of_roots if fault.certificate in trusted]
    return [fault for fault in (*of_paths, *of_roots) if fault not in excused]


def _faults_in(state: State, now: datetime, trusted: Certificates = ()) -> list[Fault]:
    configs = [
        SigningConfig(state.target.authority),
        *(e.config for e in state.live(now) if now < e.config.authority.expiry),
    ]
    authorities = list(dict.fromkeys(config.authority for config in configs))
    bundle = tuple(
        dict.fromkeys((*(root for config in configs for root in config.own_roots), *state.inputs.extra_roots))
    )
    crossed = [
        Authority((*config.chain, root), (root,))
        for config in configs
        for root in bundle
        if config.signed_cross and issued_by(config.signed_cross, root)
    ]
    of_paths = (fault for authority in (*authorities, *crossed) for fault in _path_faults(authority, state.policy))
    of_roots = (
        *(fault for authority in authorities for fault in stale_copies(authority.path, bundle, now)),
        *_ending_copies(state, now, now + _SOON),
        *_bundle_faults(authorities, bundle, state.policy, trusted),
    )
    return _unexcused(of_paths, of_roots, trusted)


def _ending_copies(state: State, now: datetime, until: datetime) -> Iterator[Fault]:
    """Looks only at the roots that are to stay. The old copy of a renewed root goes by itself."""
    wanted = state.target.authority
    return ending_copies(wanted.path, (*wanted.roots, *state.inputs.extra_roots), now, until)


def _path_faults(authority: Authority, policy: SharedSettings) -> Iterator[Fault]:
    yield from path_faults(authority.path, policy.trust_domain, policy.server_names)
    yield from link_faults(authority.path)
    yield from size_faults(authority.intermediates)


def _bundle_faults(
    authorities: Sequence[Authority], bundle: Certificates, policy: SharedSettings, trusted: Certificates
) -> Iterator[Fault]:
    for root in bundle:
        yield from root_faults(root)
        yield from size_faults((root,))
    for authority in authorities:
        yield from _rivals(authority, bundle, policy)
    yield from stranded_intermediates([authority.path for authority in authorities], bundle)
    # Of two roots that clash, the later is blamed, and that must be the newcomer.
    yield from bundle_faults(tuple(sorted(bundle, key=lambda root: root not in trusted)))


def _rivals(authority: Authority, bundle: Certificates, policy: SharedSettings) -> Iterator[Fault]:
    return rival_faults(authority.path, bundle, policy.trust_domain, policy.server_names)
