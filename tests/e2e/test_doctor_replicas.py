"""`citadel doctor`, run from outside by an account that may only read, as replicas come and go."""

import json

import pytest

from tests.testbed.ca import Ca
from tests.testbed.gate import REVIEWS
from tests.testbed.mesh import Mesh
from tests.testbed.process import citadel, wait_for

LEASES = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
CORE = {"apiGroups": [""], "resources": ["*"]}


@pytest.fixture
def mesh(cluster, tmp_path):
    return Mesh(cluster, tmp_path)


def kubeconfig(mesh, account, *rules):
    mesh.cluster.grant(mesh.system, account, list(rules))
    return mesh.cluster.kubeconfig(account=(mesh.system, account))


def verdict(mesh):
    reader = kubeconfig(mesh, "reader", CORE | {"verbs": ["get", "list"]}, LEASES | {"verbs": ["get"]})
    result = citadel("doctor", "--state", mesh.state, "--kubeconfig", reader, "-o", "json", env=mesh.env, check=False)
    (found,) = (check["verdict"] for check in json.loads(result.stdout)["checks"] if check["check"] == "replicas")
    assert found != "failed" or result.returncode == 1
    return found


def replica(mesh, *flags, kubeconfig=None, env=None):
    kubeconfig = kubeconfig or mesh.cluster.kubeconfig()
    return Ca(mesh.folder, *flags, state=mesh.state, kubeconfig=kubeconfig, env=mesh.env | (env or {}))


@pytest.mark.parametrize("flags", [["--publish"], []], ids=["publishing", "not publishing"])
def test_doctor_passes_while_any_replica_runs_and_fails_once_none_does(mesh, flags):
    with replica(mesh, *flags) as first, replica(mesh, *flags):
        first.process.kill()
        assert verdict(mesh) == "ok"
    assert verdict(mesh) == "failed"


def test_a_publisher_that_may_not_keep_the_heartbeat_is_known_by_its_own_lease(mesh):
    own_lease = LEASES | {"verbs": ["get", "patch"], "resourceNames": ["citadel-publisher"]}
    bundles = {"apiGroups": ["certificates.k8s.io"], "resources": ["*"], "verbs": ["get"]}
    rules = (REVIEWS, CORE | {"verbs": ["*"]}, bundles, own_lease, LEASES | {"verbs": ["create"]})
    with replica(mesh, "--publish", kubeconfig=kubeconfig(mesh, "citadel", *rules)):
        assert verdict(mesh) == "ok"


def test_without_any_lease_doctor_warns_until_the_horizon_shows_that_nobody_runs(mesh):
    bundles = {"apiGroups": ["certificates.k8s.io"], "resources": ["*"], "verbs": ["get"]}
    rules = (REVIEWS, CORE | {"verbs": ["*"]}, bundles)
    with replica(mesh, kubeconfig=kubeconfig(mesh, "citadel", *rules), env={"DEFAULT_WORKLOAD_CERT_TTL": "2s"}):
        assert verdict(mesh) == "warning"
    wait_for(lambda: verdict(mesh) == "failed", "the horizon to be overdue", interval=4)
