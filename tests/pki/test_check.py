"""What `citadel check` says about the files of a corporate PKI."""

import json
import re

import pytest
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, pkcs12
from typer.testing import CliRunner

from citadel.cli.app import build_app
from tests.pki.traits import hierarchy_with
from tests.testbed.authorities import make_ca, openssl, pem

SIGNER, ROOT = 0, 1
NODE_PROXIES = ("--trusted-node-accounts", "istio-system/ztunnel")


def check(folder, *flags):
    result = CliRunner().invoke(build_app(["check"]), ["check", str(folder), "--output", "json", *flags])
    verdict = json.loads(result.stdout)
    assert verdict["can_sign"] == (result.exit_code == 0)
    return verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trait", "level", "message"),
    [
        ("another directory permitted", ROOT, "root-cert.pem: 'CN=root.* forbid the name 'CN=signer.*widened"),
        ("directory permitted, critical", ROOT, "root-cert.pem: 'CN=root.* directoryName, which Go refuses"),
        ("PSS with a long salt", SIGNER, "ca-cert.pem: 'CN=signer.* RSA-PSS .* salt as long as the hash"),
        ("SHA224", SIGNER, "ca-cert.pem: 'CN=signer.* SHA-224.*SHA-256"),
        ("SHA1", SIGNER, "ca-cert.pem.*'CN=signer.* SHA-1.*SHA-256"),
        ("RSA with SHA-1", SIGNER, "ca-cert.pem.*'CN=signer.* SHA-1.*SHA-256"),
        ("key typed as RSA-PSS", ROOT, "root-cert.pem: 'CN=root.* typed as RSA-PSS.*plain RSA key"),
        ("curve spelled out", SIGNER, "ca-cert.pem: 'CN=signer.* curve is spelled out.*named curve"),
        ("explicit policy after 0", SIGNER, "ca-cert.pem: 'CN=signer.* explicit policy.*requireExplicitPolicy"),
        ("& in a PrintableString", SIGNER, "ca-cert.pem, block 1: .*R&D.* PrintableString.*UTF8String"),
        ("_ in a PrintableString", SIGNER, "ca-cert.pem, block 1: .*my_ca.* PrintableString.*UTF8String"),
        ("Latin-1 in a TeletexString", SIGNER, "ca-cert.pem, block 1: .* TeletexString.*UTF8String"),
        ("issuer in another encoding", ROOT, "'CN=signer.* encodes its issuer's name differently"),
        ("wrong authority key identifier", SIGNER, "'CN=signer.* authority key identifier"),
        ("namesake root, no authority key identifier", SIGNER, "same subject.*'CN=signer.* no authority key ident"),
        ("an expired copy of the root", ROOT, "root file: 'CN=root.* second copy.*remove it"),
        ("CRL not begun", ROOT, "ca-crl.pem .*'CN=root.* not valid until"),
        ("revoked", ROOT, "ca-crl.pem revokes 'CN=root"),
    ],
)
def test_a_refusal_names_the_file_the_certificate_the_cause_and_the_fix(tmp_path, trait, level, message):
    problem = check(hierarchy_with((trait, level)).save(tmp_path))["problem"]
    assert re.search(message, problem)
    assert not re.search(r"\badd\b|again", problem)


@pytest.mark.parametrize(
    "changes",
    [
        [("its issuer's subject", SIGNER)],
        [("version 1", ROOT)],
        [("SHA1", ROOT)],
        [("P-521", ROOT), ("P-521", SIGNER), ("SHA512", SIGNER)],
        [("SHA512", SIGNER)],
        [("PSS", SIGNER)],
        [("namesake root", ROOT)],
        [("DNS permitted", SIGNER)],
    ],
    ids=str,
)
def test_what_every_verifier_accepts_passes_with_no_warning(tmp_path, changes):
    verdict = check(hierarchy_with(*changes).save(tmp_path), "--hostname", "ca.corp.example", *NODE_PROXIES)
    assert (verdict["can_sign"], verdict["warnings"]) == (True, [])


def test_an_intermediate_that_looks_like_its_root_is_not_taken_for_one(tmp_path):
    files = hierarchy_with(("its issuer's subject", SIGNER), ("no authority key identifier", SIGNER)).save(tmp_path)
    assert "has the same subject as its issuer" in check(files)["problem"]


def test_a_root_that_is_only_in_the_chain_is_not_asked_for_again(tmp_path):
    files = make_ca("signer", make_ca("root")).save(tmp_path, **{"root-cert.pem": pem(make_ca("other").certificate)})
    assert "only in the chain: copy it to root-cert.pem" in check(files)["problem"]


@pytest.mark.parametrize(
    "trait", ["URI permitted", "directory permitted", "a critical policy", "any policy inhibited", "unique identifier"]
)
def test_what_only_ztunnel_refuses_is_a_warning_unless_node_proxies_are_configured(tmp_path, trait):
    files = hierarchy_with((trait, SIGNER)).save(tmp_path)
    (warning,) = check(files)["warnings"]
    assert "ztunnel" in warning
    assert check(files, *NODE_PROXIES)["problem"] == f"ca-cert.pem: {warning}"


