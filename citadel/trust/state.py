"""The trust state: the target that the operator wants, and every epoch whose leaves may still be in use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal, TypeAlias, TypeVar

from cryptography import x509

from citadel.pki.authority import Authority
from citadel.pki.bundles import Bundle
from citadel.pki.crl import Crls
from citadel.pki.keys import KeyType, PublicKey, key_id
from citadel.pki.paths import Certificates

MAX_HISTORY = 20
JOIN_KEY_BYTES = 32
JOIN_TOKEN_ID = re.compile(r"[0-9a-f]{8,9}-[0-9a-f]{12}")
DEFAULT_REFRESH_HINT = timedelta(minutes=5)
# The federation standard advises publishing a key for three to five refresh periods before it is used.
_POLLS_AWAITED = 5


@dataclass(frozen=True, slots=True)
class JwtPolicy:
    """How JWT-SVIDs are made."""

    issuer: str
    lifetime: timedelta = timedelta(minutes=5)
    key_type: KeyType = "RSA-2048"
    key_lifetime: timedelta = timedelta(days=30)
    """How long each key signs."""


@dataclass(frozen=True, slots=True)
class SharedSettings:
    """The settings that planning depends on. Each replica records its own on starting, so commands need no flags."""

    trust_domain: str = "cluster.local"
    aliases: tuple[str, ...] = ()
    """Other names of the trust domain."""
    lifetime: timedelta = timedelta(hours=24)
    """The default lifetime of a leaf."""
    margin: timedelta = timedelta(minutes=10)
    hold: bool = False
    publishing: bool = False
    root_lifetime: timedelta = timedelta(days=3650)
    key_type: KeyType = "P-256"
    key_store: str = ""
    """The HSM in which to generate roots. Empty keeps their keys in the state."""
    node_proxies: bool = False
    """Whether ztunnel is served, so that its verifier's verdict counts."""
    server_names: tuple[str, ...] = ()
    """The names that clients dial the CA and istiod by, which name constraints must allow."""
    upstream: str = ""
    """The CA that replicas ask for their intermediate, as --upstream names it."""
    publish_revocations: bool = False
    crl_file: bool = False
    """CRLs are supplied by --crls, so those of the signers are Citadel's to add."""
    refresh_hint: timedelta | None = None
    """How often others are asked to fetch this domain's bundle. It is None if nobody does."""
    jwt: JwtPolicy | None = None
    name_templates: tuple[str, ...] = ()
    """Those of --dns-name and --common-name, so that no VM is given a name that a workload could get."""

    @property
    def domains(self) -> tuple[str, ...]:
        return (self.trust_domain, *self.aliases)

    @property
    def partner_wait(self) -> timedelta:
        """How long others may take to fetch a change of the bundle."""
        return _POLLS_AWAITED * (self.refresh_hint or timedelta(0))

    @property
    def slack(self) -> timedelta:
        """How far beyond need a horizon is raised, so that it is seldom written."""
        return min(timedelta(minutes=10), self.lifetime / 2)

    @property
    def reach(self) -> timedelta:
        """How far ahead a default leaf issued now can keep its epoch live."""
        return self.lifetime + self.slack + self.margin


@dataclass(frozen=True, slots=True)
class Target:
    """The signer and roots that the operator wants. The planner moves the mesh to them."""

    authority: Authority
    generated: bool = False
    cross: x509.Certificate | None = None
    """Supplied by the operator, when Citadel does not have the old root's key."""
    signs_from: datetime | None = None
    """Set when proxies first need time to receive the signer's CRL."""
    corporate: bool = False
    """It was signed for a request of Citadel's, or follows one that was. Only an explicit flag leaves it for a root."""
    upstream: str = ""
    """The upstream that signed it, if one did."""
    renews_at: datetime | None = None
    """When that upstream is asked for the next one."""


