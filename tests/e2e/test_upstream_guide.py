"""Follows the guide's steps for Vault, cert-manager and a command, with the real programs."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.testbed.authorities import openssl_accepts, pem
from tests.testbed.ca import Ca
from tests.testbed.chart import CHART, ChartPod, helm
from tests.testbed.guide import blocks, follow
from tests.testbed.kube import unique
from tests.testbed.mesh import certificates
from tests.testbed.process import REPOSITORY, tool, wait_for
from tests.testbed.vault import OFFLINE

PAGE = "guides/corporate-root.md"
IN_THE_POD = "kubectl exec -n istio-system deploy/citadel -- citadel "


class Operator:
    """Someone with the chart installed, in a namespace that stands for istio-system. The test is the kubelet."""

    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder, self.pod = cluster, namespace, folder, None
        (folder / "charts").symlink_to(REPOSITORY / "charts")
        path = os.pathsep.join([*(str(Path(tool(name)).parent) for name in ("helm", "kubectl")), os.environ["PATH"]])
        self.env = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(cluster.kubeconfig()), **OFFLINE}
        values = {"mesh": {"rootConfigMap": unique("roots")}, "publish": {"namespaceSelector": unique("none")}}
        helm("install", "citadel", CHART, "-n", namespace, "--kubeconfig", self.env["KUBECONFIG"], values=values)

    def roll_out(self):
        self.stop()
        self.pod = ChartPod(self.cluster, self.namespace, self.folder).start()

    def stop(self):
        if self.pod:
            self.pod.process.stop()

    def follow(self, block):
        """Returns what the commands print, on one line."""
        printed = []
        for command in block.replace("\\\n", "").splitlines():
            if command.startswith(IN_THE_POD):
                printed.append(self.pod.run(*shlex.split(command.removeprefix(IN_THE_POD))).stdout)
                continue
            shell = ["bash", "-euo", "pipefail", "-c", command.replace("istio-system", self.namespace)]
            result = subprocess.run(shell, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120)
            assert result.returncode == 0, f"{command}\n{result.stderr}"
            printed.append(result.stdout)
            if command.startswith("helm upgrade"):
                self.roll_out()
                wait_for(self.has_published, "the new pod to publish")
        return " ".join(" ".join(printed).split())

    def has_published(self):
        return self.pod.metric("citadel_publish_leader") and self.cluster.secret(self.namespace, "istiod-tls")

    def roots(self):
        return certificates(self.pod.bundle())


@pytest.fixture
def operator(cluster, namespace, tmp_path, monkeypatch):
    """The mesh already runs, on a generated root."""
    monkeypatch.setenv("COLUMNS", "300")
    found = Operator(cluster, namespace, tmp_path)
    try:
        found.roll_out()
        yield found
    finally:
        found.stop()


def test_the_guide_moves_a_mesh_from_a_generated_root_to_vault(operator, vault, cluster, tmp_path):
    (generated,) = operator.roots()
    root = vault.new_root(vault.mount_pki("pki"), "example", common_name="Example Root")
    (tmp_path / "root.pem").write_bytes(pem(root))
    (tmp_path / "cluster-ca.crt").write_bytes(cluster.certificate_file.read_bytes())
    operator.env |= vault.env | {"VAULT_TOKEN": vault.root_token, "CLUSTER_URL": cluster.url}
    printed = " ".join(map(operator.follow, blocks(PAGE, "Vault or OpenBao")))
    assert blocks(PAGE, "Vault or OpenBao", "text")[0].strip() in printed
    wait_for(lambda: set(operator.roots()) == {generated, root}, "both roots to be trusted")
    assert len(vault.signed("pki")) == 1


def test_the_guide_moves_a_mesh_from_a_generated_root_to_cert_manager(cert_manager, operator):
    (generated,) = operator.roots()
    cert_manager.create("ClusterIssuer", "corporate")
    turn_on, look, follow_rotation = blocks(PAGE, "cert-manager")
    operator.follow(turn_on)
    (request,) = wait_for(cert_manager.unanswered, "a request")
    printed = operator.follow(look)
    assert (blocks(PAGE, "cert-manager", "text")[0].strip() in printed, request in printed) == (True, True)
    cert_manager.sign(request)
    operator.pod.run("root", "rotate", "--yes")  # This spares the half minute until the request is read again.
    wait_for(lambda: set(operator.roots()) == {generated, cert_manager.root.certificate}, "both roots to be trusted")
    assert "Corporate root" in operator.follow(follow_rotation)


def test_the_guide_starts_a_new_mesh_under_a_command(tmp_path, monkeypatch):
    make_root = blocks(PAGE, "By hand")[1].partition("openssl x509")[0]
    write, check, serve = blocks(PAGE, "A command")
    printed = "".join(follow(block, tmp_path) for block in (make_root, write, check))
    assert blocks(PAGE, "A command", "text")[0].strip() in printed
    monkeypatch.chdir(tmp_path)
    with Ca(tmp_path, *shlex.split(serve.removeprefix("citadel serve"))) as ca:
        reply = ca.sign(ca.token())
    assert openssl_accepts("".join(reply[:-1]).encode(), (tmp_path / "root.pem").read_bytes())
