"""`citadel root csr`, and the first use of its answer where there is no state yet."""

import asyncio
import secrets
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.ca import signer
from citadel.cli.declared import with_flags
from citadel.cli.parsing import was_typed
from citadel.cli.procedure import Procedure
from citadel.cli.state_options import KEY_FLAGS, NewKeyTypeOption, StateOptions
from citadel.cli.terminal import plain, say
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.pki.certificates import label_of
from citadel.pki.keys import describe_key
from citadel.pki.material import Material
from citadel.pki.spiffe import check_trust_domain
from citadel.pki.subjects import parse_subject
from citadel.store.base import Store, load, update, update_document
from citadel.store.flags import (
    ISTIO_NAMESPACE,
    ROOT_CONFIG_MAP,
    IstioNamespaceOption,
    KeyStoreOption,
    RootConfigMapOption,
)
from citadel.store.locations import Location, RootNames, published_roots
from citadel.trust import requests
from citadel.trust.adoption import ExistingMesh, requested_state
from citadel.trust.state import JOIN_KEY_BYTES, JoinKey, KeyRequest, SharedSettings, State, Unstarted

if TYPE_CHECKING:
    from citadel.kube.client import Api

FirstTrustDomainOption = Annotated[
    str | None,
    Flag(
        "TRUST_DOMAIN",
        "The mesh's trust domain, where there is no state yet.",
        "NAME",
        check_trust_domain,
        name="--trust-domain",
    ),
]


@dataclass(frozen=True)
class RequestOptions:
    """The flags that describe a request's key and subject."""

    subject: Annotated[
        x509.Name | None,
        Flag(
            "CITADEL_SUBJECT",
            "Such as 'CN=Mesh CA 2,O=Example'. The default is a subject that no other key has.",
            "DN",
            parse_subject,
        ),
    ] = None
    new_key: Annotated[bool, Flag("CITADEL_NEW_KEY", "Drop the pending request and its key, and make another.")] = False
    key_type: NewKeyTypeOption = None
    key_store: KeyStoreOption = None
    trust_domain: FirstTrustDomainOption = None

    def domain_of(self, document: State | Unstarted | None) -> str:
        return self.trust_domain or (document if isinstance(document, Unstarted) else SharedSettings()).trust_domain

    def make(self, document: State | Unstarted) -> KeyRequest:
        need = requests.request_need(document, SharedSettings(self.domain_of(document)), utc_now())
        need = replace(need, key_type=self.key_type or need.key_type, key_store=self.key_store or need.key_store)
        return signer.make_request(replace(need, subject=self.subject))

    def check_fits(self, request: KeyRequest) -> None:
        """Refuses to print a pending request that is not what the flags ask for."""
        key_type = describe_key(request.csr.public_key())
        for differs, fact in (
            (self.subject and self.subject != request.csr.subject, f"is for {requests.subject_of(request)}"),
            (self.key_type and self.key_type != key_type, f"has a {key_type} key"),
            (self.key_store and not request.key.in_hsm, "has its key in the state"),
        ):
            if differs:
                raise CitadelError(f"the pending request {fact}: pass --new-key to drop it and make another")


@with_flags
def csr(
    ctx: typer.Context,
    where: StateOptions,
    options: RequestOptions,
    procedure: Procedure,
    withdraw: Annotated[
        bool, Flag("CITADEL_WITHDRAW", "Drop the pending request and its key, and make no other.")
    ] = False,
) -> None:
    """Print a CSR for an intermediate, whose key never leaves the state or the HSM."""
    inherited: dict[str, Any] = {name: None for name in KEY_FLAGS if not was_typed(ctx, name)}
    demanded = replace(options, **inherited)
    if withdraw and (options.subject or options.new_key or demanded.key_type or demanded.key_store):
        raise CitadelError("--withdraw makes no request: give it alone, or replace the request with --new-key")

    async def main() -> None:
        async with procedure.open(where, "rotation") as (store, _):
            if withdraw:
                return await _withdraw(store, procedure)
            request = await _pending_request(store, options, procedure)
            demanded.check_fits(request)
            sys.stdout.buffer.write(request.csr.public_bytes(Encoding.PEM))
            return None

    asyncio.run(main())


