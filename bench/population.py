"""Fills a cluster with pods, and makes beforehand everything that they will send."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from tests.testbed.kube import ec_key, rsa_key

SYSTEM = "istio-system"
ZTUNNEL = "ztunnel"
PODS_PER_NODE = 50
PODS_PER_ACCOUNT = 5
PODS_PER_NAMESPACE = 100
# Making one takes longer than issuing fifty certificates, and no CA here remembers a key.
RSA_KEYS = 64


def populate(cluster, pods):
    """The load generator's callers. Each pod is a sidecar, and also a workload of the ztunnel on its node."""
    nodes = [f"node-{number}" for number in range(max(1, pods // PODS_PER_NODE))]
    queue = [
        (f"team-{number // PODS_PER_NAMESPACE}", f"service-{number // PODS_PER_ACCOUNT}", f"pod-{number}", node)
        for number, node in zip(range(pods), cycle(nodes))
    ]
    for namespace in {SYSTEM, *(place[0] for place in queue)}:
        cluster.create_namespace(namespace)
    for node in nodes:
        cluster.create_node(node)

    def start_pod(place):
        namespace, account, name, node = place
        return cluster.pod_token(namespace, name, account=account, node=node)

    with ThreadPoolExecutor(4) as pool:
        tokens = list(pool.map(start_pod, queue))
    ztunnels = {
        node: {"token": start_pod((SYSTEM, ZTUNNEL, f"ztunnel-{node}", node)), "workloads": []} for node in nodes
    }
    sidecars, keys = [], cycle([rsa_key() for _ in range(min(pods, RSA_KEYS))])
    for (namespace, account, _, node), token in zip(queue, tokens, strict=True):
        identity = f"spiffe://cluster.local/ns/{namespace}/sa/{account}"
        sidecars.append({"token": token, **workload(identity, next(keys))})
        ztunnels[node]["workloads"].append(workload(identity, ec_key()))
    return {"sidecars": sidecars, "ztunnels": list(ztunnels.values())}


def churn(cluster, pods):
    """Makes pods that no CA has seen before, and deletes them."""
    namespace = cluster.create_namespace()

    def come_and_go(number):
        cluster.create_pod(namespace, f"pod-{number}", node="node-0")
        cluster.delete_pod(namespace, f"pod-{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(come_and_go, range(pods)))


def workload(identity, key):
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(identity)])
    builder = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(names, critical=True)
    return {"identity": identity, "csr": builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()}
