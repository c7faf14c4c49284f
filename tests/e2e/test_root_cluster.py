"""The trust state in a Secret on a real API server, shared by real replicas."""

import base64
import itertools
from contextlib import ExitStack
from datetime import timedelta

import pytest

from citadel.pki.certificates import certificates_pem
from tests.testbed.agent import Agent
from tests.testbed.authorities import YEAR, make_ca, pem, private_pem, rsa_key
from tests.testbed.balancer import Balancer
from tests.testbed.ca import leaf_of
from tests.testbed.envoy import MutualTls, Traffic
from tests.testbed.process import wait_for
from tests.testbed.site import Site


@pytest.fixture
def site(cluster, namespace, tmp_path):
    return Site(cluster, namespace, tmp_path)


def says(ca, text):
    return ca.process.wait_until(lambda: text in ca.get("/ready")[1], f"readiness to say {text!r}")


def test_envoy_fails_no_handshake_through_fast_slow_and_aborted_rotations_while_replicas_are_killed(site, tmp_path):
    env = {"DEFAULT_WORKLOAD_CERT_TTL": "12s", "CITADEL_ROTATION_MARGIN": "2s"}
    first, second = (make_ca(name, make_ca(f"{name} root")) for name in ("first", "second"))
    with ExitStack() as stack:
        replicas = [stack.enter_context(site.replica(env=env)) for _ in range(2)]
        service = stack.enter_context(Balancer([replica.address for replica in replicas]))
        roots = stack.enter_context(site.mounted_roots())
        # The two renew at different times, so each step has a peer that is behind.
        agents = [
            stack.enter_context(Agent(tmp_path / name, service.address, roots, site.token(name), "--ttl", ttl)).ready()
            for name, ttl in (("client", "9s"), ("server", "12s"))
        ]
        mesh = stack.enter_context(MutualTls(tmp_path, *(agent.socket for agent in agents))).ready()
        traffic = stack.enter_context(Traffic(mesh))
        victims = itertools.cycle(replicas)

        def step(signer, crossed, roots):
            def reached():
                config = (state := site.state()).newest.config
                return (config.authority.signer, bool(config.cross), len(config.bundle)) == (
                    signer,
                    crossed,
                    roots,
                ) and state

            state = wait_for(reached, f"{signer.subject} with {roots} roots", timeout=90)
            victim = next(victims)
            for other in replicas:
                other.wait_ready()
            victim.process.kill()
            victim.start(wait=False)
            return state

        def command(*args):
            replicas[0].run("root", *args, "--yes")
            return site.state().target.authority.signer

        def both_have_a_leaf_of(signer):
            def seen():
                handshake = mesh.connects()
                return handshake and handshake.client.issuer == handshake.server.issuer == signer.subject

            wait_for(seen, f"both ends to be under {signer.subject}")

        original = site.state().target.authority.signer
        aborted = command("rotate")
        asked, opened = step(aborted, True, 2).journal.timeline[-2:]
        assert opened.at - asked.at < timedelta(seconds=5)
        both_have_a_leaf_of(aborted)
        command("abort")
        step(original, False, 1)
        both_have_a_leaf_of(original)

        command("rotate", "--to", first.save(tmp_path / "first"))
        step(first.certificate, True, 2)
        step(first.certificate, False, 1)

        command("rotate", "--to", second.save(tmp_path / "second"))
        step(first.certificate, False, 2)
        step(second.certificate, False, 2)
        step(second.certificate, False, 1)
        wait_for(lambda: all(agent.roots() == [second.path[-1]] for agent in agents), "both to drop the old root")
        both_have_a_leaf_of(second.certificate)
    assert traffic.failures == []
    assert traffic.successes > 100


def test_ten_replicas_started_together_end_with_one_root(site, proxy):
    # Their creations are held back and let go together, so that they really race.
    proxy.hang(method="POST", path="/secrets$")
    with ExitStack() as stack:
        replicas = [stack.enter_context(site.replica(proxy=proxy, wait=False)) for _ in range(10)]
        wait_for(lambda: all(replica.get("/healthz")[0] == 200 for replica in replicas), "ten replicas", timeout=180)
        wait_for(lambda: proxy.count("POST", "/secrets$") >= 10, "ten attempts to create the state", timeout=120)
        proxy.heal()
        for replica in replicas:
            replica.wait_ready()
        token, bundle = site.token("web"), certificates_pem(site.state().newest.config.bundle)
        assert {replica.sign(token, roots=bundle)[-1].encode() for replica in replicas} == {bundle}
    assert len(site.state().rotation.keys) == 1
    assert not {"labels", "ownerReferences", "annotations"} & site.secret()["metadata"].keys()


