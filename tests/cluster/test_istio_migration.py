"""docs/guides/migration.md takes a live mesh to Citadel and back. Each step is run as printed, in order."""

import pytest
import yaml
from cryptography import x509

from tests.cluster.cluster import CITADEL_PODS, SYSTEM
from tests.cluster.guides import commands, section, subheadings
from tests.cluster.installing import QUICK_VALUES
from tests.cluster.mesh import SIDECARS, Mesh

ISTIOD_PODS = "app=istiod"


@pytest.fixture
def mesh(istio_reader, cluster):
    """A mesh whose CA is istiod, and the values that the guide takes its reader to have."""
    reader = istio_reader
    ambient = yaml.safe_load((reader.folder / "charts/citadel/values-ambient.yaml").read_text())
    citadel = yaml.safe_load(QUICK_VALUES.read_text()) | ambient | {"image": {"repository": "localhost/citadel"}}
    for name, values in {"istiod": {"profile": "ambient"}, "ztunnel": {}, "citadel": citadel}.items():
        (reader.folder / f"my-{name}.yaml").write_text(yaml.safe_dump(values))
    reader.run(f"helm install istio-base istio/base -n {SYSTEM} --create-namespace")
    reader.run(f"helm install istiod istio/istiod -n {SYSTEM} --wait -f my-istiod.yaml")
    reader.run(f"helm install istio-cni istio/cni -n {SYSTEM} --set profile=ambient")
    reader.run(f"helm install ztunnel istio/ztunnel -n {SYSTEM} -f my-ztunnel.yaml")
    reader.definitions = commands(section(reader.page("migration.md"), "Migrating from istiod, and going back"))
    return Mesh(cluster)


def test_no_connection_fails_on_the_way_to_citadel_through_a_rotation_and_back(istio_reader, cluster, mesh):
    page = istio_reader.page("migration.md")

    def follow(chapter, waits):
        """`waits` gives, for each step that has the reader wait for a CA to be idle, the pods of that CA."""
        steps = subheadings(page, chapter)
        assert waits.keys() <= set(steps)
        for step in steps:
            if step in waits:
                before = mesh.requests_to(waits[step])
                mesh.outlive_certificates()
                assert mesh.requests_to(waits[step]) == before
            for command in commands(section(page, chapter, step)):
                istio_reader.run(command.replace("-n NAMESPACE", f"-n {SIDECARS}"))
            cluster.settle()
            assert mesh.traffic.failures() == [], step

    def published_root(namespace):
        root = ("configmap/istio-ca-root-cert", "-n", namespace, r"--output=jsonpath={.data.root-cert\.pem}")
        (certificate,) = x509.load_pem_x509_certificates(cluster.kubectl("get", *root).encode())
        return certificate

    adopted = published_root(SIDECARS)
    assert mesh.requests_to(ISTIOD_PODS) > 0
    follow("To Citadel", {"3. Wait until nothing asks istiod": ISTIOD_PODS})
    assert mesh.requests_to(CITADEL_PODS) > 0
    mesh.sidecar_leaf().verify_directly_issued_by(adopted)

    # After this, the root that istiod still has in its Secret is of no use for going back.
    cluster.citadel("root", "rotate", "--yes")
    cluster.finish_rotation()
    root = published_root(SIDECARS)
    assert root.public_key() != adopted.public_key()

    follow("Back to istiod", {"5. Uninstall": CITADEL_PODS})
    assert cluster.replicas() == set()
    assert "istiod-tls" not in cluster.names("secrets", "-n", SYSTEM)
    mesh.restart_sidecar()
    mesh.sidecar_leaf().verify_directly_issued_by(root)
    cluster.kubectl("create", "namespace", "later")
    cluster.kubectl("wait", "--for=create", "-n", "later", "configmap/istio-ca-root-cert")
    assert published_root("later") == root
    assert not mesh.admits_plain_text()
    assert mesh.traffic.failures() == []
