"""`citadel root rotate`: finds the signer to move to, and says what the move will cost."""

import asyncio
import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from cryptography import x509

from citadel.ca import signer
from citadel.cli.declared import with_flags
from citadel.cli.parsing import was_typed
from citadel.cli.procedure import Change
from citadel.cli.root_change import RootProcedure
from citadel.cli.root_csr import FirstSignerOptions
from citadel.cli.state_options import KEY_FLAGS, NewKeyTypeOption, StateOptions
from citadel.cli.terminal import plain
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.flags import Flag
from citadel.pki.answers import SourcedCertificates
from citadel.pki.certificates import name_of
from citadel.pki.crl import Crls
from citadel.pki.keys import KeyRef
from citadel.pki.material import Material
from citadel.replica.inputs import load_certificates, load_material
from citadel.report.revocation import hands_out_crls
from citadel.store.base import load_document, started
from citadel.store.flags import KeyStoreOption, PassphraseOption, location_flag
from citadel.store.locations import Location, open_files
from citadel.trust import renewal, requests, targets
from citadel.trust.answers import rotate_to_signed
from citadel.trust.crossing import ONLY_AN_EMERGENCY
from citadel.trust.emergency import after_emergency
from citadel.trust.needs import Need, NewRoot, Signed
from citadel.trust.state import JOIN_KEY_BYTES, JoinKey, NewSigner, State, Target, Unstarted

if TYPE_CHECKING:
    from citadel.kube.client import Api

_EMERGENCY = """\
This is an emergency rotation. It breaks connections, and cannot be aborted.
- Every other key is deleted and can never be used again, and every join token stops working.
- Stock clients go on trusting the old root until they renew or restart. Until all have, the mesh is split:
  those with old certificates and those with new ones refuse each other.
- To end that soon, restart in this order: istiod, ztunnel, gateways, workloads.
- VMs must join again, with the new root and a new token.
- A stolen intermediate stays valid under its root. It needs a new root, or a CRL from the old one.
"""
_EMERGENCY_UNDER_ONE_ROOT = """\
This is an emergency rotation. It cannot be aborted.
- Every join token stops working, and every other key is deleted for good as soon as the new intermediate is here.
- VMs must join again, with a new token.
- {effect}
- If the root is another, the mesh is split until every workload restarts.
- The stolen intermediate stays valid until the CA above revokes it. Its serial is below.
"""
_NOTHING_BREAKS = "Under the same root, no connection breaks."
_CRLS_BREAK = (
    "Citadel's CRLs are handed out, and will stay out until the stolen intermediate expires. Proxies that have them "
    "REFUSE every workload until it has renewed or restarted. To put that off, first run `citadel revoke --withdraw`."
)


