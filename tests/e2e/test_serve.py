"""`citadel serve` with no cluster: the wire contract, bad input, limits and shutdown."""

import json
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, SignatureAlgorithmOID
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from citadel.pki.certificates import extension
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key
from tests.testbed.authorities import make_ca, openssl_accepts, pem, rsa_key
from tests.testbed.ca import METHOD, Ca, leaf_of, refusal_of, sign
from tests.testbed.process import citadel, free_port, wait_for

WEB = "spiffe://cluster.local/ns/demo/sa/web"
Status = grpc.StatusCode


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    with Ca(tmp_path_factory.mktemp("ca"), "--hostname", "citadel.istio-system.svc,192.0.2.7") as running:
        yield running


@pytest.fixture(scope="module")
def token(ca):
    return ca.token()


def csr_of(key, subject=(), extensions=()):
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name(subject))
    for value in extensions:
        builder = builder.add_extension(value, critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def audit_of(ca, error):
    request_id = error.details().rpartition("(request ")[2].rstrip(")")
    (line,) = [line for line in ca.events("refused") if line["request_id"] == request_id]
    return line


def tls_to(ca, name="localhost", version=None):
    context = ssl.create_default_context(cadata=ca.bundle().decode())
    context.set_alpn_protocols(["h2"])
    if version:
        context.minimum_version = context.maximum_version = version
    host, port = ca.address.split(":")
    return context.wrap_socket(socket.create_connection((host, port), 20), server_hostname=name)


def test_the_reply_is_a_leaf_with_istios_profile_and_then_the_roots(ca, token):
    key = generate_key()
    reply = ca.sign(token, csr=make_csr(key))
    leaf, root = leaf_of(reply), x509.load_pem_x509_certificate(ca.bundle())
    assert [element.encode() for element in reply] == [pem(leaf), ca.bundle()]
    assert (leaf.public_key(), leaf.subject, leaf.issuer) == (key.public_key(), x509.Name([]), root.subject)
    assert leaf.not_valid_after_utc - leaf.not_valid_before_utc == timedelta(hours=24, minutes=2)
    assert {(type(each.value), each.critical) for each in leaf.extensions} == {
        (x509.SubjectAlternativeName, True),
        (x509.KeyUsage, True),
        (x509.BasicConstraints, True),
        (x509.ExtendedKeyUsage, False),
        (x509.SubjectKeyIdentifier, False),
        (x509.AuthorityKeyIdentifier, False),
    }
    assert list(extension(leaf, x509.SubjectAlternativeName)) == [x509.UniformResourceIdentifier(WEB)]
    assert extension(leaf, x509.KeyUsage) == x509.KeyUsage(True, *[False] * 8)
    both = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    assert list(extension(leaf, x509.ExtendedKeyUsage)) == both
    assert openssl_accepts(pem(leaf), ca.bundle())


def test_a_csr_gives_only_its_key(ca, token):
    other = "spiffe://cluster.local/ns/kube-system/sa/admin"
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(other), x509.DNSName("bank.example")])
    subject = [x509.NameAttribute(x509.NameOID.COMMON_NAME, "admin")]
    leaf = leaf_of(ca.sign(token, csr=csr_of(generate_key(), subject, [names, x509.BasicConstraints(True, None)])))
    assert list(extension(leaf, x509.SubjectAlternativeName)) == [x509.UniformResourceIdentifier(WEB)]
    assert (leaf.subject.rfc4514_string(), extension(leaf, x509.BasicConstraints).ca) == (f"CN={WEB}", False)
    assert ca.events("issued")[-1]["csr_named"] == other
    too_long_for_a_common_name = ca.token("demo/" + "a" * 40)
    assert leaf_of(ca.sign(too_long_for_a_common_name, csr=csr_of(generate_key(), subject))).subject == x509.Name([])


def test_the_signature_follows_the_ca_key_whatever_the_request_key(ca, token, tmp_path):
    leaf = leaf_of(ca.sign(token, csr=make_csr(rsa_key())))
    assert leaf.signature_algorithm_oid == SignatureAlgorithmOID.ECDSA_WITH_SHA256
    assert extension(leaf, x509.KeyUsage).key_encipherment
    files = make_ca("rsa", make_ca("root"), key=rsa_key()).save(tmp_path / "files")
    with Ca(tmp_path, "--cacerts", files) as other:
        *chain, roots = reply = other.sign(other.token())
    assert leaf_of(reply).signature_algorithm_oid == SignatureAlgorithmOID.RSA_WITH_SHA256
    assert openssl_accepts("".join(chain).encode(), roots.encode())


