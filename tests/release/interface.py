"""Describes the product's stable interface as sets of one-line facts, so that two versions can be compared."""

import json
import re
from enum import Enum, EnumType
from typing import Literal, get_args, get_origin

import grpc
import typer
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families

from citadel.cli.app import build_app
from tests.testbed.agent import Agent
from tests.testbed.authorities import make_ca
from tests.testbed.ca import refusal_of
from tests.testbed.chart import CHART
from tests.testbed.mesh import Mesh, add_pod, istio_pod
from tests.testbed.process import citadel, http_get

ROUTES = ("/ready", "/healthz", "/metrics")
CA_METHODS = (
    "/istio.v1.auth.IstioCertificateService/CreateCertificate",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)
AGENT_METHODS = (
    "/envoy.service.secret.v3.SecretDiscoveryService/FetchSecrets",
    "/envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets",
    "/envoy.service.secret.v3.SecretDiscoveryService/DeltaSecrets",
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources",
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources",
    "/SpiffeWorkloadAPI/FetchX509SVID",
    "/SpiffeWorkloadAPI/FetchX509Bundles",
)


def commands(command=None, path="citadel"):
    """Each command, with its flags and arguments and their variables, defaults and choices."""
    command = command or typer.main.get_command(build_app())
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else [*each.opts, *each.secondary_opts]
        about = f"{path}: {names[0]}"
        yield from (f"{about} is also {name}" for name in names[1:])
        variables = [each.envvar] if isinstance(each.envvar, str) else each.envvar or ()
        yield from (f"{about} reads {variable}" for variable in variables)
        default = each.default.value if isinstance(each.default, Enum) else each.default
        yield f"{about} is required" if each.required else f"{about} defaults to {default}"
        if getattr(each, "multiple", False):
            yield f"{about} may be repeated"
        kind = each.type_descriptor.annotation
        choices = [member.value for member in kind] if isinstance(kind, EnumType) else ()
        yield from (f"{about} takes {one}" for one in (get_args(kind) if get_origin(kind) is Literal else choices))


def chart():
    """Each value that the schema allows, with its choices and its default, and the files of ready-made values."""

    def allowed(schema, path):
        yield from (f"{path} takes {choice}" for choice in schema.get("enum", ()))
        for name, child in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from allowed(child, f"{path}.{name}")

    def defaults(value, path):
        if isinstance(value, dict):
            for name, child in value.items():
                yield from defaults(child, f"{path}.{name}")
        else:
            yield f"{path} defaults to {json.dumps(value)}"

    yield from allowed(json.loads((CHART / "values.schema.json").read_text()), "")
    yield from defaults(yaml.safe_load((CHART / "values.yaml").read_text()), "")
    yield from (path.name for path in CHART.glob("values-*.yaml"))


def running(cluster, folder):
    """Runs a publishing CA, an agent and every command that reports. Returns what they showed, by subject."""
    mesh = Mesh(cluster, folder)
    ledger = ["--ledger", f"sqlite:{folder / 'ledger'}"]
    cluster.create_node(mesh.name)
    add_pod(cluster, mesh.system, istio_pod("web", "istio-proxy", {}, account="web"))
    token = cluster.token(mesh.system, "web", pod="web")
    # A token that is bound to a node needs a TokenReview, which has metrics of its own.
    reviewed = cluster.token(mesh.system, "web", bound=("Node", mesh.name))
    facts = {}
    with mesh.ca(*ledger) as ca:
        ca.first_bundle = ca.process.wait_until(mesh.istiod_tls, "istiod-tls")["ca.crt"]
        (roots := folder / "roots.pem").write_bytes(ca.first_bundle)
        ca.sign(token, csr=_csr_naming("spiffe://cluster.local/ns/other/sa/other"))
        facts["refusals"] = [*_refusals(ca, token)]
        with Agent(folder / "agent", ca.address, roots, reviewed) as agent:
            agent.ready()
            urls = {"ca": f"http://{ca.monitoring}", "agent": agent.url}
            facts["metrics"] = [fact for name, url in urls.items() for fact in _metrics(name, url)]
            facts["routes"] = [
                f"{name} {route} {http_get(url + route)[0]}" for name, url in urls.items() for route in ROUTES
            ]
            with ca.channel() as to_ca, grpc.insecure_channel(f"unix:{agent.socket}") as to_agent:
                facts["grpc"] = [*_served("ca", to_ca, CA_METHODS), *_served("agent", to_agent, AGENT_METHODS)]
    facts["audit"] = [
        fact for name in ("issued", "refused") for line in ca.events(name) for fact in _fields(name, line)
    ]
    facts["json"] = [*_reports(mesh, ca, ledger)]
    return facts


