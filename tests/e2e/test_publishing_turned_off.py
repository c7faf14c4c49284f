"""A rollout turns publishing off, and the outgoing publisher runs on for a while beside its successor."""

import json

import pytest

from tests.testbed.authorities import make_ca, pem
from tests.testbed.ca import Ca
from tests.testbed.mesh import Mesh
from tests.testbed.process import wait_for


@pytest.fixture
def mesh(cluster, tmp_path):
    return Mesh(cluster, tmp_path)


def successor(mesh):
    folder = mesh.folder / "successor"
    folder.mkdir()
    return Ca(folder, state=mesh.state, kubeconfig=mesh.cluster.kubeconfig(), env=mesh.env)


def wait_for_a_whole_round(mesh):
    """The second namespace is served only when the round that served the first has ended."""
    for _ in range(2):
        namespace = mesh.add_namespace()
        wait_for(lambda namespace=namespace: mesh.roots(namespace), "the new namespace's roots")
    return namespace


def stored(mesh):
    return json.loads(mesh.cluster.secret(mesh.system, "citadel-state")["state.json"])


def wait_until_it_knows(outgoing, mesh):
    generation = stored(mesh)["generation"]
    wait_for(
        lambda: outgoing.metric("citadel_state_generation") >= generation, "the outgoing replica to read the state"
    )


def test_the_outgoing_publisher_keeps_serving_roots_but_leaves_a_deleted_istiod_tls_deleted(mesh):
    with mesh.ca() as outgoing, successor(mesh):
        wait_until_it_knows(outgoing, mesh)
        mesh.cluster.request("DELETE", mesh.istiod_tls_path)
        wait_for_a_whole_round(mesh)
        assert mesh.istiod_tls() is None
        with mesh.ca():
            assert mesh.istiod_tls()


def test_the_outgoing_publisher_stores_no_warning(mesh):
    with mesh.ca() as outgoing:
        namespace = wait_for_a_whole_round(mesh)
        with successor(mesh):
            wait_until_it_knows(outgoing, mesh)
        later = {"annotations": {"citadel/generation": "1000000"}}
        mesh.set_roots(namespace, pem(make_ca("A later root").certificate), metadata=later)
        wait_for(lambda: outgoing.metric("citadel_publish_conflicts") == 1, "the object to be noticed")
        wait_for_a_whole_round(mesh)
        assert stored(mesh)["journal"]["publication_problem"] == ""
