"""A real `citadel serve` in front of a real API server, with only the documented permissions."""

import json
import subprocess
import sys
from datetime import timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.agent.output import read_identity
from citadel.durations import utc_now
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key, key_pem, signature_hash
from citadel.pki.spiffe import SpiffeId
from tests.testbed.authorities import make_ca
from tests.testbed.ca import Ca, leaf_of, refusal_of, sign
from tests.testbed.gate import deny, least_kubeconfig, served, spiffe
from tests.testbed.kube import unique
from tests.testbed.process import citadel, free_port, tool, wait_for

OLD_DOMAIN = "old.example"


@pytest.fixture(scope="module")
def system(cluster):
    return cluster.create_namespace()


@pytest.fixture(scope="module")
def ca(cluster, system, tmp_path_factory):
    settings = {"CA_TRUSTED_NODE_ACCOUNTS": f"{system}/ztunnel", "CITADEL_TRUST_DOMAIN_ALIASES": OLD_DOMAIN}
    with Ca(tmp_path_factory.mktemp("ca"), "--new-root", kubeconfig=least_kubeconfig(cluster), env=settings) as running:
        yield running


@pytest.fixture
def ztunnel(cluster, system):
    return cluster.pod_token(system, unique("ztunnel"), account="ztunnel", node="one")


@pytest.mark.parametrize("key_type", ["P-256", "RSA-2048"])
@pytest.mark.filterwarnings("ignore:.*DSA")
def test_a_pods_token_gets_a_day_long_leaf_that_openssl_spiffe_and_pkilint_accept(
    cluster, namespace, ca, tmp_path, key_type
):
    from spiffe import X509Svid

    key = generate_key(key_type)
    reply = ca.sign(cluster.pod_token(namespace, "web", account="web", node="one"), csr=make_csr(key))
    assert abs(leaf_of(reply).not_valid_after_utc - utc_now() - timedelta(hours=24)) < timedelta(minutes=1)
    assert str(X509Svid.parse(reply[0].encode(), key_pem(key)).spiffe_id) == spiffe(namespace, "web")

    leaf, roots = tmp_path / "leaf.pem", tmp_path / "roots.pem"
    leaf.write_text(reply[0])
    roots.write_text(reply[-1])
    for purpose in ("sslclient", "sslserver"):
        verify = [tool("openssl", "install OpenSSL"), "verify", "-x509_strict", "-purpose", purpose]
        subprocess.run([*verify, "-CAfile", roots, leaf], check=True)

    lint = [sys.executable, "-m", "pkilint.bin.lint_pkix_cert", "lint", "-s", "WARNING", "-f", "JSON", leaf]
    results = json.loads(subprocess.run(lint, capture_output=True, check=False).stdout)["results"]
    # pkilint takes every spiffe:// name for a malformed URI.
    assert {each["code"] for result in results for each in result["finding_descriptions"]} <= {
        "pkix.invalid_uri_syntax"
    }


def test_a_refused_caller_learns_only_a_request_id_and_no_token_is_logged(cluster, namespace, ca):
    good = cluster.pod_token(namespace, "web")
    bad = cluster.token(namespace, "default", pod="web", audiences=["vault"])
    ca.sign(good)
    error = refusal_of(lambda: ca.sign(bad))
    line = ca.events("refused")[-1]
    assert error.details() == f"request authenticate failure (request {line['request_id']})"
    assert (line["reason"], "vault" in line["detail"], "TOKEN_AUDIENCES" in line["fix"]) == (
        "token_audience",
        True,
        True,
    )
    assert not any(part in ca.process.output() for token in (good, bad) for part in token.split(".")[1:])


def test_the_header_rows_of_istiods_contract(cluster, namespace, ca):
    token, basic = cluster.pod_token(namespace, "web"), ("authorization", "Basic abc")
    assert served(ca) == served(ca, headers=[basic]) == "no_credentials"
    assert served(ca, headers=[("authorization", f"bearer {token}")]) == "no_credentials"
    assert served(ca, "not a token", csr="not a CSR") == "token_malformed"
    assert served(ca, "x" * (16 * 1024 + 1)) == "token_too_large"
    assert served(ca, token, headers=[("clusterid", "east")]) == "unknown_cluster"
    assert served(ca, ca.token()) == "join_tokens_disabled"
    assert served(ca, token, headers=[basic, ("clusterid", "Kubernetes")]) == spiffe(namespace, "default")
    with grpc.insecure_channel(ca.address, [("grpc.enable_http_proxy", 0)]) as plaintext:
        assert refusal_of(lambda: sign(plaintext, token)).code() == grpc.StatusCode.UNAVAILABLE


