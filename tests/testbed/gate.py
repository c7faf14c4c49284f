"""Authentication under test: inside the test as a `Gate`, or through a real server with `served`."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

import grpc
import jwt
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from citadel.auth.authenticator import AuthenticatorChain
from citadel.auth.caller import Credentials
from citadel.auth.settings import AuthSettings
from citadel.durations import utc_now
from citadel.errors import Refusal
from citadel.kube.client import connect
from citadel.pki.spiffe import SpiffeId
from citadel.server.authentication import open_authenticator
from citadel.store.base import update
from citadel.store.folder import FolderStore
from citadel.trust.state import Denial, SharedSettings, State
from tests.testbed.builders import new_state, with_fields
from tests.testbed.ca import leaf_of, sign
from tests.testbed.process import until

JOIN_KEY = b"k" * 32
STATE = with_fields(new_state(SharedSettings(), utc_now()), join_key=JOIN_KEY)
_STATUSES = {"auth_unavailable": "UNAVAILABLE", "auth_overloaded": "RESOURCE_EXHAUSTED"}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
REVIEWS = {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"]}


def watching(*resources):
    return {"apiGroups": [""], "resources": list(resources), "verbs": ["list", "watch"]}


def least_kubeconfig(cluster, *, watches=("pods", "serviceaccounts"), secrets_in=None, proxy=None):
    """For a new account that has only the documented permissions."""
    account = (cluster.create_namespace(), "citadel")
    cluster.grant(*account, [REVIEWS, watching(*watches)] if watches else [REVIEWS])
    if secrets_in:
        cluster.grant(*account, [watching("secrets")], within=secrets_in)
    return cluster.kubeconfig(account=account, proxy=proxy)


def spiffe(namespace, account, trust_domain="cluster.local"):
    return f"spiffe://{trust_domain}/ns/{namespace}/sa/{account}"


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def resign(token, key, *, algorithm=None, kid=None, **changes):
    """The token with some claims changed (None removes one), signed by `key`."""
    header = jwt.get_unverified_header(token)
    claims = {name: value for name, value in (claims_of(token) | changes).items() if value is not None}
    return jwt.encode(claims, key, algorithm or header["alg"], {"kid": kid or header["kid"]})


def segment(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@dataclass
class Gate:
    authenticator: AuthenticatorChain
    registry: CollectorRegistry
    state: State

    async def admit(self, token=None, *, cluster_id=None, headers=(), now=None, peer="127.0.0.1", **credentials):
        headers = [*headers, *([("authorization", f"Bearer {token}")] if token is not None else [])]
        headers += [("clusterid", cluster_id)] if cluster_id is not None else []
        return await self.authenticator.admit(
            Credentials(tuple(headers), peer, **credentials), self.state, now or utc_now()
        )

    async def refusal(self, token=None, **options):
        try:
            grant = await self.admit(token, **options)
        except Refusal as refusal:
            return refusal
        raise AssertionError(f"granted: {grant}")

    async def verdict(self, token=None, **options):
        """The method that admitted the caller, or the reason that refused it."""
        try:
            return (await self.admit(token, **options)).method
        except Refusal as refusal:
            return refusal.reason

    async def until(self, verdict, token, **options):
        """Asks until the verdict is this one."""
        for _ in range(600):
            if (last := await self.verdict(token, **options)) == verdict:
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"the verdict stayed {last}, and never became {verdict}")

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, {"cluster": "Kubernetes", **labels})


@asynccontextmanager
async def open_gate(kubeconfig=None, *, state=STATE, ready=True, **settings):
    registry = CollectorRegistry()
    async with (
        connect(kubeconfig) if kubeconfig else nullcontext() as api,
        open_authenticator(AuthSettings(**settings), api=api, registry=registry) as authenticator,
    ):
        if ready:
            await until(lambda: authenticator.unready() is None)
        yield Gate(authenticator, registry, state)


def served(ca, token=None, *, channel=None, **request):
    """What a real server does with a request: the identity that it issues, or the reason in its audit line."""
    try:
        reply = sign(channel, token, **request) if channel else ca.sign(token, **request)
    except grpc.RpcError as error:
        status, details = error.code().name, error.details()
    else:
        return str(SpiffeId.of(leaf_of(reply)))
    (line,) = (line for line in ca.events("refused") if line["request_id"] in details)
    assert status == _STATUSES.get(line["reason"], "UNAUTHENTICATED")
    return line["reason"]


def deny(ca, identity):
    denials = (Denial("identity", identity, "stolen", utc_now()),)
    asyncio.run(update(FolderStore(ca.state), lambda state: with_fields(state, denials=denials)))
