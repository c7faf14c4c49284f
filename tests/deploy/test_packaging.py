"""The chart as other tools deliver it: repackaged, or as a dependency of another chart."""

import shutil
import subprocess

import pytest
import yaml

from tests.testbed.chart import CHART, helm, only
from tests.testbed.process import tool


@pytest.mark.parametrize("version", ["0.1.0+3f9c2ab41d07", f"0.1.0-{'a' * 48}.{'b' * 20}"], ids=["Flux's", "long"])
def test_the_chart_installs_under_any_version(cluster, namespace, tmp_path, version):
    versions = ("--version", version, "--app-version", version)
    subprocess.run([tool("helm"), "package", CHART, *versions], cwd=tmp_path, check=True, capture_output=True)
    (package,) = tmp_path.glob("*.tgz")
    helm("install", "citadel", package, "--namespace", namespace, "--kubeconfig", cluster.kubeconfig())
    labels = cluster.get(f"/apis/apps/v1/namespaces/{namespace}/deployments/citadel")["metadata"]["labels"]
    assert labels["helm.sh/chart"].startswith("citadel-0.1.0")


def as_a_dependency(folder, values):
    """Renders a chart that depends on this one, and that has `values` for it in its own values.yaml."""
    own = yaml.safe_load((CHART / "Chart.yaml").read_text())
    dependency = {"name": "citadel", "version": own["version"], "condition": "citadel.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (folder / "Chart.yaml").write_text(yaml.safe_dump(parent))
    (folder / "values.yaml").write_text(yaml.safe_dump({"citadel": {"image": {"repository": "citadel"}, **values}}))
    shutil.copytree(CHART, folder / "charts/citadel")
    return list(filter(None, yaml.safe_load_all(helm("template", "citadel", folder).stdout)))


def test_a_parent_chart_can_turn_it_on(tmp_path):
    assert only(as_a_dependency(tmp_path, {"enabled": True}), "Deployment")["metadata"]["name"] == "citadel"


def test_a_parent_chart_can_leave_the_user_and_group_to_openshift(tmp_path):
    objects = as_a_dependency(tmp_path, yaml.safe_load((CHART / "values-openshift.yaml").read_text()))
    context = only(objects, "Deployment")["spec"]["template"]["spec"]["securityContext"]
    assert context == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
