"""CA files as people really save them, and as they really get them wrong."""

import base64
import json
import re
import textwrap
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    pkcs7,
    pkcs12,
)
from cryptography.x509.oid import ExtendedKeyUsageOID
from hypothesis import given
from hypothesis import strategies as st

from citadel.ca.signer import Issuer
from citadel.pki.material import read_material
from citadel.pki.pem import BadFile
from citadel.trust.state import SigningConfig
from tests.testbed.authorities import YEAR, make_ca, openssl, openssl_accepts, pem, private_pem, rsa_key
from tests.trust.world import DAY, Holder

ROOT = make_ca("root")
MIDDLE = make_ca("middle", ROOT)
SIGNER = make_ca("signer", MIDDLE)
OTHER = make_ca("other")
CLEAN = SIGNER.files() | {"ca-crl.pem": ROOT.crl() + MIDDLE.crl() + SIGNER.crl()}


def read(files, passphrase=None):
    return read_material(files, "cluster.local", datetime.now(UTC), passphrase)


def problem(files, passphrase=None):
    with pytest.raises(BadFile) as caught:
        read(files, passphrase)
    return str(caught.value)


def issuer_of(material):
    return Issuer(SigningConfig(material.authority), material.key, "cluster.local", datetime.now(UTC))


def rewrapped(text, width):
    def wrap(match):
        return "\n" + textwrap.fill("".join(match[1].split()), width, break_on_hyphens=False) + "\n"

    return re.sub(r"(?<=-----)\n([^-]+)(?=-----END)", wrap, text)


SAVED = {
    "no final newline": lambda text: text.rstrip(),
    "spare whitespace": lambda text: f"\n\n{text} \n\t\n",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n"),
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "a BOM before each block": lambda text: text.replace("-----BEGIN", "\ufeff-----BEGIN"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE, no BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Latin-1 comment": lambda text: f"# Zertifikat für München\n{text}".encode("latin-1"),
    "bag attributes": lambda text: text.replace(
        "-----BEGIN", "Bag Attributes\n  localKeyID: 01\nsubject=/CN=x\n-----BEGIN"
    ),
    "indented from YAML": lambda text: "ca.crt: |\n" + textwrap.indent(text, "    "),
    "quoted in a mail": lambda text: textwrap.indent(text, "> "),
    "in a code fence": lambda text: f"```pem\n{text}```\n",
    "blocks run together": lambda text: text.replace("-----\n-----", "----------"),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", " \u00a0\n"),
    "zero-width spaces": lambda text: text.replace("\n", "\u200b\n"),
    "one line": lambda text: text.replace("\n", " "),
    "no line breaks": lambda text: text.replace("\n", ""),
    "76 columns": lambda text: rewrapped(text, 76),
    "a JSON string": lambda text: json.dumps(text.replace("\n", "\r\n")),
    "JSON from .NET or PHP": lambda text: json.dumps(text).replace("+", "\\u002B").replace("/", "\\/"),
    "smart dashes": lambda text: text.replace("-----", "\u2014\u2013"),
    "smart dashes in Windows-1252": lambda text: text.replace("-----", "\u2014\u2013").encode("cp1252"),
    "one line, after a heading": lambda text: f"# Corp CA\n{text}".replace("\n", " "),
    "base64, as a Secret shows it": lambda text: base64.b64encode(text.encode()),
    "no padding": lambda text: text.replace("=", ""),
    "Ctrl-Z and NUL at the end": lambda text: text + "\x1a\0",
}


@pytest.mark.parametrize("how", SAVED)
def test_files_load_exactly_as_clean_ones_however_they_were_saved(how):
    saved = {name: SAVED[how](data.decode()) for name, data in CLEAN.items()}
    assert read({name: data if isinstance(data, bytes) else data.encode() for name, data in saved.items()}) == read(
        CLEAN
    )


ARRANGED = {
    "chain from the root down": {"cert-chain.pem": pem(*reversed(SIGNER.path))},
    "chain without signer or root": {"cert-chain.pem": pem(MIDDLE.certificate)},
    "repeats": {"cert-chain.pem": pem(*SIGNER.path) * 2, "root-cert.pem": pem(ROOT.certificate) * 2},
    "all in ca-cert.pem": {"ca-cert.pem": pem(*reversed(SIGNER.path)), "cert-chain.pem": b""},
    "key and certificate in one file": dict.fromkeys(
        ("ca-cert.pem", "ca-key.pem"), private_pem(SIGNER.key) + pem(SIGNER.certificate)
    ),
    "DER": {
        "ca-cert.pem": SIGNER.certificate.public_bytes(Encoding.DER),
        "ca-key.pem": SIGNER.key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
    },
    "base64 without markers": {"root-cert.pem": base64.encodebytes(ROOT.certificate.public_bytes(Encoding.DER))},
    "PKCS#7": {"cert-chain.pem": pkcs7.serialize_certificates(list(SIGNER.path), Encoding.PEM)},
    "PKCS#7 as DER": {"cert-chain.pem": pkcs7.serialize_certificates(list(SIGNER.path), Encoding.DER)},
    "SEC1": {"ca-key.pem": private_pem(SIGNER.key, PrivateFormat.TraditionalOpenSSL)},
    "OpenSSH": {"ca-key.pem": private_pem(SIGNER.key, PrivateFormat.OpenSSH)},
}


@pytest.mark.parametrize("how", ARRANGED)
def test_files_load_exactly_as_clean_ones_however_they_were_exported(how):
    assert read(CLEAN | ARRANGED[how]) == read(CLEAN)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["-text"], ["-addtrust", "serverAuth", "-setalias", "my root"]])
