import os
import subprocess

import pytest

from citadel.agent.output import read_identity
from citadel.durations import utc_now
from citadel.pki.keys import describe_key
from tests.testbed.ca import Ca
from tests.testbed.process import citadel, free_port, tool

WEB = "spiffe://cluster.local/ns/shop/sa/web"


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("ca")) as running:
        (running.folder / "token").write_text(running.token("shop/web") + "\n")
        yield running


def request(ca, out, *flags, **options):
    files = {"--ca-root": ca.state / "root-cert.pem", "--token-file": ca.folder / "token", "--out": out}
    usual = [word for pair in {"--ca-addr": ca.address, **files}.items() if pair[0] not in flags for word in pair]
    return citadel("request", *usual, *flags, **options)


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({}, "P-256"),
        ({"WORKLOAD_RSA_KEY_SIZE": "2048", "ECC_SIGNATURE_ALGORITHM": ""}, "RSA-2048"),
        ({"WORKLOAD_RSA_KEY_SIZE": "2048", "ECC_SIGNATURE_ALGORITHM": "ECDSA"}, "P-256"),
    ],
)
def test_the_files_verify_with_openssl_and_have_the_key_that_istios_variables_choose(ca, tmp_path, env, key):
    printed = request(ca, tmp_path, env=env).stdout
    identity = read_identity(tmp_path, utc_now())
    assert (str(identity.spiffe_id), describe_key(identity.key.public_key())) == (WEB, key)
    assert WEB in printed
    assert identity.serial in printed
    verify = [
        tool("openssl", "install OpenSSL"),
        "verify",
        "-x509_strict",
        "-CAfile",
        "root-cert.pem",
        "cert-chain.pem",
    ]
    subprocess.run(verify, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--impersonate", "spiffe://cluster.local/ns/shop/sa/db"], "refused this caller"),
        (["--impersonate", "db"], "is not of the form"),
        (["--ttl", "9999h"], "INVALID_ARGUMENT"),
        (["--token-file", "/dev/null"], "is empty"),
        (["--out", ""], "it is empty: give a path"),
        (["--out", "/dev/null"], "a file is in the way"),
        (["--ca-root", "/dev/null"], "put a PEM certificate there"),
        (["--ca-addr", f"127.0.0.1:{free_port()}"], "cannot reach the CA"),
    ],
    ids=["not allowed", "not an ID", "too long", "no token", "no folder", "not a folder", "no root", "no CA"],
)
def test_a_failure_gets_one_message_and_writes_nothing(ca, tmp_path, flags, message):
    result = request(ca, tmp_path / "out", *flags, check=False)
    assert result.returncode != 0
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_pipe_is_read_but_one_that_nobody_writes_to_is_not_waited_for(ca, tmp_path):
    assert WEB in request(ca, tmp_path / "out", "--token-file", "/dev/stdin", stdin=ca.token("shop/web")).stdout
    os.mkfifo(tmp_path / "pipe")
    assert "is empty" in request(ca, tmp_path / "out", "--token-file", tmp_path / "pipe", check=False).stderr
