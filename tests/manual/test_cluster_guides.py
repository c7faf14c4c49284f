"""What the guides and the sidecar example do in a cluster, as far as an API server without a node can show it."""

import json
import socket
import tempfile

import yaml
from spiffe import WorkloadApiClient

from tests.testbed.chart import mounted
from tests.testbed.guide import blocks, steps
from tests.testbed.kube import unique
from tests.testbed.process import CITADEL, REPOSITORY, Process, free_port, http_get


def test_an_upgrade_and_the_way_back_keep_the_root_and_the_history_names_each_actor(operator, tmp_path):
    roots = operator.roots()
    (tmp_path / "my-citadel.yaml").write_text(json.dumps({"image": {"repository": "later"}, **operator.values}))
    operator.follow(*steps("guides/install.md", "4. Set up your own machine")[0])
    images = []
    for step in steps("guides/upgrade.md", "Upgrading"):
        operator.follow(*step)
        images.append(operator.pod.container["image"].partition(":")[0])
    assert (set(images), images[-1], operator.roots()) == ({"citadel", "later"}, "citadel", roots)

    operator.pod.run("root", "backup")
    actions = json.loads(operator.pod.run("history", "--output", "json").stdout)
    actors = [(action["actor"], action["actor_source"]) for action in actions]
    # The backup, the restore and the release.
    assert actors == [*[("admin", "kubernetes")] * 3, (socket.gethostname(), "pod")]


def test_a_remote_cluster_gets_the_cas_name_and_lets_it_watch_accounts(operator, cluster, namespace):
    for block in blocks("guides/multicluster.md", "Primary and remote clusters"):
        operator.follow(
            block.replace("REMOTE", "test")
            .replace("LOAD_BALANCER_HOST", "ca.example.com")
            .replace("externalname citadel", "externalname remote")
        )
    assert cluster.get(f"/api/v1/namespaces/{namespace}/services/remote")["spec"]["externalName"] == "ca.example.com"
    reader = f"system:serviceaccount:{namespace}:istio-reader-service-account"
    assert operator.follow(f"kubectl auth can-i watch serviceaccounts --all-namespaces --as {reader}") == "yes"


def test_the_native_sidecar_is_a_restricted_pod_whose_program_gets_its_identity(operator, cluster, tmp_path):
    namespace = cluster.create_namespace(unique("shop"), labels={"pod-security.kubernetes.io/enforce": "restricted"})
    base, roots = f"/api/v1/namespaces/{namespace}", {"root-cert.pem": operator.pod.bundle().decode()}
    cluster.ensure(f"{base}/configmaps", {"metadata": {"name": "istio-ca-root-cert"}, "data": roots})
    cluster.create_account(namespace, "billing")
    example = yaml.safe_load((REPOSITORY / "examples/sidecar/pod.yaml").read_text())
    cluster.request("POST", f"{base}/pods?fieldValidation=Strict", example)
    pod = example["spec"]
    (agent,), (program,), monitoring = pod["initContainers"], pod["containers"], f"127.0.0.1:{free_port()}"
    assert agent["restartPolicy"] == "Always"

    with tempfile.TemporaryDirectory() as sockets:
        moves = mounted(cluster, namespace, pod, agent, tmp_path, "billing") | {
            program["volumeMounts"][0]["mountPath"]: sockets,
            "citadel.istio-system.svc:15012": operator.pod.address,
            f"0.0.0.0:{agent['startupProbe']['httpGet']['port']}": monitoring,
        }

        def moved(text):
            for old, new in moves.items():
                text = text.replace(old, str(new))
            return text

        def passes(probe):
            return http_get(f"http://{monitoring}{agent[probe]['httpGet']['path']}")[0] == 200

        with Process([*CITADEL, *map(moved, agent["args"])], tmp_path / "agent.log") as running:
            running.wait_until(lambda: passes("startupProbe") and passes("livenessProbe"), "the probes to pass")
            with WorkloadApiClient(moved(program["env"][0]["value"])) as client:
                assert str(client.fetch_x509_svid().spiffe_id) == f"spiffe://cluster.local/ns/{namespace}/sa/billing"