@dataclass(frozen=True)
class RotateOptions:
    """The flags that say which signer to move to, and how."""

    to: Annotated[Location | None, location_flag("CITADEL_ROTATE_TO", "Use these CA files, not a new root.")] = None
    signed: Annotated[
        Path | None, Flag("CITADEL_SIGNED", "The certificate for `citadel root csr`, with its chain.", "FILE")
    ] = None
    roots: Annotated[Path | None, Flag("CITADEL_ROOTS", "The roots to trust with --signed.", "FILE")] = None
    passphrase_file: PassphraseOption = None
    cross_cert: Annotated[Path | None, Flag("CITADEL_CROSS_CERT", "The new root, signed by the old one.")] = None
    same_key: Annotated[bool, Flag("CITADEL_SAME_KEY", "Renew the root with its own key, and with cRLSign.")] = False
    self_signed: Annotated[bool, Flag("CITADEL_SELF_SIGNED", "Leave a corporate root for a generated one.")] = False
    emergency: Annotated[bool, Flag("CITADEL_EMERGENCY", "Drop the old root now. This is an outage.")] = False
    key_type: NewKeyTypeOption = None
    key_store: KeyStoreOption = None

    def __post_init__(self) -> None:
        if self.same_key and (self.to or self.emergency):
            raise CitadelError("--same-key keeps the present key, so it goes with neither --to nor --emergency")
        if len(self.sources) > 1:
            raise CitadelError(f"{' and '.join(self.sources)} each name the next signer: give only one")
        if self.cross_cert and (not (self.to or self.signed) or self.emergency):
            raise CitadelError(
                "--cross-cert vouches for supplied files: give it with --to or --signed, and without --emergency"
            )
        if self.roots and not self.signed:
            raise CitadelError("--roots goes with --signed: give that too")

    @property
    def sources(self) -> list[str]:
        given = {
            "--to": self.to,
            "--signed": self.signed,
            "--same-key": self.same_key,
            "--self-signed": self.self_signed,
        }
        return [flag for flag, value in given.items() if value]

    def check_allowed(self, state: State) -> None:
        """Refuses what would leave a corporate root by accident, or what the replicas would undo."""
        if self.sources and not self.emergency:
            requests.check_no_upstream(state, self.sources[0])
        if not self.sources and not state.policy.upstream and state.target.corporate:
            raise CitadelError(
                f"this mesh is under {name_of(state.target.authority.root)}, and no replica has --upstream. To renew, "
                f"{requests.BY_HAND}{' --emergency' if self.emergency else ''}. To leave that root, pass --self-signed"
            )

    def need(self, state: State, now: datetime) -> Need:
        """Returns what must be signed for a root of Citadel's own."""
        if self.same_key:
            return replace(targets.renewal(state, now), adds_crl_sign=True)
        need = targets.successor(state, now)
        return replace(need, key_type=self.key_type or need.key_type, key_store=self.key_store or need.key_store)

    def cross(self) -> x509.Certificate | None:
        return load_certificates(self.cross_cert)[0] if self.cross_cert else None

    def answer(self, document: State | Unstarted, trust_domain: str) -> Material:
        assert self.signed
        answer, roots = (
            path and SourcedCertificates(str(path), load_certificates(path)) for path in (self.signed, self.roots)
        )
        assert answer
        return _checked(requests.by_hand(document, answer, roots or None, trust_domain, utc_now()))


@dataclass(frozen=True)
class _Rotation:
    """One run of the command. Each way returns the change to store, once it is agreed to."""

    state: State
    options: RotateOptions
    procedure: RootProcedure
    join_key: JoinKey | None
    """Set in an emergency."""

    async def to_files(self, to: Location, api: "Api | None") -> Change:
        options, domain = self.options, self.state.policy.trust_domain
        files = open_files(to, api)
        material = await load_material(files, options.passphrase_file, domain, utc_now(), emergency=options.emergency)
        target = targets.supplied_target(self.state, _checked(material), options.cross())
        return self._proven(self._moving_to(target, material.key, material.crls), material)

    def to_signed(self) -> Change:
        material, cross = self.options.answer(self.state, self.state.policy.trust_domain), self.options.cross()

        def change(state: State, now: datetime) -> State:
            return rotate_to_signed(state, material, now, cross=cross, emergency_join_key=self.join_key)

        return self._proven(change, material)

    def to_upstream(self) -> Change:
        def change(state: State, now: datetime) -> State:
            if not state.policy.upstream:
                raise CitadelError("no replica has --upstream any more: look again, then try again")
            return after_emergency(state, None, self.join_key, now) if self.join_key else renewal.ask(state, now)

        self._agree(change)
        return change

    def to_own_root(self) -> Change:
        def moving_to(root: Signed) -> Change:
            same_key = self.options.same_key
            return self._moving_to(
                *targets.renewed_target(self.state, root) if same_key else targets.generated_target(root)
            )

        need = self.options.need(self.state, utc_now())
        # A key that only this process has leaves nothing behind, so the plan can show the very root that is stored.
        is_harmless = isinstance(need, NewRoot) and not need.key_store and not self.procedure.dry_run
        shown = moving_to(signer.meet(need) if is_harmless else signer.rehearse(need))
        self._agree(shown)
        return shown if is_harmless else moving_to(signer.meet(need))

    def _moving_to(self, target: Target, key: KeyRef, crls: Crls | None = None) -> Change:
        if join_key := self.join_key:
            return lambda state, now: after_emergency(state, NewSigner(target, key, crls), join_key, now)
        return lambda state, now: targets.want(state, target, key, crls, now, "Rotation asked for")

    def _proven(self, change: Change, material: Material) -> Change:
        self._agree(change)
        signer.prove_files(material, utc_now(), self.state.policy.trust_domain)
        return change

    def _agree(self, change: Change) -> None:
        before, after = self.state, change(self.state, utc_now())
        preface = _emergency(before, after) if self.join_key else _lost_key(before)
        self.procedure.agree(before, after, _departure(before, after.target) + preface)