@pytest.mark.parametrize("fault", ["refused", "cut before", "cut after"])
def test_each_write_of_a_rotation_can_fail_and_nothing_is_lost(site, proxy, fault):
    def fail_next(method):
        where = {"method": method, "path": "/secrets", "times": 1}
        return proxy.fail(500, **where) if fault == "refused" else proxy.cut(applied=fault == "cut after", **where)

    creation = fail_next("POST")
    with site.replica(proxy=proxy) as ca:
        assert creation.hits == 1
        before, token = site.state(), site.token("web")
        ca.process.stop()
        fail_next("PATCH")
        assert ca.run("root", "rotate", "--yes", check=False).returncode == 1
        assert (site.state().target != before.target) == (fault == "cut after")
        if fault != "cut after":
            ca.run("root", "rotate", "--yes")
        planning = fail_next("PATCH")
        ca.start().process.wait_until(lambda: ca.metric("citadel_epoch") == 2, "the next epoch")
        after = site.state()
        assert (planning.hits, len(after.rotation.epochs)) == (1, 2)
        assert before.rotation.keys.items() < after.rotation.keys.items()
        reply = ca.sign(token, roots=certificates_pem(before.newest.config.bundle))
        assert leaf_of(reply).issuer == after.target.authority.signer.subject


def test_istiods_own_root_is_adopted_and_held_and_a_deleted_state_is_written_back(site):
    stale = make_ca("istiod", key=rsa_key(), life=YEAR)
    renewed = make_ca("istiod", key=rsa_key())
    files = {"ca-cert.pem": pem(renewed.certificate), "ca-key.pem": private_pem(renewed.key)}
    site.put_secret(
        "istio-ca-secret", files | {"root-cert.pem": pem(stale.certificate), "key.pem": b""}, "istio.io/ca-root"
    )
    site.publish(renewed.certificate)
    with site.replica() as ca:
        assert ca.bundle() == pem(renewed.certificate)
        assert site.state().newest.held
        ca.run("root", "release", "--yes")
        before = site.state()
        wait_for(lambda: ca.metric("citadel_state_generation") >= before.generation, "the replica to see it")
        site.cluster.request("DELETE", f"{site.secrets}/state")
        after = wait_for(site.state, "the state to come back")
        assert (after.id, after.rotation.keys, after.newest.held) == (before.id, before.rotation.keys, True)


def test_a_mesh_seen_in_any_namespace_gets_no_new_root_but_adopts_cacerts_when_they_come(site):
    signer = make_ca("signer", make_ca("root"))
    site.publish(signer.path[-1], namespace=site.cluster.create_namespace())
    with site.replica(wait=False) as ca:
        says(ca, "shows that a mesh exists")
        site.put_secret("cacerts", make_ca("another").files())
        says(ca, "does not hold 'CN=another")
        assert site.secret() is None
        site.put_secret("cacerts", signer.files())
        ca.wait_ready()
        assert site.state().target.authority.signer == signer.certificate


def test_not_being_allowed_to_look_is_never_taken_for_no_mesh(site, proxy):
    proxy.fail(403, path="configmaps")
    with site.replica(proxy=proxy, wait=False) as ca:
        says(ca, "403")
        assert site.secret() is None


def test_a_damaged_secret_is_left_alone(site):
    site.put_secret("state", {"state.json": b'{"format": 1'})
    version = site.secret()["metadata"]["resourceVersion"]
    with site.replica("--new-root", wait=False) as ca:
        says(ca, "is not a whole trust state")
    assert site.secret()["metadata"]["resourceVersion"] == version


def test_cacerts_in_a_secret_are_followed_and_an_export_goes_to_one(site):
    root = make_ca("root")
    first, second = make_ca("first", root), make_ca("second", root)

    def as_cert_manager(signer):
        return {"tls.crt": pem(signer.certificate), "tls.key": private_pem(signer.key), "ca.crt": pem(root.certificate)}

    site.put_secret("issued", as_cert_manager(first))
    with site.replica("--cacerts", f"secret://{site.namespace}/issued") as ca:
        site.put_secret("issued", as_cert_manager(second))
        wait_for(lambda: site.state().newest.config.authority.signer == second.certificate, "the second signer")
        ca.run("root", "export", "--to", f"secret://{site.namespace}/cacerts", "--yes")
    exported = site.cluster.get(f"{site.secrets}/cacerts")["data"]
    assert {name: base64.b64decode(data) for name, data in exported.items()} == second.files()
