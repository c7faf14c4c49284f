import os
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from ipaddress import ip_network
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from hypothesis import given
from hypothesis import strategies as st

from citadel.auth.certificates import check_forwarded, parse_forwarded
from citadel.auth.join import mint_join_token
from citadel.auth.settings import AuthSettings
from citadel.durations import utc_now
from citadel.errors import Unauthenticated
from citadel.pki.authority import Authority
from citadel.pki.builders import Validity
from citadel.pki.certificates import certificates_pem
from citadel.pki.csr import VerifiedCsr
from citadel.pki.keys import generate_key
from citadel.pki.spiffe import SpiffeId
from citadel.trust.emergency import after_emergency
from citadel.trust.revocation.entries import with_revoked, withdrawn
from citadel.trust.state import JoinKey, NewSigner, RevokedLeaf, SigningConfig
from tests.testbed.builders import LeafSigner, cross_sign, make_root, new_target, with_fields
from tests.testbed.gate import JOIN_KEY, STATE, open_gate, spiffe

NOW, DAY = utc_now(), timedelta(days=1)
DB = spiffe("vm", "db")
ROOT_KEY, KEY = generate_key(), generate_key()
ROOT = make_root(ROOT_KEY, "cluster.local", NOW, 10 * DAY)
INTERMEDIATE = cross_sign(make_root(KEY, "cluster.local", NOW, 10 * DAY), ROOT, ROOT_KEY, NOW, NOW + 5 * DAY)
SIGNER = LeafSigner(INTERMEDIATE, KEY)
OURS = STATE.with_epoch(replace(STATE.newest, config=SigningConfig(Authority((INTERMEDIATE, ROOT), (ROOT,)))))
GATEWAYS = (ip_network("10.1.0.0/16"),)


def leaf_for(identity):
    csr = VerifiedCsr(generate_key().public_key())
    return SIGNER.sign_workload(SpiffeId.parse(identity), csr, Validity.between(NOW, NOW + DAY))


LEAF = leaf_for(DB)


def crl(issuer, key, serial):
    entry = x509.RevokedCertificateBuilder(serial, NOW).build()
    return x509.CertificateRevocationListBuilder(issuer.subject, NOW, NOW + DAY, [], [entry]).sign(key, hashes.SHA256())


def forwarded(*values):
    return [("x-forwarded-client-cert", value) for value in values]


def escaped(*certificates):
    return quote(certificates_pem(certificates))


async def test_a_certificate_renews_its_own_identity_when_the_token_has_expired():
    expired = mint_join_token(JOIN_KEY, SpiffeId.parse(DB), DAY, NOW - 2 * DAY)
    async with open_gate(state=OURS, client_certificates=True, trusted_node_accounts=("vm/db",)) as gate:
        grant = await gate.admit(expired, certificate=LEAF)
        assert (str(grant.identity), grant.method) == (DB, "client-certificate")
        assert await gate.verdict(certificate=LEAF, impersonate=spiffe("vm", "other")) == "no_credentials"
    async with open_gate(state=OURS) as gate:
        assert await gate.verdict(expired, certificate=LEAF) == "join_token_expired"


async def test_a_certificate_must_be_current_and_name_one_workload_of_this_mesh():
    server = SIGNER.sign_server(["localhost"], KEY.public_key(), Validity.between(NOW, NOW + DAY))
    async with open_gate(state=OURS, client_certificates=True, trust_domain_aliases=("old.example",)) as gate:
        assert await gate.verdict(certificate=LEAF, now=NOW + DAY) == "certificate_not_current"
        assert await gate.verdict(certificate=server) == "certificate_invalid"
        assert await gate.verdict(certificate=leaf_for(spiffe("vm", "db", "other.example"))) == "foreign_trust_domain"
        old = spiffe("vm", "db", "old.example")
        assert str((await gate.admit(certificate=leaf_for(old))).identity) == old


@pytest.mark.parametrize(
    ("revoked", "refused"),
    [
        (crl(INTERMEDIATE, KEY, LEAF.serial_number), True),
        (crl(ROOT, ROOT_KEY, INTERMEDIATE.serial_number), True),
        (crl(INTERMEDIATE, KEY, 7), False),
        (crl(ROOT, ROOT_KEY, LEAF.serial_number), False),
    ],
    ids=["leaf", "intermediate", "another serial", "same serial from another issuer"],
)
async def test_a_revoked_chain_is_refused_directly_and_forwarded_but_a_token_still_works(revoked, refused):
    header = forwarded(f'Chain="{escaped(LEAF, INTERMEDIATE)}";URI={DB}')
    token, state = mint_join_token(JOIN_KEY, SpiffeId.parse(DB), DAY, NOW), with_fields(OURS, supplied=(revoked,))
    async with open_gate(client_certificates=True, trusted_gateways=GATEWAYS, state=state) as gate:
        verdicts = [
            await gate.verdict(certificate=LEAF),
            await gate.verdict(headers=header, peer="10.1.2.3"),
            await gate.verdict(token, certificate=LEAF),
        ]
        assert await gate.verdict(headers=forwarded(f"URI={DB}"), peer="10.1.2.3") == "forwarded_header_invalid"
    assert verdicts == (
        ["certificate_revoked", "certificate_revoked", "join-token"]
        if refused
        else ["client-certificate", "forwarded-certificate", "client-certificate"]
    )


