"""Envoy's `Secret` messages, built from values."""

import hashlib
from dataclasses import dataclass, field

from google.protobuf.any_pb2 import Any

from citadel._proto import secret_pb2
from citadel.agent.identity import Identity
from citadel.agent.update import Revocations
from citadel.pki.certificates import certificates_pem
from citadel.pki.crl import Crls, crls_pem
from citadel.pki.keys import PrivateKey, key_pem
from citadel.pki.paths import Certificates

TYPE_URL = f"type.googleapis.com/{secret_pb2.Secret.DESCRIPTOR.full_name}"


@dataclass(frozen=True, slots=True)
class Secret:
    """One serialised secret, with its name and version."""

    name: str
    version: str
    message: bytes = field(repr=False)

    def packed(self) -> Any:
        return Any(type_url=TYPE_URL, value=self.message)


def version_of(content: bytes) -> str:
    """Derives a version from content alone, so that nothing is pushed twice, even after a restart."""
    return hashlib.sha256(content).hexdigest()[:16]


def certificate_secret(name: str, chain: Certificates, key: PrivateKey) -> Secret:
    secret = secret_pb2.Secret(name=name)
    secret.tls_certificate.certificate_chain.inline_bytes = certificates_pem(chain)
    secret.tls_certificate.private_key.inline_bytes = key_pem(key)
    return _sealed(secret)


def roots_secret(name: str, roots: Certificates, revocations: Revocations | None = None) -> Secret:
    secret = secret_pb2.Secret(name=name)
    secret.validation_context.trusted_ca.inline_bytes = certificates_pem(roots)
    if revocations and revocations.crls:
        secret.validation_context.crl.inline_bytes = crls_pem(revocations.crls)
        secret.validation_context.only_verify_leaf_cert_crl = revocations.leaf_only
    return _sealed(secret)


def trust_domain_secret(name: str, identity: Identity, crls: Crls) -> Secret:
    """Returns roots that each vouch for one trust domain only. This validator reads its CRLs from among the roots."""
    config = secret_pb2.SPIFFECertValidatorConfig()
    own = certificates_pem(identity.roots) + crls_pem(crls)
    config.trust_domains.add(name=identity.spiffe_id.trust_domain).trust_bundle.inline_bytes = own
    for domain, bundle in identity.partners.items():
        if bundle.roots:
            config.trust_domains.add(name=domain).trust_bundle.inline_bytes = certificates_pem(bundle.roots)
    secret = secret_pb2.Secret(name=name)
    secret.validation_context.custom_validator_config.name = "envoy.tls.cert_validator.spiffe"
    secret.validation_context.custom_validator_config.typed_config.Pack(config)
    return _sealed(secret)


def _sealed(secret: secret_pb2.Secret) -> Secret:
    message = secret.SerializeToString(deterministic=True)
    return Secret(secret.name, version_of(message), message)
