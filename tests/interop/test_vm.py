"""A stock pilot-agent on a VM, set up with the commands and variables that docs/guides/vms.md prints."""

import re
import shlex

import pytest
from cryptography import x509

from citadel.durations import utc_now
from tests.interop.network import CITADEL_ADDRESSES
from tests.interop.programs import CITADEL, needs
from tests.interop.rotation import SLOW, Watched, only_root, unbroken, wait_for_renewals
from tests.interop.sidecar import Sidecar
from tests.testbed import process
from tests.testbed.envoy import MutualTls
from tests.testbed.process import REPOSITORY, wait_for

pytestmark = [needs(Sidecar), pytest.mark.timeout(600)]
LIFETIME = "20s"


def documented():
    section = (REPOSITORY / "docs/guides/vms.md").read_text().partition("## VMs that run Istio's pilot-agent")[2]
    command, variables = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    return shlex.split(command.replace("\\\n", " ")), dict(line.split("=") for line in variables.split())


class Vm(Sidecar):
    """Its folder is laid out as a pod's, but its token is bound to no pod and is gone once it has joined."""

    def __init__(self, mesh, name):
        super().__init__(mesh, name)
        self.certs = self.pod.folder / "etc/certs"
        self.certs.mkdir()

    def join(self, ca):
        (self.certs / "root-cert.pem").unlink(missing_ok=True)
        (self.certs / "root-cert.pem").write_bytes(ca.bundle())
        self.pod.token_file.write_text(self.mesh.cluster.token("demo", self.pod.name))
        (_, *arguments), variables = documented()
        command = [*process.CITADEL, *arguments]
        env = {"SECRET_TTL": SLOW, "PYTHONPATH": REPOSITORY}
        request = self.pod.host.start(command, self.mesh.logs / "request.log", self.pod.folder, env)
        assert request.popen.wait(120) == 0, request.output()
        self.pod.token_file.write_text("expired")
        return self.start(None, LIFETIME, variables)

    def read(self, name):
        return x509.load_pem_x509_certificates((self.certs / name).read_bytes())


def test_a_vm_joins_renews_lives_through_a_rotation_and_joins_again_once_expired(mesh):
    # As in real life, the connection must close between renewals: it keeps the certificate of its handshake.
    flags = ("--publish", "--mtls-listen", f"{CITADEL_ADDRESSES[0]}:15013", "--idle-timeout", "2s")
    ca = mesh.start_citadel(*flags, lifetime=SLOW)
    old = only_root(ca)
    vm, pod = Vm(mesh, "vm").join(ca), Sidecar(mesh, "web").start(CITADEL, LIFETIME)
    path = Watched(mesh.enter_context(MutualTls(mesh.logs, vm.socket, pod.socket)).ready())

    with unbroken(path) as flows:
        wait_for_renewals(flows)
        ca.run("root", "rotate", "--yes")
        wait_for(lambda: len(vm.read("root-cert.pem")) == 2, "the VM to learn the new root", 120)
        ca.run("root", "release", "--yes", "--wait", timeout=300)
        new = only_root(ca)
        wait_for(lambda: vm.read("root-cert.pem") == [new], "the VM to drop the old root", 120)
        wait_for_renewals(flows)

    assert {(old.subject, old.subject), (new.subject, new.subject)} <= path.issuers
    methods = [line["method"] for line in ca.events("issued") if line["identity"] == vm.pod.identity]
    assert (methods[0] in ("token", "token-review"), set(methods[1:])) == (True, {"client-certificate"})
    assert vm.metric("num_failed_outgoing_requests") == 0

    vm.stop()
    wait_for(lambda: vm.read("cert-chain.pem")[0].not_valid_after_utc < utc_now(), "the certificate to expire")
    vm.join(ca)
    wait_for(lambda: vm.metric("num_outgoing_requests"), "pilot-agent to renew")
    assert vm.metric("num_failed_outgoing_requests") == 0