def test_host_names_are_checked_against_name_constraints(tmp_path):
    files = hierarchy_with(("DNS permitted", ROOT), ("IP permitted", SIGNER)).save(tmp_path)
    assert "give --hostname" in check(files)["warnings"][0]
    assert "forbid the host name 'ca.example'" in check(files, "--hostname", "ca.example")["problem"]
    assert "use DNS names only" in check(files, "--hostname", "10.0.0.1")["problem"]


@pytest.mark.parametrize(
    ("trait", "cause"),
    [
        ("CRL without cRLSign", "may not sign CRLs"),
        ("CRL for a distribution point", "distribution point"),
        ("delta CRL", "delta"),
        ("CRL under an anchor not self-signed", "not self-signed"),
        ("CRL with SHA-1", "SHA-1"),
        ("CRL expired", "expired"),
    ],
)
def test_crls_that_envoy_cannot_use_are_withheld_and_their_ca_is_named(tmp_path, trait, cause):
    warning = check(hierarchy_with((trait, ROOT)).save(tmp_path))["warnings"][-1]
    assert re.search(f"ca-crl.pem is withheld: .*'CN=root,O=Example'.*{cause}", warning)
    assert "add a CRL" not in warning


@pytest.mark.parametrize("trait", ["CRL of version 1", "CRL with no next update", "CRL of a namesake"])
def test_a_crl_that_only_ztunnel_cannot_use_is_withheld_only_from_a_mesh_with_node_proxies(tmp_path, trait):
    files = hierarchy_with((trait, ROOT)).save(tmp_path)
    (warning,) = check(files)["warnings"]
    assert check(files, *NODE_PROXIES)["warnings"] == [f"ca-crl.pem is withheld: {warning}"]


DISTRUSTED = {
    "rejected": (lambda data: openssl("x509", "-addreject", "serverAuth", stdin=data), "rejected for TLS"),
    "for mail only": (lambda data: openssl("x509", "-addtrust", "emailProtection", stdin=data), "rejected for TLS"),
    "BEGIN commented out": (lambda data: b"#" + data, "commented out"),
    "commented out with a note": (lambda data: b"# retired " + data, "commented out"),
    "commented out on one line": (lambda data: b"# " + data.replace(b"\n", b" "), "commented out"),
    "all commented out": (lambda data: re.sub(rb"(?m)^(?=.)", b"# ", data), "commented out"),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", DISTRUSTED)
def test_a_root_that_its_file_marks_as_distrusted_is_never_handed_out(tmp_path, how):
    (mark, cause), root, other = DISTRUSTED[how], make_ca("root"), pem(make_ca("other").certificate)
    signer = make_ca("signer", root)
    verdict = check(signer.save(tmp_path, **{"root-cert.pem": pem(root.certificate) + mark(other)}))
    assert "other" not in json.dumps(verdict["certificates"])
    assert re.search(f"root-cert.pem, block 2: .*{cause}", verdict["warnings"][0])
    assert cause in check(signer.save(tmp_path, **{"root-cert.pem": mark(pem(root.certificate))}))["problem"]


def test_a_root_appended_in_another_encoding_is_read_or_reported(tmp_path):
    root, other = make_ca("root"), pem(make_ca("other").certificate)
    narrow_first = pem(root.certificate) + other.decode().encode("utf-16")
    assert len(check(root.save(tmp_path, **{"root-cert.pem": narrow_first}))["certificates"]) == 2
    wide_first = pem(root.certificate).decode().encode("utf-16") + other
    assert "mixes encodings" in check(root.save(tmp_path, **{"root-cert.pem": wide_first}))["warnings"][0]
    needed_last = other.decode().encode("utf-16") + pem(root.certificate)
    problem = check(make_ca("signer", root).save(tmp_path, **{"root-cert.pem": needed_last}))["problem"]
    assert problem.endswith("only in the chain; root-cert.pem, block 2: the file mixes encodings; save it all as UTF-8")


def test_a_copy_of_the_root_that_ends_first_is_a_warning_until_that_is_near(tmp_path):
    (warning,) = check(hierarchy_with(("a copy of the root that ends first", ROOT)).save(tmp_path))["warnings"]
    problem = check(hierarchy_with(("a copy of the root that ends soon", ROOT)).save(tmp_path))["problem"]
    assert all(re.search("second copy .* expires at .*remove it", text) for text in (warning, problem))


@pytest.mark.parametrize("file", ["ca-cert.pem", "ca-key.pem", "root-cert.pem"])
def test_a_protected_pkcs12_file_asks_for_its_passphrase(tmp_path, file):
    root, passphrase = make_ca("root"), tmp_path / "passphrase"
    archive = pkcs12.serialize_key_and_certificates(
        b"ca", root.key, root.certificate, [], BestAvailableEncryption(b"p")
    )
    files = root.save(tmp_path, **{file: archive})
    assert f"{file}, block 1: the PKCS#12 file is encrypted; put its passphrase" in check(files)["problem"]
    passphrase.write_text("wrong")
    assert "the passphrase does not open" in check(files, "--passphrase-file", str(passphrase))["problem"]
    passphrase.write_text("p\r\n", encoding="utf-16")
    assert check(files, "--passphrase-file", str(passphrase))["can_sign"]