@dataclass(frozen=True, slots=True)
class PlannedCross:
    """Stands in a forecast for a cross-certificate that nobody has signed. It is never stored."""

    signer: x509.Certificate
    not_valid_after_utc: datetime

    @property
    def issuer(self) -> x509.Name:
        return self.signer.subject


@dataclass(frozen=True, slots=True)
class SigningConfig:
    """What a reply is made from: who signs, the chain that is sent with each leaf, and the roots to trust."""

    authority: Authority
    cross: x509.Certificate | PlannedCross | None = None
    guests: Certificates = ()
    """Roots trusted only for the length of a rotation."""
    extra_roots: Certificates = ()
    """Others' roots. No rule counts on them, so they change without a new epoch."""

    @property
    def signed_cross(self) -> x509.Certificate | None:
        return None if isinstance(self.cross, PlannedCross) else self.cross

    @property
    def chain(self) -> Certificates:
        return (*self.authority.intermediates, *([self.signed_cross] if self.signed_cross else []))

    @property
    def own_roots(self) -> Certificates:
        return (*self.authority.roots, *self.guests)

    @property
    def bundle(self) -> Certificates:
        return tuple(dict.fromkeys((*self.own_roots, *self.extra_roots)))

    @property
    def stands_alone(self) -> bool:
        return not self.cross and not self.guests


@dataclass(frozen=True, slots=True)
class Epoch:
    """A period in which one signing config was in use."""

    number: int
    config: SigningConfig
    opened: datetime
    horizon: datetime
    """None of its workload leaves outlives this."""
    replaced: datetime | None = None
    held: bool = False
    """Another CA may be signing with the same config, so its leaves are not bounded by the horizon."""
    published: bool = False
    """It has been replaced, but objects in the cluster may still show it."""

    def live_until(self, margin: timedelta) -> datetime:
        """Returns when the last leaf of this epoch is surely gone. Even a held one ends with its signer's path."""
        expiry = self.config.authority.expiry
        if self.held or self.published or self.replaced is None:
            return expiry
        return min(expiry, max(self.horizon, self.replaced) + margin)


@dataclass(frozen=True, slots=True)
class Event:
    """One line of the timeline."""

    at: datetime
    text: str


ActionKind: TypeAlias = Literal[
    "rotation", "release", "denial", "revocation", "export", "backup", "restore", "token", "partner", "name", "clock"
]


@dataclass(frozen=True, slots=True)
class Author:
    """Who acts, and why. The writer states this itself, so whoever can write the state can also forge it."""

    actor: str
    source: Literal["kubernetes", "pod", "login", "replica"]
    """What the name is: a user of the API server, a pod that ran the command, a local login, or a replica's host."""
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Action:
    """One entry of `citadel history`."""

    number: int
    """Counts up from 1, so that a reader can tell what it lacks."""
    at: datetime
    kind: ActionKind
    what: str
    author: Author


@dataclass(frozen=True, slots=True)
class Offer:
    """What a replica last found at --cacerts."""

    digest: str = ""
    """The digest of the authority. It is empty if the files could not be read."""
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Denial:
    """An identity, namespace or node that gets no new certificate."""

    kind: Literal["identity", "namespace", "node"]
    value: str
    reason: str
    added: datetime
    expires: datetime | None = None


@dataclass(frozen=True, slots=True)
class RevokedLeaf:
    """One entry of one signer's CRL."""

    serial: int
    signer: str
    """The ID of the signer's key."""
    revoked: datetime
    expires: datetime


@dataclass(frozen=True, slots=True)
class RevokedName:
    """A name that was revoked, and that replicas still search the ledger for."""

    kind: Literal["identity", "namespace", "node"]
    value: str
    began: datetime
    expires: datetime
    """No leaf that it covers outlives this."""


