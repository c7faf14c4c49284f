import json
import re
from contextlib import suppress
from datetime import datetime

import grpc
import pytest

from citadel.durations import format_time
from citadel.pki.csr import make_csr
from citadel.pki.keys import generate_key, key_pem
from tests.testbed.ca import Ca, leaf_of, refusal_of, sign
from tests.testbed.ledger import certs, spiffe
from tests.testbed.process import free_port, wait_for


def granted(call):
    with suppress(grpc.RpcError):
        return call()
    return None


def assert_denied(ca, call):
    """The caller learns a request ID, and the audit line with that ID has the reason."""
    error = refusal_of(call)
    assert error.code() == grpc.StatusCode.UNAUTHENTICATED
    (request_id,) = re.fullmatch(r"request authenticate failure \(request (\w+)\)", error.details()).groups()
    (line,) = wait_for(lambda: [line for line in ca.events("refused") if line["request_id"] == request_id], "the line")
    assert line["reason"] == "denied"
    return line


def test_a_denial_reaches_every_replica_and_stops_tokens_and_client_certificates(tmp_path):
    mtls, key = f"127.0.0.1:{free_port()}", generate_key()
    with Ca(tmp_path, "--mtls-listen", mtls) as one, Ca(tmp_path) as other:
        token, bystander = one.token("shop/cart"), one.token("shop/pay")
        reply = one.sign(token, csr=make_csr(key))
        with one.channel(address=mtls, key=key_pem(key), chain=reply[0].encode()) as by_certificate:
            last = leaf_of(sign(by_certificate)).not_valid_after_utc
            wait_for(lambda: one.metric("citadel_ledger_written_total") == 2, "the ledger")

            unanswered = one.run("deny", "add", spiffe("shop/cart"), check=False)
            assert "nothing was changed" in unanswered.stderr
            said = one.run("deny", "add", spiffe("shop/cart"), "--reason", "[red]stolen", stdin="y\n").stdout
            assert f"The ledger has 2 of them, and the last ends at {format_time(last)}" in said
            assert datetime.fromisoformat(re.search(r"stay valid, until (\S+)", said)[1]) >= last

            for ca in (one, other):
                wait_for(lambda ca=ca: not granted(lambda: ca.sign(token)), "the denial to arrive", timeout=5)
                assert "[red]stolen" in assert_denied(ca, lambda ca=ca: ca.sign(token))["detail"]
                assert granted(lambda ca=ca: ca.sign(bystander))
            assert assert_denied(one, lambda: sign(by_certificate))["method"] == "client-certificate"

        assert "[red]stolen" in one.run("deny", "list").stdout
        one.run("deny", "remove", spiffe("shop/cart"), "--yes")
        wait_for(lambda: granted(lambda: other.sign(token)), "the denial to be lifted")

        one.run("deny", "add", "--namespace", "shop", "--expires", "1h", "--yes")
        (listed,) = json.loads(one.run("deny", "list", "--output", "json").stdout)
        assert (listed["kind"], listed["value"], listed["expires"] > listed["added"]) == ("namespace", "shop", True)


def test_a_node_denial_stops_its_pods_and_its_ztunnel_and_no_other_node(tmp_path, cluster, namespace):
    bad, good = f"{namespace}-bad", f"{namespace}-good"
    pods = {node: cluster.pod_token(namespace, f"web-{node}", account="web", node=node) for node in (bad, good)}
    proxies = {node: cluster.pod_token(namespace, f"zt-{node}", account="ztunnel", node=node) for node in (bad, good)}
    flags = "--trusted-node-accounts", f"{namespace}/ztunnel", "--new-root", "--ledger", f"sqlite:{tmp_path / 'ledger'}"
    with Ca(tmp_path, *flags, state=f"secret://{namespace}/citadel", kubeconfig=cluster.kubeconfig()) as ca:

        def calls(node):
            yield lambda: ca.sign(pods[node])
            yield lambda: ca.sign(proxies[node])
            yield lambda: ca.sign(proxies[node], impersonate=spiffe(f"{namespace}/web"))

        assert all(map(granted, (*calls(bad), *calls(good))))
        wait_for(lambda: ca.metric("citadel_ledger_written_total") == 6, "the ledger")
        held = [(each["identity"].rpartition("/")[2], each["pod"]) for each in certs(ca, "--node", bad, *flags[-2:])]
        assert sorted(held) == [("web", f"web-{bad}"), ("web", f"zt-{bad}"), ("ztunnel", f"zt-{bad}")]

        assert "The ledger has 3 of them" in ca.run("deny", "add", "--node", bad, "--yes", *flags[-2:]).stdout
        wait_for(lambda: not granted(next(calls(bad))), "the denial to arrive", timeout=5)
        for call in calls(bad):
            assert assert_denied(ca, call)["node"] == bad
        assert all(map(granted, calls(good)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "--node", "a", "--namespace", "b"], "exactly one"),
        (["add", "shop/cart"], "spiffe://TRUST-DOMAIN"),
        (["add", "--node", "a", "--reason", "\x1b[2J"], "one line"),
    ],
)
def test_a_mistaken_denial_is_refused_with_the_fix(tmp_path, arguments, message):
    result = Ca(tmp_path).run("deny", *arguments, "--yes", check=False)
    assert result.returncode != 0
    assert message in result.stderr
