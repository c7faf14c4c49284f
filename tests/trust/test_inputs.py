"""Changes to --cacerts, its CRLs and --extra-roots while replicas run."""

import re
from dataclasses import replace

import pytest

from citadel.errors import CitadelError
from citadel.pki.crl import crls_pem
from citadel.report import status
from citadel.trust.holds import mark_published
from citadel.trust.revocation.supplied import crls_in_force
from tests.testbed.authorities import pem
from tests.testbed.builders import with_fields
from tests.trust.world import DAY, HOUR, MINUTE, START, Mount


def warnings(world):
    return " ".join(status.warnings(world.state, world.now))


@pytest.fixture
def root(world):
    return world.ca("root")


@pytest.fixture
def first(world, root):
    return world.ca("first", root)


@pytest.fixture
def mount(world, first):
    mount = Mount(first.files())
    world.start(cacerts=mount)
    return mount


def with_crls(ca, *issuers, revoked=()):
    return ca.files() | {"ca-crl.pem": b"".join(issuer.crl(*revoked, now=START) for issuer in issuers)}


def issuers_in_force(world):
    return {crl.issuer.rfc4514_string().split(",")[0] for crl in crls_in_force(world.state)}


def test_files_under_another_root_start_a_safe_rotation(world, mount, first):
    second = world.intermediate("B")
    mount.files = second.files()
    world.settle()
    assert world.shape() == (first.certificate, False, {first.path[-1], second.path[-1]})


def test_a_replica_with_an_older_mount_undoes_nothing(world, mount, root, first):
    second = world.ca("second", root)
    mount.files = second.files()
    world.settle()
    world.start(cacerts=Mount(first.files()))
    world.settle()
    version = world.version
    world.settle()
    assert (world.shape()[0], world.version) == (second.certificate, version)
    assert "differ from the chosen signer" in warnings(world)


def test_saving_the_same_files_another_way_does_not_undo_a_rotation(world, mount):
    new = world.rotate()
    mount.files = {name: data.replace(b"\n", b"\r\n") for name, data in mount.files.items()}
    world.settle()
    assert world.state.target.authority.root == new


def test_files_copied_in_one_by_one_raise_no_alarm(world, mount, root):
    second = world.ca("second", root)
    for name, data in second.files().items():
        mount.files[name] = data
        world.sync()
        assert not world.replicas[0].inputs.rejected()["cacerts"]
    world.sync()
    assert world.shape()[0] == second.certificate


def test_a_bad_set_never_displaces_a_good_one_and_shows_until_it_is_mended(world, mount, root, first):
    mount.files["ca-key.pem"] = world.ca("other", root).files()["ca-key.pem"]
    world.settle()
    assert world.issue().leaf.issuer == first.certificate.subject
    assert "ca-key.pem is not the key of" in warnings(world)
    assert world.replicas[0].inputs.rejected() == {"cacerts": True, "extra-roots": False}
    assert world.start(at=0, cacerts=mount).unready() is None
    mount.files = first.files()
    world.settle()
    assert (warnings(world), world.replicas[0].inputs.rejected()["cacerts"]) == ("", False)


def test_files_from_the_future_are_taken_when_their_time_comes(world, mount, root, first):
    second = world.ca("second", root, start=START + 5 * HOUR)
    mount.files = second.files()
    world.settle()
    assert "not valid until 2030-01-01T05:00:00Z" in warnings(world)
    version = world.version
    world.wait(MINUTE)
    assert (world.shape()[0], world.version) == (first.certificate, version)
    world.wait(5 * HOUR)
    assert (world.shape()[0], warnings(world)) == (second.certificate, "")


def test_damage_on_reload_does_not_count_as_removing_a_root(world, mount, root):
    other = world.ca("other").certificate
    mount.files["root-cert.pem"] = pem(root.certificate, other)
    world.settle()
    mount.files["root-cert.pem"] = pem(root.certificate) + pem(other).replace(b"MI", b"M!", 1)
    world.settle()
    assert world.shape()[2] == {root.certificate, other}
    assert "root-cert.pem, block 2" in warnings(world)


def test_expiry_is_reported_for_each_certificate(world):
    long_lived, ending = world.ca("long"), world.ca("ending", life=3 * DAY)
    roots = pem(long_lived.certificate, ending.certificate)
    world.start(cacerts=Mount(world.ca("signer", ending).files() | {"root-cert.pem": roots}))
    assert warnings(world) == "'CN=ending,O=Example' expires at 2030-01-04T00:00:00Z"
    assert [role for role, _ in status.certificates(world.state)] == ["intermediate", "root", "root"]


