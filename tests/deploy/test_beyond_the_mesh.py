"""The chart's values for names in leaves, the bundle endpoint and JWT-SVIDs."""

import base64
import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import pytest
import yaml
from cryptography import x509

from citadel.pki.bundles import Bundle, bundle_bytes
from tests.testbed.authorities import make_ca, pem
from tests.testbed.ca import leaf_of
from tests.testbed.chart import CHART, ChartPod, helm, only, render
from tests.testbed.guide import blocks, follow
from tests.testbed.partner import save_leaf
from tests.testbed.process import free_port

ISSUER = "https://citadel-bundle.istio-system.svc"
ON = {"enabled": True}


def container(objects):
    return only(objects, "Deployment")["spec"]["template"]["spec"]["containers"][0]


def variables(objects):
    return {variable["name"]: variable["value"] for variable in container(objects)["env"]}


def bundle_service(objects):
    return only([each for each in objects if each["metadata"]["name"] == "citadel-bundle"], "Service")["spec"]


def test_all_three_are_off_by_default_and_an_upgrade_with_reuse_values_may_lack_them():
    objects = render()
    assert objects == render(values=dict.fromkeys(("leafNames", "bundleEndpoint", "jwt")))
    assert [
        word for word in ("bundle", "_BUNDLE_ENDPOINT", "JWT", "_DNS_", "8443") if word in str(container(objects))
    ] == []
    assert only(objects, "Service")["metadata"]["name"] == "citadel"
    assert len(only(objects, "NetworkPolicy")["spec"]["ingress"]) == 2


def test_values_that_such_an_upgrade_lacks_have_the_same_defaults():
    endpoint, jwt = (
        dict.fromkeys(("refreshHint", "tlsSecret", "service")),
        dict.fromkeys(("ttl", "algorithm", "keyTTL")),
    )
    sparse = {"bundleEndpoint": ON | endpoint, "jwt": {"issuer": ISSUER} | jwt, "networkPolicy": {"bundleFrom": None}}
    objects = render(values={"bundleEndpoint": ON, "jwt": {"issuer": ISSUER}})
    assert render(values=sparse) == objects
    assert ISSUER.removeprefix("https://") in variables(objects)["CITADEL_HOSTNAME"].split(",")
    assert "externalTrafficPolicy" not in bundle_service(objects)
    assert only(objects, "NetworkPolicy")["spec"]["ingress"][2] == {"ports": [{"port": 8443}]}