@dataclass(frozen=True, slots=True)
class Revocations:
    """What Citadel has revoked, and its own CRLs. It lasts from a `citadel revoke` until proxies have no CRL again."""

    judged: datetime
    """The time by which the publisher judges what is handed out. Replicas move it on when that matters."""
    leaves: tuple[RevokedLeaf, ...] = ()
    lookups: tuple[RevokedName, ...] = ()
    crls: Crls = ()
    sole_issuer: tuple[str, ...] = ()
    """The key IDs of the roots under which no unknown CA signs."""
    withdrawn: bool = False
    announced: str = ""
    """The digest of the wanted authority, once the sets that are handed out allow for it. Empty if none is."""
    settles: datetime | None = None
    """When proxies will have had time to receive that news. None once they have."""
    unpublished: bool = False
    """The publisher has yet to confirm that news."""
    overflowed: bool = False
    """A replica found more leaves than the limit allows."""
    problem: str = ""
    """Why a signer's CRL could not be signed."""


@dataclass(frozen=True, slots=True)
class KeyRequest:
    """A new key, and the CSR that asks another CA to make it an intermediate."""

    key: str = field(repr=False)
    csr: x509.CertificateSigningRequest
    made: datetime
    signed: Authority | None = None
    """What came back, checked, until a replica takes it up."""

    @property
    def key_id(self) -> str:
        return key_id(self.csr.public_key())


Urgency: TypeAlias = Literal["scheduled", "now", "emergency"]


@dataclass(frozen=True, slots=True)
class Renewal:
    """The job of getting an intermediate from an upstream. It lasts until the answer is wanted."""

    upstream: str
    urgency: Urgency
    claimed_until: datetime | None = None
    """Until then, one replica is asking and the others leave it alone."""
    retry_at: datetime | None = None
    order: int = 1
    """Rises when the upstream's word on an order is final, so that it is not read again."""
    undecided: str = ""
    """What the upstream is waiting for."""
    failures: int = 0
    failed_at: datetime | None = None
    problem: str = ""


@dataclass(frozen=True, slots=True)
class JwtKey:
    """A key for JWT-SVIDs. It is published from when it is stored until after it `expires`."""

    key: str = field(repr=False)
    public_key: PublicKey
    signs_from: datetime
    signs_until: datetime
    expires: datetime
    """None of its tokens outlives this."""

    @property
    def id(self) -> str:
        return key_id(self.public_key)


@dataclass(frozen=True, slots=True)
class Partner:
    """Another trust domain, and how its bundle is kept current."""

    domain: str
    bundle: Bundle | None = None
    """The last good one."""
    url: str = ""
    endpoint_id: str = ""
    """The SPIFFE ID that the endpoint must show, in the profile https_spiffe. It is empty in https_web."""
    web_roots: Certificates = ()
    """The roots for https_web, in place of the system's."""
    polled: datetime | None = None
    refreshed: datetime | None = None
    """When a poll last succeeded."""
    problem: str = ""


@dataclass(frozen=True, slots=True)
class BundleMark:
    """The contents of this domain's bundle, and the generation in which it came to have them."""

    digest: str
    generation: int


@dataclass(frozen=True, slots=True)
class Unstarted:
    """Stands in the place of the trust state while another CA signs the first signer."""

    trust_domain: str
    request: KeyRequest | None = None
    renewal: Renewal | None = None