def _csr_naming(uri):
    request = x509.CertificateSigningRequestBuilder(x509.Name([]))
    request = request.add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)]), critical=True)
    signed = request.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM).decode()


def _refusals(ca, token):
    requests = {
        "no token": {},
        "a malformed token": {"token": "nonsense"},
        "an unknown cluster": {"token": token, "headers": [("clusterid", "elsewhere")]},
        "impersonation": {"token": token, "impersonate": "spiffe://cluster.local/ns/shop/sa/web"},
        "a malformed CSR": {"token": token, "csr": "nonsense"},
        "a lifetime of ten years": {"token": token, "ttl": 10 * 365 * 86400},
    }
    for count, (name, request) in enumerate(requests.items()):
        status = refusal_of(lambda request=request: ca.sign(**request)).code().name
        (line,) = ca.process.wait_until(lambda count=count: ca.events("refused")[count:], "the audit line")
        yield f"{name}: {status}, {line['reason']}"


def _metrics(program, url):
    page = http_get(f"{url}/metrics")[1]
    for name, kind in re.findall(r"^# TYPE ((?:citadel|process)_\w+) (\w+)$", page, re.MULTILINE):
        if not name.endswith("_created"):
            yield f"{program} {name} is of type {kind}"
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if sample.name.startswith("citadel_") and not sample.name.endswith("_created"):
                yield from (f"{program} {sample.name} has the label {label}" for label in sample.labels)


def _served(program, channel, methods):
    """The methods that exist. Each refuses a message that cannot be parsed, and not as unimplemented."""

    def exists(method):
        error = refusal_of(lambda: list(channel.stream_stream(method)(iter([b"\xff"]), timeout=30)))
        assert error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED), method
        return error.code() is not grpc.StatusCode.UNIMPLEMENTED

    assert not exists("/no.such.Service/Method")
    return [f"{program} {method}" for method in methods if exists(method)]


def _fields(path, value):
    """The path of each field of a JSON value, and its type unless it is null."""
    yield path if value is None else f"{path} is {type(value).__name__}"
    if isinstance(value, dict):
        for name, child in value.items():
            yield f"{path}.{name}"
            yield from _fields(f"{path}.{name}", child)
    elif isinstance(value, list):
        for child in value:
            yield from _fields(f"{path}[]", child)


def _reports(mesh, ca, ledger):
    """No replica runs, so the rotation stays at its first step, with steps to come and something to wait for."""

    def report(name, *args, run=ca.run):
        result = run(*args, "--output", "json", env=mesh.env, check=False)
        assert result.stdout, result.stderr
        shown = json.loads(result.stdout)
        yield from _fields(f"{name}: $", shown)
        if name != "doctor":
            yield f"{name}: exits with {result.returncode}"
        elif result.returncode == (0 if shown["passed"] else 1):  # Its verdict depends on all that is in the cluster.
            yield "doctor: exits with 0 if it passed, and with 1 if not"

    files = make_ca("Intermediate", make_ca("Root")).save(mesh.folder / "cacerts")
    yield from report("check", "check", files)
    yield from report("check of no files", "check", mesh.folder / "absent", run=citadel)
    yield from report("certs", "certs", *ledger)
    yield from report("explain", "explain", f"{mesh.system}/web")
    yield from report("doctor", "doctor")
    ca.run("deny", "add", "--namespace", "shop", "--expires", "1h", "--yes")
    yield from report("deny list", "deny", "list")
    ca.run("root", "rotate", "--yes")
    yield from report("root status", "root", "status", *ledger)