@pytest.mark.parametrize(("asked", "span"), [(0, 86520), (-1, 86520), (1800, 1920), (100, 110), (90 * 86400, 86520)])
def test_lifetimes_are_as_asked_up_to_a_day_and_backdated_by_at_most_a_tenth(ca, token, asked, span):
    leaf = leaf_of(ca.sign(token, ttl=asked))
    assert (leaf.not_valid_after_utc - leaf.not_valid_before_utc).total_seconds() == span
    assert leaf.not_valid_before_utc < datetime.now(UTC) - timedelta(seconds=9)


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [
        ({"ttl": 90 * 86400 + 1}, Status.INVALID_ARGUMENT, "ttl_too_long"),
        ({"ttl": 2**63 - 1}, Status.INVALID_ARGUMENT, "ttl_too_long"),
        ({"csr": ""}, Status.INVALID_ARGUMENT, "csr_malformed"),
        ({"csr": make_csr(generate_key())[:150]}, Status.INVALID_ARGUMENT, "csr_malformed"),
        ({"csr": "A" * 60_000}, Status.INVALID_ARGUMENT, "csr_too_large"),
        ({"token": None}, Status.UNAUTHENTICATED, "no_credentials"),
        ({"token": "a.b.c", "csr": ""}, Status.UNAUTHENTICATED, None),
        ({"token": "a" * (16 * 1024 + 1)}, Status.UNAUTHENTICATED, "token_too_large"),
        ({"impersonate": WEB}, Status.UNAUTHENTICATED, None),
    ],
)
def test_a_bad_request_gets_its_status_and_an_audit_line_and_the_next_succeeds(ca, token, request_, status, reason):
    with ca.channel() as channel:
        error = refusal_of(lambda: sign(channel, **{"token": token, **request_}))
        assert error.code() == status
        line = audit_of(ca, error)
        assert reason in (None, line["reason"])
        assert ca.metric("citadel_refusals_total", reason=line["reason"]) >= 1
        if status == Status.UNAUTHENTICATED:
            assert error.details() == f"request authenticate failure (request {line['request_id']})"
        else:
            assert line["detail"] in error.details()
        assert len(sign(channel, token)) == 2


def test_what_is_not_a_request_is_refused(ca, token):
    with ca.channel() as channel:
        assert (
            refusal_of(lambda: channel.unary_unary(METHOD)(b"\xff\xff", timeout=20)).code() == Status.INVALID_ARGUMENT
        )
        at_limit, over = (
            refusal_of(lambda n=n: channel.unary_unary(METHOD)(bytes(n), timeout=20)) for n in (65536, 65537)
        )
        assert (at_limit.code(), over.code()) == (Status.INVALID_ARGUMENT, Status.RESOURCE_EXHAUSTED)
        assert "65536" in over.details()
        assert len(sign(channel, token)) == 2


def test_a_join_token_is_good_only_for_its_own_ca_and_its_own_time(ca, tmp_path):
    brief, expiry = ca.token(ttl="1s"), time.time() + 1
    with Ca(tmp_path) as other:
        assert audit_of(ca, refusal_of(lambda: ca.sign(other.token())))["reason"] == "join_token_invalid"
    wait_for(lambda: time.time() > expiry, "the token to expire")
    assert audit_of(ca, refusal_of(lambda: ca.sign(brief)))["reason"] == "join_token_expired"


def test_each_issuance_is_audited_and_counted_under_istios_names_and_no_secret_is_logged(ca, token):
    names = ["csr_count", "success_cert_issuance_count", "authentication_failure_count", "csr_sign_err_count"]
    before = [ca.metric(f"citadel_server_{name}") for name in names]
    leaf = leaf_of(ca.sign(token))
    refusal_of(ca.sign)
    refusal_of(lambda: ca.sign(token, csr=""))
    assert [ca.metric(f"citadel_server_{name}") - was for name, was in zip(names, before, strict=True)] == [3, 1, 1, 1]
    assert "\ncitadel_server_csr_count " in ca.get("/metrics")[1]
    root = x509.load_pem_x509_certificate(ca.bundle())
    assert ca.metric("citadel_server_root_cert_expiry_timestamp") == root.not_valid_after_utc.timestamp()
    (line,) = [line for line in ca.events("issued") if int(line["serial"], 16) == leaf.serial_number]
    assert (line["identity"], line["peer"]) == (WEB, "127.0.0.1")
    output = ca.process.output()
    assert all(json.loads(line) for line in output.splitlines())
    assert token.rpartition(".")[2] not in output
    assert "PRIVATE KEY" not in output


def test_health_and_reflection_are_served(ca):
    with ca.channel() as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        wait_for(lambda: check(health_pb2.HealthCheckRequest(), timeout=20).status == 1, "SERVING")
        database = ProtoReflectionDescriptorDatabase(channel)
        described = database.FindFileContainingSymbol("istio.v1.auth.IstioCertificateService")
        assert "istio.v1.auth.IstioCertificateService" in database.get_services()
    assert described.service[0].method[0].name == "CreateCertificate"
    assert [ca.get(path)[0] for path in ("/healthz", "/ready", "/other")] == [200, 200, 404]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("name", ["localhost", "istiod.istio-system.svc", "citadel.istio-system.svc", "192.0.2.7"])
