"""`--publish` against a real API server."""

import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from tests.testbed.authorities import make_ca, openssl_accepts, pem
from tests.testbed.mesh import Mesh, certificates
from tests.testbed.process import citadel, wait_for

QUICK = {"DEFAULT_WORKLOAD_CERT_TTL": "2s", "CITADEL_ROTATION_MARGIN": "1s"}


@pytest.fixture
def mesh(cluster, tmp_path):
    return Mesh(cluster, tmp_path)


@pytest.fixture(scope="module")
def steady(cluster, tmp_path_factory):
    """One CA for the tests that leave its roots alone."""
    mesh = Mesh(cluster, tmp_path_factory.mktemp("steady"))
    with mesh.ca("--istiod-hosts", "Istiod.example.org,192.0.2.7") as ca:
        yield mesh, ca, certificates(ca.bundle())


def served_namespace(mesh):
    namespace = mesh.add_namespace()
    wait_for(lambda: mesh.roots(namespace) and mesh.crl(namespace) is not None, "the new namespace's ConfigMaps")
    return namespace


def istiod_names(mesh):
    leaf = certificates(mesh.istiod_tls()["tls.crt"])[0]
    return {str(name.value) for name in leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value}


def warned(ca, text):
    return any(text in warning for warning in ca.status()["warnings"])


def test_a_new_namespace_gets_stamped_roots_and_an_empty_crl_as_from_istiod(steady):
    mesh, ca, roots = steady
    namespace = served_namespace(mesh)
    metadata = mesh.cluster.get(mesh.path(namespace))["metadata"]
    assert (mesh.roots(namespace), mesh.crl(namespace), mesh.roots(mesh.system)) == (roots, b"", roots)
    assert metadata["labels"] == {"istio.io/config": "true"}
    assert metadata["annotations"]["citadel/state"] == ca.status()["id"]


def test_namespaces_outside_the_selector_and_those_that_istiod_skips_get_nothing(steady):
    mesh, _, _ = steady
    outside = mesh.cluster.create_namespace()
    mesh.cluster.request("PATCH", "/api/v1/namespaces/kube-public", {"metadata": {"labels": {"mesh": mesh.name}}})
    served_namespace(mesh)
    assert (mesh.roots(outside), mesh.roots("kube-public")) == (None, None)


def test_istiod_tls_lasts_30_days_and_follows_the_revisions(steady):
    mesh, _, roots = steady
    mesh.add_revision("canary")
    wait_for(lambda: f"istiod-canary.{mesh.system}.svc" in istiod_names(mesh), "the revision's name")
    services = {f"{name}.{mesh.system}.svc" for name in ("istiod", "istiod-canary", "istiod-remote", "istio-pilot")}
    assert istiod_names(mesh) == {*services, "istiod.example.org", "192.0.2.7"}
    files = mesh.istiod_tls()
    assert certificates(files["ca.crt"]) == roots
    assert openssl_accepts(files["tls.crt"], files["ca.crt"])
    left = certificates(files["tls.crt"])[0].not_valid_after_utc - datetime.now(UTC)
    assert timedelta(days=29) < left <= timedelta(days=30)


def test_deleted_and_damaged_objects_are_mended_and_other_keys_are_kept(steady):
    mesh, _, roots = steady
    deleted, damaged = served_namespace(mesh), served_namespace(mesh)
    mesh.cluster.request("DELETE", mesh.path(deleted))
    mesh.cluster.request("DELETE", mesh.istiod_tls_path)
    mesh.cluster.request("PATCH", mesh.path(damaged), {"data": {"root-cert.pem": "", "theirs": "kept"}})
    wait_for(lambda: mesh.roots(deleted) == mesh.roots(damaged) == roots and mesh.istiod_tls(), "the repairs")
    assert mesh.cluster.get(mesh.path(damaged))["data"]["theirs"] == "kept"


def test_the_same_roots_as_istiod_wrote_them_are_stamped_but_keep_their_bytes(steady):
    mesh, _, roots = steady
    namespace, theirs = mesh.cluster.create_namespace(), f"subject=O=cluster.local\n{pem(*roots).decode()}\n"
    body = {"metadata": {"name": mesh.roots_name}, "data": {"root-cert.pem": theirs}}
    mesh.cluster.request("POST", f"/api/v1/namespaces/{namespace}/configmaps", body)
    mesh.cluster.request("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": {"mesh": mesh.name}}})
    wait_for(lambda: "annotations" in mesh.cluster.get(mesh.path(namespace))["metadata"], "the stamp")
    assert mesh.cluster.get(mesh.path(namespace))["data"]["root-cert.pem"] == theirs


