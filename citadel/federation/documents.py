"""What the bundle endpoint serves: the SPIFFE bundle, and OIDC's discovery document and keys."""

from typing import Any
from urllib.parse import unquote, urlsplit

from citadel.pki.bundles import bundle_json, jwk_of
from citadel.pki.jwt_svid import algorithms_for
from citadel.trust.own_bundle import own_bundle
from citadel.trust.state import State

DISCOVERY_PATH, KEYS_PATH = "/.well-known/openid-configuration", "/keys"


def documents(state: State) -> dict[str, dict[str, Any]]:
    """Returns each document by its path. OIDC's are under the issuer's path, and also at the top for proxies."""
    found = {"/": bundle_json(own_bundle(state))}
    if policy := state.policy.jwt:
        for prefix in ("", unquote(urlsplit(policy.issuer).path).rstrip("/")):
            found |= {prefix + DISCOVERY_PATH: _discovery(policy.issuer), prefix + KEYS_PATH: oidc_keys(state)}
    return found


def oidc_keys(state: State) -> dict[str, Any]:
    """These are apart from the SPIFFE bundle, as OIDC verifiers want `use: sig`, an algorithm, and no roots."""
    about = (
        {"use": "sig", "kid": key.id, "alg": algorithms_for(key.public_key)[0]} for key in state.federation.jwt_keys
    )
    return {"keys": [each | jwk_of(key.public_key) for each, key in zip(about, state.federation.jwt_keys, strict=True)]}


def _discovery(issuer: str) -> dict[str, Any]:
    return {
        "issuer": issuer,
        "jwks_uri": issuer.rstrip("/") + KEYS_PATH,
        "authorization_endpoint": "",
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        # Verifiers read this once, so it lists what a later key may use too.
        "id_token_signing_alg_values_supported": ["RS256", "ES256"],
    }