def test_extra_roots_are_trusted_followed_and_never_lost_to_a_bad_file(world, tmp_path):
    other, path = world.ca("other cluster").certificate, tmp_path / "extra.pem"
    path.write_bytes(pem(other))
    replica = world.start(extra_roots=path)
    own = world.state.target.authority.root
    assert world.issue().bundle == (own, other)
    for bad in (pem(other)[:200], pem(world.ca("server", ca=False).certificate)):
        path.write_bytes(bad)
        world.settle()
        assert (world.issue().bundle, replica.inputs.rejected()["extra-roots"]) == ((own, other), True)
    path.write_bytes(b"")
    world.settle()
    assert world.issue().bundle == (own,)


def test_a_barred_key_does_not_return_as_an_extra_root(world, tmp_path):
    world.start()
    (tmp_path / "extra.pem").write_bytes(pem(world.state.target.authority.root))
    new = world.rotate(emergency=True)
    world.start(at=0, extra_roots=tmp_path / "extra.pem")
    assert world.issue().bundle == (new,)


def test_an_incomplete_crl_set_does_not_block_a_new_intermediate(world, mount, root):
    second = world.ca("second", root)
    mount.files = with_crls(second, root)
    world.settle()
    assert (world.shape()[0], crls_in_force(world.state)) == (second.certificate, ())
    assert re.search("ca-crl.pem is withheld: .*add a CRL signed by 'CN=second,O=Example'", warnings(world))


def test_while_a_crl_is_published_a_signer_that_it_does_not_cover_is_refused(world, mount, root, first):
    mount.files = with_crls(first, root, first)
    world.settle()
    mount.files = with_crls(world.ca("second", root), root)
    world.settle()
    assert (world.state.target.authority.signer, issuers_in_force(world)) == (
        first.certificate,
        {"CN=root", "CN=first"},
    )
    assert "add a CRL signed by 'CN=second,O=Example'" in warnings(world)
    with pytest.raises(CitadelError, match="a CRL is published"):
        world.rotate()


def test_a_new_signer_waits_until_proxies_can_have_its_crl_and_the_old_crl_stays(world, mount, root, first):
    world.policy = replace(world.policy, publishing=True)
    world.start(at=0, cacerts=mount)
    mount.files = with_crls(first, root, first)
    world.settle()
    second = world.ca("second", root)
    mount.files = with_crls(second, root, second)
    world.settle()
    assert (world.shape()[0], issuers_in_force(world)) == (first.certificate, {"CN=root", "CN=first", "CN=second"})
    assert [blocker.obstacle for blocker in status.blockers(world.state, world.now)] == ["crl"]
    world.change(lambda state, _: with_fields(state, publication_problem="namespace shop: forbidden"))
    world.wait(10 * MINUTE)
    assert world.shape()[0] == first.certificate
    world.change(lambda state, now: mark_published(state, 1, now, refusal="namespace kube-system: forbidden"))
    world.sync()
    assert "kube-system" in warnings(world)
    assert world.shape()[0] == second.certificate


def test_an_emptied_crl_file_withdraws_and_a_missing_one_does_not(world, mount, root, first):
    mount.files = with_crls(first, root, first)
    world.settle()
    published = crls_pem(crls_in_force(world.state))
    assert published == mount.files.pop("ca-crl.pem")
    world.settle()
    assert crls_pem(crls_in_force(world.state)) == published
    for contents in (b"", published, b""):
        mount.files["ca-crl.pem"] = contents
        world.settle()
        assert crls_pem(world.state.revocation.supplied) == contents


def test_a_revoked_intermediate_is_refused_and_an_expired_crl_is_reported(world, mount, root, first):
    second = world.ca("second", root)
    mount.files = with_crls(second, root, first, second, revoked=[second.certificate])
    world.settle()
    assert "revokes 'CN=second,O=Example'" in warnings(world)
    mount.files = with_crls(first, root, first)
    world.settle()
    world.wait(31 * DAY)
    assert "the CRL of 'CN=root,O=Example' expired at 2030-01-31" in warnings(world)


def test_a_crl_that_would_cut_off_live_leaves_takes_an_emergency(world, mount, root, first):
    second = world.ca("second", root)
    mount.files = with_crls(second, root, second, revoked=[first.certificate])
    world.settle()
    assert (world.shape()[0], world.state.revocation.supplied) == (first.certificate, ())
    assert "revokes 'CN=first,O=Example', whose leaves may be in use" in warnings(world)
    world.rotate(second, emergency=True, **mount.files)
    assert issuers_in_force(world) == {"CN=root", "CN=second"}


def test_refused_files_do_not_come_back_to_overrule_the_operator(world, mount, root):
    mount.files = world.ca("second", root, start=START + HOUR).files()
    world.settle()
    new = world.rotate(emergency=True)
    world.wait(2 * HOUR)
    assert world.state.target.authority.root == new


@pytest.mark.slow
def test_files_that_would_outgrow_the_secret_are_refused(world, mount, root, first):
    many = pem(root.certificate, *(world.ca(f"root {number}").certificate for number in range(500)))
    mount.files["root-cert.pem"] = many
    world.settle()
    assert (world.shape()[2], "would outgrow its limit" in warnings(world)) == ({root.certificate}, True)