def test_a_competing_writer_is_reported_and_not_fought(steady):
    mesh, ca, roots = steady
    namespace, theirs = served_namespace(mesh), make_ca("Another control plane").certificate
    overwrites = 0

    def competitor_has_won():
        nonlocal overwrites
        if mesh.roots(namespace) != [theirs]:
            overwrites += 1
            mesh.set_roots(namespace, pem(theirs))
        return ca.metric("citadel_publish_conflicts") == 1

    wait_for(competitor_has_won, "Citadel to give way")
    wait_for(lambda: warned(ca, f"{namespace}/{mesh.roots_name} keeps being changed by another writer"), "the report")
    served_namespace(mesh)
    assert (overwrites, mesh.roots(namespace), ca.get("/ready")[0]) == (3, [theirs], 200)

    mesh.cluster.request("DELETE", mesh.path(namespace))
    wait_for(lambda: mesh.roots(namespace) == roots and not ca.status()["warnings"], "the advice to work")


def test_an_object_from_a_later_generation_never_goes_back(steady):
    mesh, ca, _ = steady
    namespace, later = served_namespace(mesh), make_ca("A later root").certificate
    mesh.set_roots(namespace, pem(later), metadata={"annotations": {"citadel/generation": "1000000"}})
    wait_for(lambda: ca.metric("citadel_publish_conflicts") == 1, "the object to be noticed")
    assert mesh.roots(namespace) == [later]
    mesh.cluster.request("DELETE", f"/api/v1/namespaces/{namespace}")
    wait_for(lambda: ca.metric("citadel_publish_pending_objects") == 0, "a terminating namespace to be left out")


def test_the_old_root_stays_until_every_object_shows_the_new_one(mesh):
    with mesh.ca(env=QUICK) as ca:
        healthy, frozen = served_namespace(mesh), served_namespace(mesh)
        (old,) = mesh.roots(healthy)
        mesh.cluster.request("PATCH", mesh.path(frozen), {"immutable": True})
        ca.run("root", "rotate", "--yes")
        wait_for(lambda: len(mesh.roots(healthy)) == 2, "both roots")
        wait_for(lambda: openssl_accepts(mesh.istiod_tls()["tls.crt"], pem(*{*mesh.roots(healthy)} - {old})), "istiod")
        assert openssl_accepts(mesh.istiod_tls()["tls.crt"], pem(old))

        status = wait_for(lambda: (status := ca.status())["warnings"] and status, "the obstacle to be named")
        gone = datetime.fromisoformat(status["epochs"][0]["horizon"]) + timedelta(seconds=3)
        wait_for(lambda: datetime.now(UTC) > gone, "the old root's last leaf and the margin to pass")
        (blocker,) = ca.status()["waiting_for"]
        assert (blocker["obstacle"], frozen in blocker["text"]) == ("publication", True)
        assert old in mesh.roots(healthy)
        assert ca.metric("citadel_publish_writes_total", result="failed") > 0

        mesh.cluster.request("DELETE", mesh.path(frozen))
        wait_for(lambda: old not in mesh.roots(healthy) + (mesh.roots(frozen) or [old]), "the old root to leave")
        wait_for(lambda: certificates(mesh.istiod_tls()["ca.crt"]) == mesh.roots(healthy), "istiod's roots")
        # A pilot-agent that started before the rotation checks istiod against the old root alone.
        wait_for(lambda: ca.metric("citadel_live_epochs") == 1, "the rotation to end")
        wait_for(lambda: openssl_accepts(mesh.istiod_tls()["tls.crt"], pem(old)), "the bridge to the old root")


def test_a_renewed_root_reaches_the_bundle_and_the_tls_port_without_a_restart(mesh):
    with mesh.ca(env=QUICK) as ca:
        (old,) = mesh.roots(mesh.system)

        def own_certificate(root):
            context = ssl.create_default_context(cadata=pem(root).decode())
            context.set_alpn_protocols(["h2"])
            host, port = ca.address.split(":")
            with context.wrap_socket(socket.create_connection((host, port), 10), server_hostname="localhost") as tls:
                return tls.getpeercert(binary_form=True)

        before = own_certificate(old)
        ca.run("root", "rotate", "--same-key", "--yes")
        wait_for(lambda: old not in mesh.roots(mesh.system), "the renewed root")
        (renewed,) = mesh.roots(mesh.system)
        assert renewed.public_key() == old.public_key()
        wait_for(lambda: own_certificate(renewed) != before, "the CA's own certificate")
        wait_for(lambda: certificates(mesh.istiod_tls()["ca.crt"]) == [renewed], "istiod's roots")


def test_istiod_gets_a_new_certificate_whenever_its_roots_change(mesh, tmp_path):
    """istiod watches only tls.crt and tls.key."""
    extra, partners = tmp_path / "extra.pem", [make_ca(name).certificate for name in ("One", "Two")]
    extra.write_bytes(pem(*partners))
    with mesh.ca("--extra-roots", extra):
        before = wait_for(lambda: len(certificates((files := mesh.istiod_tls())["ca.crt"])) == 3 and files, "all roots")
        extra.write_bytes(pem(partners[0]))
        after = wait_for(lambda: len(certificates((files := mesh.istiod_tls())["ca.crt"])) == 2 and files, "one to go")
    assert after["tls.crt"] != before["tls.crt"]