def test_openssls_other_outputs_load(options):
    assert read(CLEAN | {"root-cert.pem": openssl("x509", *options, stdin=CLEAN["root-cert.pem"])}) == read(CLEAN)


@pytest.mark.slow
def test_a_parameters_block_before_the_key_is_skipped():
    key = openssl("ecparam", "-name", "prime256v1") + private_pem(SIGNER.key, PrivateFormat.TraditionalOpenSSL)
    assert read(CLEAN | {"ca-key.pem": key}) == read(CLEAN)


@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL])
@pytest.mark.parametrize("ca", [SIGNER, make_ca("rsa", key=rsa_key())], ids=["EC", "RSA"])
def test_an_encrypted_key_takes_a_passphrase_or_says_so(ca, form):
    clean = read(ca.files())
    assert read(ca.files() | {"ca-key.pem": private_pem(ca.key, form)}, b"not needed") == clean
    files = ca.files() | {"ca-key.pem": private_pem(ca.key, form, b"open sesame").replace(b"\n", b"\r\n")}
    assert read(files, b"open sesame") == clean
    assert "ca-key.pem, block 1: the key is encrypted" in problem(files)
    assert "the passphrase does not open the key" in problem(files, b"wrong")


def test_a_pkcs12_archive_serves_as_key_and_certificates():
    others = [MIDDLE.certificate, ROOT.certificate]
    archive = pkcs12.serialize_key_and_certificates(
        b"ca", SIGNER.key, SIGNER.certificate, others, BestAvailableEncryption(b"p")
    )
    assert read(CLEAN | dict.fromkeys(("ca-cert.pem", "ca-key.pem", "cert-chain.pem"), archive), b"p") == read(CLEAN)


@pytest.mark.parametrize("split", [1, 2])
def test_the_tls_layout_gives_the_same_authority(split):
    files = {"tls.crt": pem(*SIGNER.path[:split]), "tls.key": CLEAN["ca-key.pem"], "ca.crt": pem(*SIGNER.path[split:])}
    assert read(files).authority == read(CLEAN).authority


@pytest.mark.slow
def test_a_reply_has_one_certificate_in_each_middle_element_and_all_roots_in_the_last():
    files = {name: data.rstrip() for name, data in CLEAN.items()}
    issuer = issuer_of(read(files | {"root-cert.pem": pem(ROOT.certificate, OTHER.certificate)}))
    elements = [pem(SIGNER.certificate), pem(MIDDLE.certificate), pem(ROOT.certificate, OTHER.certificate)]
    assert [element.encode() for element in issuer.reply_tail] == elements
    now = datetime.now(UTC)
    holder = Holder.of(issuer, now, now + DAY)
    assert openssl_accepts(pem(holder.leaf, *holder.chain), pem(*holder.bundle))


@pytest.mark.parametrize("name", ["ca-cert.pem", "ca-key.pem", "cert-chain.pem", "root-cert.pem"])
def test_a_missing_file_is_named(name):
    assert problem({other: data for other, data in CLEAN.items() if other != name}).startswith(f"{name} not found")


def constrained(permitted=None, excluded=None):
    names = [[x509.UniformResourceIdentifier(host)] if host else None for host in (permitted, excluded)]
    return make_ca("constrained", ROOT, more=[x509.NameConstraints(*names)]).files()


def broken(certificate):
    return pem(certificate).replace(b"MI", b"M!", 1)


