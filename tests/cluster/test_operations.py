"""Citadel is installed as the guide says, and then operated under one stream of signing calls."""

import json

import pytest

from tests.cluster import installing
from tests.cluster.cluster import SYSTEM
from tests.cluster.stream import signing_calls
from tests.testbed.process import wait_for


@pytest.fixture(scope="module")
def stream(cluster, reader):
    reader.run(installing.install_command(reader))
    return signing_calls(cluster)


@pytest.fixture
def failures(stream):
    """Returns a function that gives the calls that have failed during this test."""
    before = len(stream.failures())
    return lambda: stream.failures()[before:]


def publisher(cluster):
    """Returns the name of the pod that holds the Lease."""
    lease = ("lease/citadel-publisher", "-n", SYSTEM, "--output=jsonpath={.spec.holderIdentity}")
    return cluster.kubectl("get", *lease).partition("_")[0]


def test_a_new_installation_signs_for_a_pod_and_passes_the_guides_checks(cluster, reader, stream):
    backup = installing.check_and_back_up(reader)
    assert stream.advance()["identity"] == "spiffe://cluster.local/ns/callers/sa/caller"
    assert json.loads(backup.read_text())["id"] == cluster.status()["id"]
    assert backup.stat().st_mode & 0o077 == 0
    assert stream.failures() == []


def test_no_call_fails_in_a_rolling_upgrade(cluster, reader, failures):
    old = cluster.replicas()
    reader.run(f"{installing.upgrade_command(reader)} -f charts/citadel/values-ambient.yaml")
    cluster.settle()
    assert cluster.replicas().isdisjoint(old)
    assert failures() == []


def test_no_call_fails_when_the_publishing_pod_is_deleted_and_another_takes_over(cluster, failures):
    deleted = wait_for(lambda: publisher(cluster), "a publisher")
    cluster.kubectl("delete", "pod", "-n", SYSTEM, deleted)
    cluster.settle()
    wait_for(lambda: publisher(cluster) in cluster.replicas() - {deleted}, "another publisher", interval=1)
    assert failures() == []


def test_no_call_fails_and_no_leaf_is_rejected_in_a_root_rotation(cluster, stream, failures):
    (old,) = stream.advance()["roots"]
    cluster.citadel("root", "rotate", "--yes")
    cluster.finish_rotation()
    (new,) = stream.advance()["roots"]
    assert new != old
    assert {old, new} in [set(result.get("roots", ())) for result in stream.results()]
    published = ("configmap/istio-ca-root-cert", "-n", "callers", r"--output=jsonpath={.data.root-cert\.pem}")
    assert cluster.kubectl("get", *published) == cluster.citadel("root", "bundle")
    assert failures() == []


def test_a_reinstallation_resumes_with_the_same_root(cluster, reader, stream, failures):
    roots, state = stream.advance()["roots"], cluster.status()["id"]
    reader.follow("migration.md", "5. Uninstall")
    wait_for(lambda: not cluster.replicas(), "the pods to go", interval=1)
    wait_for(lambda: "error" in stream.results()[-1], "the outage to show", interval=1)
    reader.run(installing.install_command(reader))
    assert (stream.advance()["roots"], cluster.status()["id"]) == (roots, state)
    assert {failure["error"] for failure in failures()} <= {"UNAVAILABLE", "DEADLINE_EXCEEDED"}
