"""Each target takes any bytes, and may only return or raise a `CitadelError`. It accepts its samples."""

import base64
import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.addresses import Address
from citadel.auth import settings
from citadel.auth.certificates import parse_forwarded
from citadel.auth.join import mint_join_token, verify_join_token
from citadel.auth.tokens import check_algorithm, check_audience, check_dates, parse_token
from citadel.durations import parse_duration
from citadel.keys.hsm_uri import HsmUri
from citadel.kube.credentials import read_kubeconfig
from citadel.pki.csr import make_csr, verify_csr
from citadel.pki.keys import generate_key
from citadel.pki.material import read_material
from citadel.pki.pem import read_certificates, read_crls, read_key
from citadel.pki.spiffe import SpiffeId
from citadel.report import status
from citadel.store.locations import parse_location
from citadel.trust.adoption import adopted_state
from citadel.trust.codec import decode, encode
from citadel.trust.state import SharedSettings
from tests.testbed.authorities import make_ca

NOW = datetime(2030, 1, 2, 1, tzinfo=UTC)
_ROOT = make_ca("root", now=NOW)
_SIGNER = make_ca("signer", _ROOT, now=NOW)
_FILES = _SIGNER.files()
_WEB = SpiffeId("cluster.local", "shop", "web")
_JOIN_KEY = bytes(32)
_KUBECONFIG = {
    "current-context": "a",
    "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    "clusters": [{"name": "a", "cluster": {"server": "https://api.example", "certificate-authority-data": "YQ=="}}],
    "users": [{"name": "a", "user": {"token": "t"}}],
}
_FLAGS = [
    (parse_duration, "1h30m"),
    (Address.parse, "[::1]:15012"),
    (parse_location, "secret://a/b"),
    (SpiffeId.parse, str(_WEB)),
    (lambda text: str(HsmUri.parse(text)), "pkcs11:token=a;id=%01?module-path=/m.so&pin-source=file:/pin"),
    (settings.parse_accounts, "istio-system/ztunnel,kube-system/ztunnel"),
    (settings.parse_aliases, "a=b,c=d"),
    (settings.parse_networks, "192.0.2.0/24,2001:db8::/32"),
    (
        settings.parse_jwt_rule,
        '{"issuer": "https://id.example", "audiences": ["a"], "jwks_uri": "https://id.example/k"}',
    ),
]


def _text(data):
    return data.decode(errors="surrogateescape")


def _csr(data):
    body = base64.encodebytes(data).decode()
    verify_csr(f"-----BEGIN CERTIFICATE REQUEST-----\n{body}-----END CERTIFICATE REQUEST-----\n")


def _token(data):
    """The header and the claims are fuzzed as JSON, which base64 would hide."""
    header, _, claims = data.partition(b"\n")
    token = parse_token(
        ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in (header, claims, b"s"))
    )
    check_algorithm(token)
    check_dates(token, NOW)
    check_audience(token.claims.get("aud"), ["istio-ca"], "TOKEN_AUDIENCES")


def _state(data):
    state = decode(data, "fuzz")
    status.blockers(state, NOW)
    status.warnings(state, NOW)
    encode(state)


def _ca_files(name):
    def judge(data):
        material = read_material(_FILES | {name: data}, "cluster.local", NOW)
        status.warnings(
            adopted_state(SharedSettings(server_names=("ca.example",)), material, (), os.urandom(32), {}, NOW), NOW
        )

    return judge


def _flag(data):
    if data:
        _FLAGS[data[0] % len(_FLAGS)][0](_text(data[1:]))


def _der(certificate):
    return certificate.public_bytes(Encoding.DER)


TARGETS = {
    "certificates": (lambda data: read_certificates("f", data), [_FILES["cert-chain.pem"], _der(_ROOT.certificate)]),
    "key": (lambda data: read_key("f", data), [_FILES["ca-key.pem"]]),
    "crls": (lambda data: read_crls("f", data), [_ROOT.crl(), _der(x509.load_pem_x509_crl(_ROOT.crl()))]),
    "signer": (_ca_files("ca-cert.pem"), [_der(_SIGNER.certificate)]),
    "root": (_ca_files("root-cert.pem"), [_der(_ROOT.certificate)]),
    "csr": (_csr, [_der(x509.load_pem_x509_csr(make_csr(generate_key()).encode()))]),
    "token": (
        _token,
        [b'{"alg": "RS256", "kid": "k"}\n{"iss": "i", "aud": ["istio-ca"], "exp": 2000000000, "nbf": 1}'],
    ),
    "join-token": (
        lambda data: verify_join_token(_JOIN_KEY, _text(data), "cluster.local", NOW),
        [mint_join_token(_JOIN_KEY, _WEB, timedelta(hours=1), NOW).encode()],
    ),
    "forwarded": (lambda data: parse_forwarded(_text(data)), [f'Hash=ab;Subject="CN=\\"a";URI={_WEB}'.encode()]),
    "kubeconfig": (read_kubeconfig, [json.dumps(_KUBECONFIG).encode()]),
    "state": (_state, [(Path(__file__).parents[1] / "fixtures/state-1.json").read_bytes()]),
    "flags": (_flag, [bytes([number]) + sample.encode() for number, (_, sample) in enumerate(_FLAGS)]),
}