def test_ztunnel_gets_the_unfinished_pods_of_its_own_node_and_no_others(cluster, namespace, ca, ztunnel):
    for account, node in [("here", "one"), ("twin", "one"), ("twin", "two"), ("away", "two"), ("waiting", None)]:
        cluster.create_pod(namespace, unique(account), account=account, node=node)
    for phase in ("Pending", "Running", "Succeeded", "Failed"):
        cluster.create_pod(namespace, phase.lower(), account=phase.lower(), node="one")
        cluster.set_phase(namespace, phase.lower(), phase)
    wait_for(lambda: served(ca, ztunnel, impersonate=spiffe(namespace, "failed")) == "not_on_node", "the last change")

    for account in ("here", "twin", "pending", "running"):
        identity = spiffe(namespace, account)
        assert served(ca, ztunnel, impersonate=identity, headers=[("clusterid", "Kubernetes")]) == identity
    for account in ("away", "waiting", "absent", "succeeded", "failed"):
        assert served(ca, ztunnel, impersonate=spiffe(namespace, account)) == "not_on_node"
    assert served(ca, ztunnel, impersonate=spiffe(cluster.create_namespace(), "here")) == "not_on_node"


def test_citadel_request_gets_a_pods_identity_with_the_token_of_its_ztunnel(cluster, namespace, ca, ztunnel, tmp_path):
    cluster.create_pod(namespace, "app", account="app", node="one")
    (tmp_path / "token").write_text(ztunnel)
    files = ["--ca-root", ca.state / "root-cert.pem", "--token-file", tmp_path / "token", "--out", tmp_path / "out"]
    citadel("request", "--ca-addr", ca.address, *files, "--impersonate", spiffe(namespace, "app"))
    assert str(read_identity(tmp_path / "out", utc_now()).spiffe_id) == spiffe(namespace, "app")


def test_only_a_trusted_accounts_own_living_pod_may_impersonate(cluster, namespace, system, ca, tmp_path):
    app = cluster.pod_token(namespace, "app", account="app", node="one")
    ztunnel, target = cluster.pod_token(system, "replaced", account="ztunnel", node="one"), spiffe(namespace, "app")
    assert served(ca, ztunnel, impersonate=target) == target
    assert served(ca, ztunnel) == spiffe(system, "ztunnel")
    assert served(ca, app, impersonate=target) == "caller_not_trusted"
    assert served(ca, cluster.token(system, "ztunnel"), impersonate=target) == "caller_pod_unknown"
    with Ca(tmp_path, "--new-root", kubeconfig=least_kubeconfig(cluster)) as empty_list:
        assert served(empty_list, ztunnel, impersonate=target) == "impersonation_disabled"

    cluster.delete_pod(system, "replaced")
    wait_for(lambda: served(ca, ztunnel, impersonate=target) == "token_revoked", "the deletion")
    for account in ("ztunnel", "other"):
        cluster.create_pod(system, "replaced", account=account, node="one")
        assert served(ca, ztunnel, impersonate=target) == "token_revoked"
        cluster.delete_pod(system, "replaced")


@pytest.mark.parametrize(
    "identity",
    [
        "cluster.local/ns/{}/sa/app",
        "spiffe://cluster.local/ns/{}/sa/",
        "spiffe://cluster.local/ns/{}",
        "spiffe://cluster.local/ns/{}/sa/app/",
        "spiffe://cluster.local/namespace/{}/sa/app",
        "spiffe://cluster.local/ns/{}/account/app",
        "spiffe://Cluster.Local/ns/{}/sa/app",
        "spiffe://a.example,cluster.local/ns/{}/sa/app",
    ],
)
def test_a_malformed_identity_is_refused(cluster, namespace, ca, ztunnel, identity):
    cluster.create_pod(namespace, "app", account="app", node="one")
    assert served(ca, ztunnel, impersonate=identity.format(namespace)) == "identity_malformed"