async def test_a_leaf_that_citadel_revoked_renews_neither_directly_nor_through_a_gateway():
    entry = RevokedLeaf(LEAF.serial_number, next(iter(OURS.rotation.keys)), NOW, NOW + DAY)
    state = withdrawn(with_revoked(OURS, [entry], NOW, "Revoked"), NOW)
    async with open_gate(client_certificates=True, trusted_gateways=GATEWAYS, state=state) as gate:
        assert await gate.verdict(certificate=LEAF) == "certificate_revoked"
        assert await gate.verdict(certificate=leaf_for(DB)) == "client-certificate"
        header = forwarded(f'Cert="{escaped(LEAF)}";URI={DB}')
        assert await gate.verdict(headers=header, peer="10.1.2.3") == "certificate_revoked"
        assert await gate.verdict(headers=forwarded(f"URI={DB}"), peer="10.1.2.3") == "forwarded_header_invalid"


@pytest.mark.parametrize(
    ("peer", "gateways", "verdict"),
    [
        ("10.1.2.3", GATEWAYS, "forwarded-certificate"),
        ("::ffff:10.1.2.3", GATEWAYS, "forwarded-certificate"),
        ("10.2.0.1", GATEWAYS, "gateway_not_trusted"),
        ("127.0.0.1", GATEWAYS, "gateway_not_trusted"),
        ("", GATEWAYS, "gateway_not_trusted"),
        ("10.1.2.3", (), "no_credentials"),
    ],
)
async def test_only_a_listed_address_may_forward_a_certificate(peer, gateways, verdict):
    header = f'By={spiffe("mesh", "gateway")};Hash=ab;Cert="{escaped(LEAF)}";Subject="O=A\\, B;C";URI={DB};DNS=db'
    async with open_gate(state=OURS, trusted_gateways=gateways) as gate:
        assert await gate.verdict(headers=forwarded(header), peer=peer) == verdict


@pytest.mark.parametrize(
    "values",
    [
        ["junk"],
        [""],
        ["Hash=ab;DNS=db"],
        [f"URI={DB};URI={DB}"],
        [f"URI={DB},Hash=ab"],
        [f"URI={DB}", "Hash=ab"],
        [f'Subject="open;URI={DB}'],
        [f'Subject="CN=a\\";URI={DB}"'],
        ["URI=https://db.example"],
        [f"Cert=junk;URI={DB}"],
        [f"Cert={escaped(LEAF)};URI={spiffe('vm', 'other')}"],
    ],
    ids=lambda values: "|".join(values)[:40],
)
async def test_a_forwarded_header_must_be_one_hop_with_one_identity(values):
    async with open_gate(state=OURS, trusted_gateways=GATEWAYS) as gate:
        assert await gate.verdict(headers=forwarded(*values), peer="10.1.2.3") == "forwarded_header_invalid"


@given(st.lists(st.sampled_from(["URI=", DB, "Cert=", "By=", ";", ",", '"', "\\"]) | st.text(max_size=3)).map("".join))
def test_any_header_gives_the_identity_in_it_or_a_refusal(text):
    with suppress(Unauthenticated):
        assert str(check_forwarded([text], "10.1.2.3", OURS, AuthSettings(trusted_gateways=GATEWAYS), NOW)) in text


@given(st.text(st.sampled_from('";,\\=URI') | st.characters(exclude_characters="\n")))
def test_no_subject_can_add_a_field(subject):
    quoted = subject.replace("\\", "\\\\").replace('"', '\\"')
    assert parse_forwarded(f'Subject="{quoted}";URI={DB}') == {"subject": [quoted], "uri": [DB]}


async def test_after_an_emergency_a_gateway_cannot_vouch_for_a_certificate_of_the_dropped_root():
    state = with_fields(OURS, epochs=(replace(OURS.newest, horizon=NOW + DAY),))
    state = after_emergency(state, NewSigner(*new_target(state, NOW)), JoinKey(os.urandom(32)), NOW)
    headers = [f'Chain="{escaped(LEAF, INTERMEDIATE, ROOT)}";URI={DB}', f'Cert="{escaped(LEAF)}";URI={DB}', f"URI={DB}"]
    async with open_gate(state=state, trusted_gateways=GATEWAYS) as gate:
        verdicts = [await gate.verdict(headers=forwarded(header), peer="10.1.2.3") for header in headers]
        later = [await gate.verdict(headers=forwarded(each), peer="10.1.2.3", now=NOW + DAY) for each in headers]
    assert verdicts == ["certificate_not_current", "certificate_not_current", "forwarded_header_invalid"]
    assert later == ["certificate_invalid", "certificate_invalid", "forwarded-certificate"]