@dataclass(frozen=True, slots=True)
class State:
    """Everything that the replicas of one CA share."""

    id: str
    generation: int
    policy: SharedSettings
    wanted: Target
    epochs: tuple[Epoch, ...]
    """Oldest first, and never empty."""
    keys: Mapping[str, str] = field(repr=False)
    """The reference of each signing key, by its ID: PEM, or a PKCS#11 URI."""
    join_key: bytes = field(repr=False)
    previous: Target | None = None
    extra_roots: Certificates = ()
    bridges: Certificates = ()
    """Long-lived cross-certificates for the CA's own TLS chain, newest first."""
    crls: Crls = ()
    crls_judged: datetime | None = None
    """When the CRLs' dates were last judged. Without it, the CRLs need only cover this CA's own paths."""
    barred: tuple[str, ...] = ()
    """The keys dropped in an emergency."""
    split_until: datetime | None = None
    """When the last leaf from before the latest emergency ends."""
    seen: tuple[str, ...] = ()
    """Digests of the --cacerts contents that have already counted."""
    offer: Offer | None = None
    publication_problem: str = ""
    denials: tuple[Denial, ...] = ()
    history: tuple[Event, ...] = ()
    written: datetime | None = None
    """When a replica that believed its clock last wrote the state, or an operator confirmed the time."""
    moved_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """New references to `keys`. Each replaces the old one only once a replica has signed with it."""
    retired: tuple[str, ...] = ()
    """The key IDs of roots that this CA has signed under and left, newest last."""
    extra_roots_empty: bool = False
    """A replica was given --extra-roots, and found nothing in the file."""
    planning_problem: str = ""
    """Why a replica could not take the next step."""
    request: KeyRequest | None = None
    renewal: Renewal | None = None
    stolen: tuple[Certificates, ...] = ()
    """The path of each intermediate that was dropped in an emergency, and has not expired."""
    revocations: Revocations | None = None
    generated: tuple[str, ...] = ()
    """Those of `keys` that belong to roots which Citadel generated, and which are no longer wanted."""
    partners: tuple[Partner, ...] = ()
    jwt_keys: tuple[JwtKey, ...] = ()
    """Oldest first."""
    vm_names: Mapping[str, str] = field(default_factory=dict)
    """The NAMESPACE/ACCOUNT that each DNS name is given to."""
    bundle_mark: BundleMark | None = None
    actions: tuple[Action, ...] = ()
    """The latest ones, oldest first."""
    ended_tokens: Mapping[str, str] = field(default_factory=dict)
    """For each join token that has ended early, by its ID: how it was spent, or nothing if it is withdrawn."""
    restored: int = 0
    """The generation at which the state last came back from a backup, which knows nothing of later spends."""

    @property
    def newest(self) -> Epoch:
        return self.epochs[-1]

    @property
    def signing_key(self) -> str:
        """The reference of the key that signs leaves."""
        return self.keys[self.newest.config.authority.key_id]

    @property
    def rotating(self) -> bool:
        config = self.newest.config
        return config.authority != self.wanted.authority or not config.stands_alone

    @property
    def progress(self) -> tuple[int, int, datetime, int]:
        """A rank that rises with every write. Of two diverged copies, the one on which more depends ranks higher."""
        return len(self.barred), self.newest.number, self.newest.horizon, self.generation

    @property
    def last_written(self) -> datetime:
        """When the state was last written. The first release does not store that, so its latest note stands in."""
        return self.written or (self.history[-1].at if self.history else self.newest.opened)

    def surely_past(self, now: datetime) -> datetime:
        """Returns a moment that has passed even if the clock has jumped ahead. New CA certificates start from it."""
        return min(now, self.last_written)

    def older_live(self, now: datetime) -> tuple[Epoch, ...]:
        return tuple(epoch for epoch in self.epochs[:-1] if now < epoch.live_until(self.policy.margin))

    def live(self, now: datetime) -> tuple[Epoch, ...]:
        return (*self.older_live(now), self.newest)

    def with_epoch(self, changed: Epoch) -> "State":
        return replace(self, epochs=tuple(changed if e.number == changed.number else e for e in self.epochs))

    def with_publication_problem(self, problem: str) -> "State":
        """Records what blocks the publisher, unless publishing has been turned off: nothing would then clear it."""
        problem = problem if self.policy.publishing else ""
        return self if problem == self.publication_problem else replace(self, publication_problem=problem)

    def noting(self, now: datetime, text: str) -> "State":
        """Adds a line to the history. A note is no evidence that the clock is right, so `last_written` stays."""
        return replace(self, written=self.last_written, history=(*self.history, Event(now, text))[-MAX_HISTORY:])


Document = TypeVar("Document", State, Unstarted)
"""Either of the two things that a store can hold."""
