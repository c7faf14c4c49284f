"""The linter's rules for CRLs, each shown to fail on a CRL that breaks it."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from pkilint.bin import lint_crl as pkilint

from citadel.errors import CannotSign
from citadel.pki.builders import draft_crl
from citadel.pki.lint import CRL_RULES, CrlIntent, lint_crl
from tests.testbed.authorities import make_ca, pem

NOW, HOUR = datetime(2030, 1, 1, tzinfo=UTC), timedelta(hours=1)
CA, OTHER = make_ca("Signer", now=NOW), make_ca("Other", now=NOW)
END = CA.certificate.not_valid_after_utc
INTENT = CrlIntent(issuer=CA.certificate, number=7, serials=[5], now=NOW)
KEY, OTHER_KEY = (x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key()) for ca in (CA, OTHER))
NUMBER = x509.CRLNumber(7)


def built(name=CA.certificate.subject, start=NOW - HOUR, end=END, serials=(5,), extensions=(KEY, NUMBER)):
    entries = [x509.RevokedCertificateBuilder(serial, NOW).build() for serial in serials]
    extensions = [x509.Extension(value.oid, False, value) for value in extensions]
    return x509.CertificateRevocationListBuilder(name, start, end, extensions, entries).sign(CA.key, hashes.SHA256())


def failures(crl, intent=INTENT):
    try:
        lint_crl(crl, intent)
    except CannotSign as refusal:
        return set(re.findall(r"crl-[a-z-]+", refusal.detail))
    return set()


BROKEN = [
    ("crl-issuer", built(name=OTHER.certificate.subject)),
    ("crl-dates", built(start=NOW)),
    ("crl-dates", built(end=END - HOUR)),
    ("crl-entries", built(serials=())),
    ("crl-entries", built(serials=(5, 6))),
    ("crl-authority-key-id", built(extensions=(NUMBER,))),
    ("crl-authority-key-id", built(extensions=(OTHER_KEY, NUMBER))),
    ("crl-number", built(extensions=(KEY, x509.CRLNumber(6)))),
    ("crl-extensions", built(extensions=(KEY, NUMBER, x509.DeltaCRLIndicator(1)))),
]


@pytest.mark.parametrize(("rule", "crl"), BROKEN)
def test_a_crl_that_breaks_one_rule_is_refused_by_its_name(rule, crl):
    assert rule in [name for name, _, _ in CRL_RULES]
    assert failures(crl) == {rule}


def test_a_signer_without_crl_sign_signs_no_crl():
    barred = make_ca("Signer", key=CA.key, now=NOW, ca=False).certificate
    assert failures(built(), replace(INTENT, issuer=barred)) == {"crl-signer"}


@pytest.mark.parametrize("count", [0, 1, 2000])
def test_what_the_builder_makes_passes_this_linter_and_pkilint(count, tmp_path):
    entries = [((1 << 158) + number, NOW) for number in range(count)]
    crl = draft_crl(CA.certificate, 7, entries, NOW, END).sign(CA.key, hashes.SHA256())
    assert failures(crl, replace(INTENT, serials=dict(entries))) == set()
    if count < 2000:
        (path := tmp_path / "crl.pem").write_bytes(pem(crl))
        assert pkilint.main(["lint", "-t", "CRL", "-p", "PKIX", "--severity", "WARNING", str(path)]) == 0