async def _pending_request(store: Store, options: RequestOptions, procedure: Procedure) -> KeyRequest:
    found = (await store.read()).document
    document = found or Unstarted(options.domain_of(None))
    requests.check_no_upstream(document, "a signature by hand")
    if document.renewal.request and not options.new_key:
        return document.renewal.request
    if procedure.dry_run:
        instead = (
            f", in place of the one for {requests.subject_of(document.renewal.request)}"
            if document.renewal.request
            else ""
        )
        typer.echo(plain(f"A new key and its request would be stored at {store}{instead}.").plain, err=True)
    procedure.end_if_dry_run(sys.stderr)
    return await _store_request(store, found, document, options.make(document))


async def _store_request(
    store: Store, found: State | Unstarted | None, before: State | Unstarted, request: KeyRequest
) -> KeyRequest:
    def change(latest: State | Unstarted | None) -> State | Unstarted:
        if (latest and latest.renewal.request) != before.renewal.request or (found and not latest):
            raise CitadelError("someone else changed the pending request meanwhile: look again, then try again")
        if isinstance(document := latest or before, State):
            return requests.with_request(document, request, utc_now())
        return document.having(replace(document.renewal, request=request))

    await update_document(store, change)
    notes = (
        [f"the earlier request, for {requests.subject_of(before.renewal.request)}, is dropped"]
        if before.renewal.request
        else []
    )
    if isinstance(before, State):
        notes += _namesake(before, request.csr.subject)
    else:
        notes.append(f"there is no CA at {store} yet, so this will be its first signer; replicas wait for it")
    for note in notes:
        typer.echo(plain(f"warning: {note}").plain, err=True)
    return request


def _namesake(state: State, subject: x509.Name) -> list[str]:
    advice = "ztunnel cannot tell the CRLs of two such signers apart: if you use CRLs, give each key its own subject"
    return [f"a signer in use has this subject, and {advice}"] if requests.shares_a_subject(state, subject) else []


async def _withdraw(store: Store, procedure: Procedure) -> None:
    if (await store.read()).unstarted:
        raise CitadelError(f"{store} holds nothing but the request: delete its state to withdraw it")
    state = await load(store)
    requests.check_no_upstream(state, "a withdrawal")
    withdrawal = requests.without_request(state, utc_now()).journal.timeline[-1].text
    say(f"{withdrawal}, so no certificate for its key can be used.")
    procedure.confirm()

    def change(latest: State) -> State:
        if latest.renewal.request != state.renewal.request:
            raise CitadelError("someone else changed the pending request meanwhile: look again, then try again")
        return requests.without_request(latest, utc_now())

    await update(store, change)
    say("Withdrawn.", "green")


@dataclass(frozen=True)
class FirstSignerOptions:
    """The flags of `root rotate --signed` that count only where there is no state yet."""

    trust_domain: FirstTrustDomainOption = None
    istio_namespace: IstioNamespaceOption = ISTIO_NAMESPACE
    root_configmap: RootConfigMapOption = ROOT_CONFIG_MAP
    force: Annotated[bool, Flag("CITADEL_FORCE", "Store a first signer even if the mesh has other roots.")] = False

    def domain_of(self, document: State | Unstarted) -> str:
        return (
            document.policy.trust_domain if isinstance(document, State) else self.trust_domain or document.trust_domain
        )

    async def store_first(
        self,
        store: Store,
        location: Location,
        api: "Api | None",
        material: Material,
        shown: Unstarted,
        procedure: Procedure,
    ) -> None:
        """Stores the answer for the first replica, which judges it again under its own settings."""
        domain, names = self.domain_of(shown), RootNames(self.istio_namespace, self.root_configmap)
        published = {} if self.force else await published_roots(location, api, names)
        signed = requests.with_signed(shown, material)
        try:
            requested_state(
                SharedSettings(domain), signed, (), JoinKey(secrets.token_bytes(JOIN_KEY_BYTES)), published, utc_now()
            )
        except ExistingMesh as error:
            raise CitadelError(
                f"{error.cause}: start `citadel serve` with the mesh's present CA and run this again, which is then a "
                "safe rotation; or pass --force, and give the replicas --extra-roots or --new-root"
            ) from None
        authority = material.authority
        say(f"{label_of(authority.signer)} will be the first signer, under {label_of(authority.root)}.", "bold")
        procedure.confirm()
        signer.prove_files(material, utc_now(), domain)

        def change(latest: State | Unstarted | None) -> Unstarted:
            if latest != shown:
                raise CitadelError("someone else changed the trust state meanwhile: look again, then try again")
            return signed

        await update_document(store, change)
        say("Stored. `citadel serve` starts from it.", "green")