def test_the_cas_certificate_has_each_name_in_both_tls_versions(ca, name, version):
    with tls_to(ca, name, version) as connection:
        assert connection.selected_alpn_protocol() == "h2"


def test_frequent_pings_do_not_end_the_connection(ca):
    settings, ping, goaway = 4, 6, 7
    with tls_to(ca) as connection, connection.makefile("rb") as frames:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, settings, 0, 0, 0, 0, 0]))
        for number in range(10):
            payload = bytes([number] * 8)
            connection.sendall(bytes([0, 0, 8, ping, 0, 0, 0, 0, 0]) + payload)
            frame = None
            while frame != (ping, 1, payload):
                header = frames.read(9)
                frame = (header[3], header[4], frames.read(int.from_bytes(header[:3])))
                assert frame[0] != goaway


def test_the_cas_own_certificate_renews_without_a_restart(tmp_path):
    with Ca(tmp_path, "--default-ttl", "4s") as ca:
        seen = set()

        def third_certificate():
            with tls_to(ca) as connection:
                seen.add(connection.getpeercert()["serialNumber"])
            return len(seen) == 3

        assert wait_for(third_certificate, "two renewals", interval=0.2)


def test_excess_calls_are_refused_at_once_and_sigterm_lets_those_in_progress_finish(
    tmp_path, cluster, namespace, proxy
):
    flags = ["--max-calls", "2", "--token-check", "review", "--new-root"]
    tokens = [cluster.pod_token(namespace, f"pod-{number}") for number in range(2)]
    with Ca(tmp_path, *flags, kubeconfig=cluster.kubeconfig(proxy=proxy)) as ca, ThreadPoolExecutor() as pool:
        proxy.hang(path="tokenreviews")
        calls = [pool.submit(ca.sign, token) for token in tokens]
        wait_for(lambda: ca.metric("citadel_calls_in_progress") == 2, "two calls in progress")
        error = refusal_of(lambda: ca.sign(tokens[0]))
        assert (error.code(), "limit of 2 calls" in error.details()) == (Status.RESOURCE_EXHAUSTED, True)
        assert ca.get("/healthz")[0] == 200

        ca.process.popen.send_signal(signal.SIGTERM)
        wait_for(lambda: "shutting down" in ca.get("/ready")[1], "readiness to be withdrawn")
        proxy.heal()
        assert [len(call.result()) for call in calls] == [2, 2]
        assert ca.process.popen.wait(30) == 0


def test_a_restart_keeps_the_root_and_a_lost_state_is_not_replaced(tmp_path):
    with Ca(tmp_path) as ca:
        token, roots = ca.token(), ca.bundle()
        ca.process.kill()
        assert ca.start().sign(token)[-1].encode() == roots
        ca.process.kill()
        (ca.state / "state.json").unlink()
        ca.start(wait=False).process.wait_until(lambda: "was lost" in ca.get("/ready")[1], "the reason")
        assert (ca.get("/healthz")[0], ca.bundle(), (ca.state / "state.json").exists()) == (200, roots, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--default-ttl", "1w"], "not a duration"),
        (["--default-ttl", "2h", "--max-ttl", "1h"], "between 2s and MAX_WORKLOAD_CERT_TTL (1h)"),
        (["--root-ttl", "24h"], "set it to 120h or more"),
        (["--listen", "15012"], "is not HOST:PORT"),
        (["--hostname", "ca.example:443"], "give it with no port"),
        (["--trust-domain", "Cluster.Local"], "is not a trust domain"),
        (["--cacerts", "secret://a/b"], "pass --kubeconfig FILE or --in-cluster"),
        (["--cacerts", "./state"], "are the same place"),
        (["--kubeconfig", "/nonexistent/config"], "No such file"),
    ],
)
def test_a_wrong_flag_gets_one_message_and_creates_nothing(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = citadel("serve", "--state", "state", "--monitoring", "127.0.0.1:0", *flags, check=False)
    assert (result.returncode != 0, message in result.stderr) == (True, True), result.stderr
    assert not (tmp_path / "state/state.json").exists()


@pytest.mark.parametrize("flag", ["--listen", "--monitoring"])
def test_a_port_in_use_is_an_error(ca, tmp_path, flag):
    flags = {"--listen": f"127.0.0.1:{free_port()}", "--monitoring": f"127.0.0.1:{free_port()}", flag: ca.address}
    result = citadel("serve", "--state", tmp_path, *(part for pair in flags.items() for part in pair), check=False)
    assert (result.returncode, f"cannot listen on {ca.address}" in result.stderr) == (1, True)