def test_nothing_in_the_request_widens_the_identity(cluster, namespace, ca, ztunnel):
    key, admin = generate_key(), x509.UniformResourceIdentifier(spiffe("kube-system", "admin"))
    greedy = (
        x509.CertificateSigningRequestBuilder(x509.Name([]))
        .add_extension(x509.SubjectAlternativeName([admin]), critical=True)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, signature_hash(key))
    )
    csr = greedy.public_bytes(Encoding.PEM).decode()
    leaf = leaf_of(ca.sign(cluster.pod_token(namespace, "app", account="app", node="one"), csr=csr))
    assert str(SpiffeId.of(leaf)) == spiffe(namespace, "app")
    assert not leaf.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert served(ca, ztunnel, impersonate=spiffe(namespace, "app", "foreign.example")) == "foreign_trust_domain"


def test_no_cluster_id_means_the_local_cluster_and_an_empty_trust_domain_is_malformed(cluster, namespace, ca, ztunnel):
    cluster.create_pod(namespace, "app", account="app", node="one")
    assert served(ca, ztunnel, impersonate=spiffe(namespace, "app")) == spiffe(namespace, "app")
    assert served(ca, ztunnel, impersonate=spiffe(namespace, "app", "")) == "identity_malformed"


def test_both_trust_domains_are_issued_during_a_declared_move(cluster, namespace, ca, ztunnel):
    token = cluster.pod_token(namespace, "app", account="app", node="one")
    old, new = spiffe(namespace, "app", OLD_DOMAIN), spiffe(namespace, "app")
    assert [served(ca, ztunnel, impersonate=old), served(ca, ztunnel, impersonate=new)] == [old, new]
    assert served(ca, token) == new
    assert "peers need them all in meshConfig.trustDomainAliases first" in ca.process.output()


def test_a_vm_renews_by_certificate_and_a_gateway_forwards_one(tmp_path):
    address, db = f"127.0.0.1:{free_port()}", spiffe("vm", "db")
    settings = {"TRUSTED_GATEWAY_CIDR": "127.0.0.1/32", "CA_TRUSTED_NODE_ACCOUNTS": "vm/db"}
    key = generate_key()
    with Ca(tmp_path / "ours", "--mtls-listen", address, env=settings) as ca, Ca(tmp_path / "theirs") as other:
        ours, theirs = (each.sign(each.token("vm/db"), csr=make_csr(key))[0].encode() for each in (ca, other))
        with ca.channel(address=address, key=key_pem(key), chain=ours) as channel:
            assert served(ca, channel=channel) == served(ca, "an expired token", channel=channel) == db
            assert served(ca, channel=channel, impersonate=spiffe("vm", "other")) == "no_credentials"
            assert served(ca, headers=[("x-forwarded-client-cert", f"Hash=ab;URI={db}")]) == db
            assert served(ca, headers=[("x-forwarded-client-cert", "junk")]) == "forwarded_header_invalid"
            deny(ca, db)
            wait_for(lambda: served(ca, channel=channel) == "denied", "the deny list to apply")
        with ca.channel(address=address, key=key_pem(key), chain=theirs) as channel:
            assert refusal_of(lambda: sign(channel)).code() == grpc.StatusCode.UNAVAILABLE, "the handshake fails"


def test_a_certificate_of_an_earlier_signer_renews_until_it_is_revoked(tmp_path):
    root, key, address = make_ca("Root"), generate_key(), f"127.0.0.1:{free_port()}"
    first, second = make_ca("First", root), make_ca("Second", root)
    cacerts = first.save(tmp_path / "cacerts")
    with Ca(tmp_path, "--cacerts", cacerts, "--mtls-listen", address) as ca:
        token = ca.token("vm/db")
        chain = "".join(ca.sign(token, csr=make_csr(key))[:-1]).encode()

        def renewal():
            with ca.channel(address=address, key=key_pem(key), chain=chain) as channel:
                return served(ca, channel=channel)

        second.save(cacerts)
        wait_for(lambda: leaf_of(ca.sign(token)).issuer == second.certificate.subject, "the new intermediate")
        assert renewal() == spiffe("vm", "db")
        second.save(cacerts, **{"ca-crl.pem": root.crl() + first.crl(leaf_of([chain.decode()])) + second.crl()})
        wait_for(lambda: renewal() == "certificate_revoked", "the CRL to apply")