def test_after_an_emergency_no_write_begins_with_the_dropped_root(mesh, proxy):
    namespaces = [mesh.add_namespace() for _ in range(8)]
    held = proxy.hang(method="POST", path="configmaps")
    with mesh.ca(kubeconfig=mesh.cluster.kubeconfig(proxy=proxy), wait=False) as ca:
        wait_for(lambda: held.hits, "the first writes")
        (dropped,) = certificates(ca.bundle())
        ca.run("root", "rotate", "--emergency", "--yes")
        generation = ca.status()["generation"]
        wait_for(lambda: ca.metric("citadel_state_generation") >= generation, "the replica to hear of it")
        proxy.heal()
        ca.wait_ready()
        assert dropped not in certificates(mesh.istiod_tls()["ca.crt"])
        wait_for(lambda: all(mesh.roots(each) not in (None, [dropped]) for each in namespaces), "the new root")
    # Only a write that had already left can need mending.
    assert proxy.count("PATCH", "istiod-tls") == 0
    assert proxy.count("PATCH", mesh.roots_name) <= held.hits


def test_a_crl_config_map_that_proxies_do_not_mount_is_warned_of(steady):
    mesh, ca, _ = steady
    (warning,) = (line for line in ca.events() if line.get("crl_configmap") == mesh.crl_name)
    assert (warning["level"], "mount only the ConfigMap istio-ca-crl" in warning["event"]) == ("warning", True)


def test_a_rising_horizon_and_a_change_of_leader_rewrite_nothing(mesh):
    def versions():
        paths = (mesh.path(mesh.system), mesh.istiod_tls_path)
        return [mesh.cluster.get(path)["metadata"]["resourceVersion"] for path in paths]

    with mesh.ca(env=QUICK) as first, mesh.ca(env=QUICK) as second:
        before, generation = versions(), first.metric("citadel_state_generation")
        wait_for(lambda: first.metric("citadel_state_generation") > generation + 1, "the horizon to move")
        assert [ca.metric("citadel_publish_leader") for ca in (first, second)] == [1, 0]
        assert first.process.stop() == 0
        served_namespace(mesh)
        assert versions() == before


def test_crls_are_published_when_whole_and_withdrawn_by_an_empty_file(mesh, tmp_path):
    root = make_ca("Root")
    first, second = make_ca("First", root), make_ca("Second", root)
    folder, whole = tmp_path / "cacerts", root.crl() + first.crl()
    first.save(folder, **{"ca-crl.pem": whole})
    with mesh.ca("--cacerts", folder) as ca:
        namespace = served_namespace(mesh)
        assert mesh.crl(namespace) == whole

        second.save(folder, **{"ca-crl.pem": root.crl()})
        wait_for(
            lambda: ca.metric("citadel_input_rejected", input="cacerts") == 1, "the rejected input to show in metrics"
        )
        wait_for(lambda: warned(ca, "Second"), "the rejected input to show in status")
        assert mesh.crl(namespace) == whole

        second.save(folder, **{"ca-crl.pem": b""})
        wait_for(lambda: mesh.crl(namespace) == b"", "the CRL to be withdrawn")
        wait_for(lambda: certificates(mesh.istiod_tls()["tls.crt"])[1:] == [second.certificate], "the new signer")


def test_a_ca_that_cannot_publish_says_why_and_does_not_keep_its_corrected_successor_unready(mesh):
    """A rollout ends the old pod only once the new one is ready, and that needs the Lease."""
    with mesh.ca("--namespace-selector", "not a selector!", wait=False) as mistaken:
        mistaken.process.wait_until(lambda: "400 to GET /api/v1/namespaces" in mistaken.get("/ready")[1], "the reason")
        assert (mistaken.get("/ready")[0], mesh.istiod_tls()) == (503, None)
        with mesh.ca() as corrected:
            assert [ca.metric("citadel_publish_leader") for ca in (mistaken, corrected)] == [0, 1]


def test_a_ca_without_a_state_leaves_the_lease_to_others(mesh):
    with mesh.ca("--cacerts", "no-such-folder", wait=False) as ca:
        ca.process.wait_until(lambda: "no-such-folder" in ca.get("/ready")[1], "the reason")
        assert (
            mesh.cluster.request("GET", f"/apis/coordination.k8s.io/v1/namespaces/{mesh.system}/leases")["items"] == []
        )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "pass --kubeconfig FILE or --in-cluster"),
        (["--istiod-hosts", "istiod:15012"], "give it with no port"),
        (["--crl-configmap", "a/b"], "write it like istio-ca-crl"),
    ],
)
def test_publishing_flags_that_cannot_work_are_refused(tmp_path, flags, advice):
    result = citadel("serve", "--state", tmp_path, "--monitoring", "127.0.0.1:0", "--publish", *flags, check=False)
    assert (result.returncode, advice in result.stderr) == (1, True)