def test_the_guides_values_open_the_endpoint_and_nothing_else_to_partners():
    vault = {"namespaceSelector": {"matchLabels": {"name": "vault"}}}
    values = yaml.safe_load(blocks("guides/federation.md", "On Kubernetes", "yaml")[0])
    objects = render(values=values | {"networkPolicy": {"bundleFrom": [vault]}})
    service, listening = bundle_service(objects), int(variables(objects)["CITADEL_BUNDLE_ENDPOINT"].rpartition(":")[2])
    (port,) = service["ports"]
    assert (port["port"], service["type"], service["externalTrafficPolicy"]) == (443, "LoadBalancer", "Local")
    assert service["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
    assert {"name": port["targetPort"], "containerPort": listening} in container(objects)["ports"]
    admitted = {"ports": [{"port": listening}], "from": [vault, {"ipBlock": {"cidr": "192.0.2.0/24"}}]}
    before = only(render(), "NetworkPolicy")["spec"]["ingress"]
    assert only(objects, "NetworkPolicy")["spec"]["ingress"] == [*before, admitted]


def test_an_installed_chart_gives_the_names_the_endpoint_and_the_tokens_that_its_values_ask_for(cluster, tmp_path):
    namespace, web = cluster.create_namespace(), make_ca("Web")
    both = base64.b64encode(save_leaf(tmp_path / "web.pem", web, "127.0.0.1").read_bytes()).decode()
    secret = {"metadata": {"name": "web"}, "data": {"tls.crt": both, "tls.key": both}}
    cluster.request("POST", f"/api/v1/namespaces/{namespace}/secrets", secret)
    templates = ["{account}.{namespace}.svc", "{account}.{namespace}.example"]
    values = {
        "mesh": {"rootConfigMap": namespace},
        "auth": {"joinTokens": True},
        "publish": {"enabled": False},
        "leafNames": {"dnsNames": templates, "commonName": "{account}@{namespace}", "namespaces": ["shop", "bank"]},
        "bundleEndpoint": ON | {"refreshHint": "1m", "tlsSecret": "web", "service": {"type": "NodePort"}},
        "jwt": {"issuer": ISSUER, "ttl": "10m", "algorithm": "ES256", "keyTTL": "10m"},
    }
    where = ["--namespace", namespace, "--kubeconfig", cluster.kubeconfig()]
    helm("install", "citadel", CHART, *where, values=values)
    pod, port = ChartPod(cluster, namespace, tmp_path), free_port()
    pod.env["CITADEL_BUNDLE_ENDPOINT"] = f"127.0.0.1:{port}"

    def page(path):
        context = ssl.create_default_context(cadata=pem(web.certificate).decode())
        with closing(HTTPSConnection("127.0.0.1", port, context=context, timeout=30)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    with pod as ca:
        named, plain = (leaf_of(ca.sign(ca.token(account))) for account in ("shop/cart", "other/cart"))
        ca.process.wait_until(lambda: page("/keys")["keys"], "the first JWT key")
        assert (page("/keys")["keys"][0]["alg"], page("/")["spiffe_refresh_hint"]) == ("ES256", 60)
        assert page("/.well-known/openid-configuration")["issuer"] == ISSUER

    # No replica runs any more, so nothing polls the guide's address.
    (command,) = blocks("guides/federation.md", "On Kubernetes")
    (tmp_path / "bank.json").write_bytes(bundle_bytes(Bundle((web.certificate,))))
    state = {"CITADEL_STATE": pod.env["CITADEL_STATE"], "CITADEL_KUBECONFIG": str(where[-1])}
    follow(command.removeprefix("kubectl exec -i -n istio-system deploy/citadel -- "), tmp_path, state)
    assert "bank.example (https_spiffe; roots: 1" in pod.run("federate", "list").stdout
    helm("uninstall", "citadel", *where)
    names = [leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value for leaf in (named, plain)]
    assert [each.get_values_for_type(x509.DNSName) for each in names] == [["cart.shop.svc", "cart.shop.example"], []]
    assert named.subject.rfc4514_string() == "CN=cart@shop"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"leafNames": {"dnsNames": ["*.{account}.{namespace}"]}}, "dnsNames"),
        ({"leafNames": {"dnsNames": ["{pod}.{namespace}"]}}, "dnsNames"),
        ({"leafNames": {"dnsNames": ["{account}.svc"]}}, "two identities one name"),
        ({"leafNames": {"commonName": "{account}-{namespace}"}}, "two identities one name"),
        ({"leafNames": {"namespaces": ["shop"]}}, "narrows nothing"),
        ({"bundleEndpoint": {"tlsSecret": "web"}}, "set bundleEndpoint.enabled"),
        ({"bundleEndpoint": ON | {"refreshHint": "25h"}}, "refreshHint is 25h"),
        (
            {"bundleEndpoint": ON | {"service": {"sourceRanges": ["::/0"]}}, "networkPolicy": {"enabled": False}},
            "set networkPolicy.enabled",
        ),
        ({"jwt": {"issuer": "http://a.example"}}, "issuer"),
        ({"jwt": {"issuer": "https://a.example/?b"}}, "issuer"),
        ({"jwt": {"issuer": ISSUER, "algorithm": "none"}}, "algorithm"),
        ({"jwt": {"issuer": ISSUER, "ttl": "1s"}}, "jwt.ttl is 1s"),
        ({"jwt": {"issuer": ISSUER, "keyTTL": "49m"}}, "jwt.keyTTL is 49m"),
    ],
)
def test_a_mistaken_value_is_refused_by_name(values, named):
    result = helm("template", "citadel", CHART, values=values, check=False)
    assert (result.returncode, named in result.stderr) == (1, True), result.stderr