WRONG = {
    "a server's certificate": (make_ca("web", ROOT, ca=False).files(), "'CN=web,O=Example' may not sign other"),
    "constraints leave it out": (constrained("corp.example"), r"\['corp.example'\].*domain 'cluster.local'"),
    "constraints exclude it": (constrained(excluded=".local"), "do not cover the trust domain"),
    "another key": (CLEAN | {"ca-key.pem": private_pem(OTHER.key)}, "ca-key.pem is not the key of 'CN=signer"),
    "two keys": (CLEAN | {"ca-key.pem": private_pem(OTHER.key) + private_pem(SIGNER.key)}, "holds 2 private keys"),
    "key and certificate swapped": (
        CLEAN | {"ca-cert.pem": CLEAN["ca-key.pem"], "ca-key.pem": CLEAN["ca-cert.pem"]},
        "ca-cert.pem holds only PRIVATE KEY",
    ),
    "no intermediate": (CLEAN | {"cert-chain.pem": b""}, "issued by 'CN=middle,O=Example', which is not among"),
    "another root": (CLEAN | {"root-cert.pem": pem(OTHER.certificate)}, "issued by 'CN=root,O=Example', which is not"),
    "a namesake root": (CLEAN | {"root-cert.pem": pem(make_ca("root").certificate)}, "which is not among the roots"),
    "a root not among the roots": (ROOT.files() | {"root-cert.pem": pem(OTHER.certificate)}, "self-signed but not"),
    "an empty root file": (CLEAN | {"root-cert.pem": b"\n"}, "root-cert.pem is empty"),
    "a cut-off chain": (CLEAN | {"cert-chain.pem": pem(*SIGNER.path)[:-60]}, "cert-chain.pem, block 3: its END line"),
    "a line lost from the key": (
        CLEAN | {"ca-key.pem": re.sub(rb"\n.{64}\n", b"\n", CLEAN["ca-key.pem"], count=1)},
        "ca-key.pem, block 1: it is not a whole private key",
    ),
    "the signer's root damaged": (
        CLEAN | {"root-cert.pem": pem(OTHER.certificate) + broken(ROOT.certificate)},
        "not among the roots.*root-cert.pem, block 2",
    ),
    "path length": (make_ca("deep", make_ca("top", path_length=0)).files(), "has path length 0"),
    "server use only": (
        make_ca("tls", ROOT, more=[x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]).files(),
        "limits extended key usage",
    ),
    "Ed25519": (make_ca("ed", ROOT, key=ed25519.Ed25519PrivateKey.generate()).files(), "the key is Ed25519: use RSA"),
    "a damaged CRL": (CLEAN | {"ca-crl.pem": ROOT.crl()[:-40]}, "ca-crl.pem, block 1"),
    "an error page": (CLEAN | {"ca-cert.pem": b"<html>404</html>"}, "ca-cert.pem, block 1: it is neither PEM nor DER"),
}


@pytest.mark.parametrize("how", WRONG)
def test_what_is_really_wrong_is_named_and_no_key_is_quoted(how):
    files, expected = WRONG[how]
    message = problem(files)
    assert re.search(expected, message)
    assert not any(line in message for line in files["ca-key.pem"].decode().splitlines()[1:-1])


def test_the_whole_roots_are_kept_and_the_damaged_block_is_reported():
    material = read(
        CLEAN | {"root-cert.pem": pem(ROOT.certificate) + broken(MIDDLE.certificate) + pem(OTHER.certificate)}
    )
    assert material.authority.roots == (ROOT.certificate, OTHER.certificate)
    assert material.damage == ("root-cert.pem, block 2: its text is not base64; copy or export the certificate again",)


def test_an_intermediate_in_the_root_file_stays_in_the_chain_unless_there_is_no_true_root():
    assert read(CLEAN | {"root-cert.pem": pem(*SIGNER.path)}).authority.path == SIGNER.path
    assert read(CLEAN | {"root-cert.pem": pem(MIDDLE.certificate)}).authority.path == SIGNER.path[:2]
    (warning,) = read(CLEAN | {"root-cert.pem": pem(ROOT.certificate, make_ca("web", ca=False).certificate)}).warnings
    assert "'CN=web,O=Example' is among the roots" in warning


def test_uri_constraints_that_cover_the_domain_load_with_a_warning_about_ztunnel():
    (warning,) = read(constrained("cluster.local")).warnings
    assert "ztunnel" in warning


def test_a_root_that_istiod_renewed_replaces_its_stale_copy():
    renewed = make_ca(ROOT.certificate.subject, key=ROOT.key, life=20 * YEAR)
    files = renewed.files() | {"root-cert.pem": pem(ROOT.certificate), "cert-chain.pem": b""}
    assert read(files).authority.roots == (renewed.certificate,)
    generated = {name: files[name] for name in ("ca-cert.pem", "ca-key.pem")} | {"istio-generated": b""}
    assert read(generated).authority.roots == (renewed.certificate,)


@given(st.sampled_from(sorted(CLEAN)), st.integers(0, 2000), st.binary(max_size=8), st.integers(0, 80))
def test_any_edit_gives_a_message_or_files_that_sign(name, position, inserted, removed):
    data = CLEAN[name]
    position %= len(data)
    with suppress(BadFile):
        material = read(CLEAN | {name: data[:position] + inserted + data[position + removed :]})
        assert material.authority.signer == SIGNER.certificate
        assert material.key == read(CLEAN).key
