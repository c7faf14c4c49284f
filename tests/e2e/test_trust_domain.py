"""The steps of "Changing the trust domain" in docs/reference/authentication.md, with a VM that renews itself."""

import pytest

from citadel.pki.spiffe import SpiffeId
from tests.testbed.agent import Agent
from tests.testbed.ca import Ca
from tests.testbed.gate import spiffe
from tests.testbed.process import free_port

OLD, NEW = spiffe("shop", "web"), spiffe("shop", "web", "new.example")


def restart(ca, *flags):
    ca.process.stop()
    ca.flags[2:] = flags
    ca.start()


def renewed_as(vm):
    before = vm.chain()[0]
    vm.wait_until(lambda: vm.chain()[0] != before, "a renewal", timeout=30)
    return str(SpiffeId.of(vm.chain()[0]))


@pytest.mark.parametrize("vm_restarts", [False, True])
def test_a_vm_carries_on_under_the_alias_and_takes_the_new_name_from_a_new_token(tmp_path, vm_restarts):
    mtls = f"127.0.0.1:{free_port()}"
    flags = ["--mtls-addr", mtls, "--output-certs", tmp_path / "certs", "--ttl", "100s", "--grace-ratio", "0.98"]
    with Ca(tmp_path, "--mtls-listen", mtls) as ca, Agent.of(ca, "shop/web", *flags) as first:
        first.ready().token_file.unlink()
        restart(ca, "--trust-domain", "new.example", "--trust-domain-aliases", "cluster.local")
        assert renewed_as(first) == OLD

        if vm_restarts:
            first.stop()
        first.token_file.write_text(ca.token("shop/web"))
        with Agent(first.folder, ca.address, ca.state / "root-cert.pem", None, *flags) if vm_restarts else first as vm:
            vm.ready().wait_until(lambda: str(SpiffeId.of(vm.chain()[0])) == NEW, "the new name", timeout=30)
            vm.token_file.unlink()
            restart(ca, "--trust-domain", "new.example")
            assert renewed_as(vm) == NEW


def test_a_new_token_that_is_bad_or_anothers_does_not_stop_renewal_by_certificate(tmp_path):
    mtls = f"127.0.0.1:{free_port()}"
    flags = ["--mtls-addr", mtls, "--output-certs", tmp_path / "certs", "--ttl", "100s", "--grace-ratio", "0.98"]
    with Ca(tmp_path, "--mtls-listen", mtls) as ca, Agent.of(ca, "shop/web", *flags) as vm:
        for count, token in enumerate(["junk", ca.token("shop/other")], 1):
            vm.ready().token_file.write_text(token)
            vm.wait_until(lambda count=count: len(vm.events("new_token_unusable")) == count, "the token to be tried")
            assert renewed_as(vm) == OLD
        assert vm.events("renewal_failed") == []