@with_flags
def rotate(
    ctx: typer.Context, where: StateOptions, options: RotateOptions, first: FirstSignerOptions, procedure: RootProcedure
) -> None:
    """Move to a new root or intermediate, with no failed handshake."""
    key_flags = [name for name in KEY_FLAGS if was_typed(ctx, name)]
    if key_flags and options.sources and not options.self_signed:
        raise CitadelError(f"{options.sources[0]} makes no key: leave {KEY_FLAGS[key_flags[0]]} out")

    async def main() -> None:
        async with procedure.open(where, "rotation") as (store, api):
            document = await load_document(store)
            if isinstance(document, Unstarted) and options.signed:
                requests.check_no_upstream(document, "--signed")
                material = options.answer(document, first.domain_of(document))
                return await first.store_first(store, where.state, api, material, document, procedure)
            state = started(store, document)
            options.check_allowed(state)
            rotation = _Rotation(
                state, options, procedure, JoinKey(secrets.token_bytes(JOIN_KEY_BYTES)) if options.emergency else None
            )
            if options.to:
                change = await rotation.to_files(options.to, api)
            elif options.signed:
                change = rotation.to_signed()
            elif options.sources or not state.policy.upstream:
                change = rotation.to_own_root()
            elif any(getattr(options, name) != getattr(state.policy, name) for name in key_flags):
                raise CitadelError("replicas make the key for an upstream: give --key-type and --key-store to them")
            else:
                change = rotation.to_upstream()
            return await procedure.carry_out(store, state, change)

    asyncio.run(main())


def _checked(material: Material) -> Material:
    signer.check_key_of(material.authority.signer, material.key)
    for warning in (*material.damage, *material.warnings):
        typer.echo(plain(f"warning: {warning}").plain, err=True)
    return material


def _emergency(before: State, after: State) -> str:
    keeps_root = after.target.authority.root in before.newest.config.bundle and not after.target.authority.is_root
    effect = _CRLS_BREAK if hands_out_crls(after, utc_now()) else _NOTHING_BREAKS
    text = _EMERGENCY_UNDER_ONE_ROOT.format(effect=effect) if keeps_root else _EMERGENCY
    if after.policy.upstream and not after.renewal.job:
        text += (
            f"- Replicas move back under {after.policy.upstream} as soon as it answers, and proxies then accept a "
            "stolen intermediate of it again. To stay away, first take --upstream off them.\n"
        )
    if before.federation.jwt_keys:
        text += "- Every JWT key is dropped at once. A verifier accepts their tokens until it fetches the keys again.\n"
    if before.renewal.request and before.renewal.request.key_id == after.target.authority.key_id:
        made = format_time(before.renewal.request.made)
        text += (
            f"- The new key has been stored since {made}. If it may be stolen too, use `citadel root csr --new-key`.\n"
        )
    return text


def _lost_key(state: State) -> str:
    """Returns a warning if the present key is out of reach. It is no error, as replicas may reach its HSM."""
    try:
        signer.check_key_of(state.newest.config.authority.signer, state.signing_key)
    except CitadelError as error:
        return f"The present key is out of reach here: {error}.\nA safe rotation needs it; {ONLY_AN_EMERGENCY}.\n"
    return ""


def _departure(state: State, target: Target) -> str:
    if state.target.generated or not target.generated:
        return ""
    return (
        f"This leaves the root {name_of(state.target.authority.root)} for a new self-signed one.\n"
        "Whatever trusts only that root, such as other clusters or the company's systems, will refuse this mesh.\n"
        "To stay under it, get new CA files from its owner and run `citadel root rotate --to FILES`.\n\n"
    )
