"""The strict verdict refuses new input, and leaves a stored state to sign as it did."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from cryptography import x509

from citadel.diagnose.ca_files import examine
from citadel.errors import CitadelError
from citadel.pki.material import read_material
from citadel.publish.istiod import chain_in, hosts_of, istiod_files
from citadel.report import status
from citadel.trust.revocation.supplied import crl_problems, crls_in_force
from citadel.trust.state import Access, Epoch, JoinKey, Rotation, SigningConfig, State, Target
from tests.pki.specimens import Specimen
from tests.pki.traits import TRAITS, hierarchy_with
from tests.testbed.authorities import openssl_accepts, pem
from tests.testbed.builders import with_fields
from tests.testbed.ca import Ca, leaf_of
from tests.trust.world import DAY, HOUR, MINUTE, Mount

SIGNER, ROOT = 0, 1


@pytest.fixture
def world(make_world):
    world = make_world()
    world.now = datetime.now(UTC).replace(microsecond=0)
    return world


def warnings(world):
    return " ".join(status.warnings(world.state, world.now))


def store_unjudged(world, files, extra_roots=()):
    """A stored state whose files would be refused today."""
    material = read_material(files, "cluster.local", world.now)
    authority = material.authority
    epoch = Epoch(1, SigningConfig(authority, extra_roots=extra_roots), world.now, world.now)
    rotation = Rotation(Target(authority), (epoch,), {authority.key_id: material.key})
    state = State("id", 1, world.policy, world.now, rotation, Access(JoinKey(bytes(32))))
    seen = (material.digest, authority.digest)
    world.state = with_fields(state, extra_roots=extra_roots, supplied=material.crls or (), applied_digests=seen)
    return authority


def certificate(specimen):
    return x509.load_pem_x509_certificate(specimen.pem())


def openssl_links(one, other):
    return all(openssl_accepts(pem(a.leaf, *a.chain), pem(*b.bundle)) for a, b in ((one, other), (other, one)))


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("trait", ["curve spelled out", "key typed as RSA-PSS", "directory permitted, critical"])
def test_a_stored_state_with_refused_files_signs_warns_and_can_be_left(world, trait, depth):
    files = hierarchy_with((trait, SIGNER), depth=depth).files()
    authority = store_unjudged(world, files)
    replica = world.start(cacerts=Mount(files))
    assert world.issue().leaf.issuer == authority.signer.subject
    assert not replica.inputs.rejected()["cacerts"]
    assert "have it reissued" in warnings(world)
    root = world.rotate()
    for _ in range(8):
        world.wait(DAY / 2)
    assert world.shape() == (root, False, {root})
    assert "have it reissued" not in warnings(world)


def test_the_same_files_are_refused_wherever_they_are_new(world):
    flawed, mount = hierarchy_with(("SHA224", SIGNER)), Mount(world.ca("first").files())
    assert "SHA-224" in world.start(cacerts=Mount(flawed.files())).problem
    world.start(at=0, cacerts=mount)
    wanted, mount.files = world.state.target, flawed.files()
    world.settle()
    assert "--cacerts is refused: ca-cert.pem: 'CN=signer,O=Example' is signed with SHA-224" in warnings(world)
    for emergency in (False, True):
        with pytest.raises(CitadelError, match="SHA-224"):
            world.rotate(flawed, emergency=emergency)
    assert world.state.target == wanted


def test_a_stored_root_that_is_still_mounted_commented_out_stays_until_its_block_is_deleted(world):
    own, other = world.ca("own"), world.ca("other").certificate
    store_unjudged(world, own.files() | {"root-cert.pem": pem(own.certificate, other)})
    world.start(cacerts=Mount(own.files() | {"root-cert.pem": pem(own.certificate) + b"#" + pem(other)}))
    assert world.issue().bundle == (own.certificate, other)
    assert "it is commented out" in warnings(world)


@pytest.mark.parametrize("unidentified", ["old", "new"])
def test_a_rotation_between_roots_of_one_subject_needs_authority_key_identifiers(world, unidentified):
    flawed, sound = hierarchy_with(("no authority key identifier", SIGNER)), hierarchy_with()
    old, new = (flawed, sound) if unidentified == "old" else (sound, flawed)
    world.start(cacerts=Mount(old.files()))
    with pytest.raises(CitadelError, match=r"same subject, 'CN=root,O=Example'.* has no authority key identifier"):
        world.rotate(new)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_with_key_identifiers_such_a_rotation_goes_ahead(world, depth):
    world.start(cacerts=Mount(hierarchy_with(depth=depth).files()))
    before, root = world.issue(), world.rotate(hierarchy_with(depth=depth))
    world.sync()
    assert root in world.issue().bundle
    assert openssl_links(before, world.issue())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trait", "cause"), [("plain", "no authority key identifier"), ("curve spelled out", "curve is spelled out")]
)
def test_an_extra_root_that_proxies_would_misread_is_refused(world, tmp_path, trait, cause):
    mount, path = Mount(hierarchy_with(("no authority key identifier", SIGNER)).files()), tmp_path / "extra.pem"
    path.write_bytes(refused := hierarchy_with((trait, SIGNER), depth=1).files()["root-cert.pem"])
    assert cause in world.start(cacerts=mount, extra_roots=path).problem
    path.write_bytes(b"")
    replica = world.start(at=0, cacerts=mount, extra_roots=path)
    path.write_bytes(refused)
    world.settle()
    assert (world.state.inputs.extra_roots, replica.inputs.rejected()["extra-roots"]) == ((), True)


def test_a_copy_of_the_root_in_use_must_accept_the_new_signer_too(world):
    hierarchy = hierarchy_with(("directory permitted", ROOT))
    world.start(cacerts=Mount(hierarchy.files()))
    hierarchy.cas[ROOT].extensions.clear()
    TRAITS["another organization"](hierarchy.cas[SIGNER], hierarchy)
    with pytest.raises(CitadelError, match="forbid the name 'CN=CA 0,O=Other'"):
        world.rotate(hierarchy)


@pytest.mark.slow
@pytest.mark.parametrize(("trait", "crossed"), [("plain", True), ("version 1", True), ("directory permitted", False)])
def test_a_cross_certificate_is_made_only_if_the_old_root_allows_it(world, trait, crossed):
    world.start(cacerts=Mount(hierarchy_with((trait, SIGNER), depth=1).files()))
    before, root = world.issue(), world.rotate()
    world.sync()
    assert (world.shape()[1], root in world.shape()[2]) == (crossed, True)
    assert openssl_links(before, world.issue())


@pytest.mark.parametrize(
    ("trait", "cause"),
    [("SHA224", "SHA-224"), ("SHA1", "SHA-1"), ("explicit policy after 0", "explicit policy"), ("plain", None)],
)
def test_a_supplied_cross_certificate_gets_the_same_verdict(world, trait, cause):
    old, new = hierarchy_with(label="old "), hierarchy_with(label="new ")
    cross = Specimen(subject=new.cas[ROOT].subject, key=new.cas[ROOT].key, parent=old.cas[ROOT])
    TRAITS[trait](cross, new)
    world.start(cacerts=Mount(old.files()))
    if cause:
        with pytest.raises(CitadelError, match=f"--cross-cert .*{cause}"):
            world.rotate(new, cross=certificate(cross))
    else:
        world.rotate(new, cross=certificate(cross))
    assert (world.state.target.cross is None) == bool(cause)


@pytest.mark.slow
def test_a_version_1_root_can_be_renewed(world):
    world.start(cacerts=Mount(hierarchy_with(("version 1", SIGNER), depth=1).files()))
    first = world.shape()[0]
    world.now += 330 * DAY
    for _ in range(3):
        world.start(at=0)
        world.wait(HOUR)
    assert world.shape()[0].not_valid_after_utc > first.not_valid_after_utc
    holder = world.issue()
    assert openssl_accepts(pem(holder.leaf), pem(*holder.bundle), world.now)


def test_crls_are_withheld_until_they_cover_the_extra_roots(world, tmp_path):
    own, partner, path = world.ca("own"), world.ca("partner"), tmp_path / "extra.pem"
    path.write_bytes(pem(partner.certificate))
    mount = Mount(own.files() | {"ca-crl.pem": own.crl()})
    world.start(cacerts=mount, extra_roots=path)
    assert crls_in_force(world.state) == ()
    assert "withheld: add a CRL signed by 'CN=partner,O=Example'" in warnings(world)
    mount.files["ca-crl.pem"] += partner.crl()
    world.settle()
    assert (len(crls_in_force(world.state)), crl_problems(world.state, world.now)) == (2, [])
    assert "also needs one from each intermediate under 'CN=partner,O=Example'" in warnings(world)


def test_published_crls_are_not_lost_to_an_extra_root_which_waits_for_its_own(world, tmp_path):
    own, partner, path = world.ca("own"), world.ca("partner"), tmp_path / "extra.pem"
    path.write_bytes(b"")
    mount = Mount(own.files() | {"ca-crl.pem": own.crl()})
    replica = world.start(cacerts=mount, extra_roots=path)
    path.write_bytes(pem(partner.certificate))
    world.settle()
    assert (world.state.inputs.extra_roots, len(crls_in_force(world.state))) == ((), 1)
    mount.files["ca-crl.pem"] += partner.crl()
    world.settle()
    world.sync()
    assert (world.state.inputs.extra_roots, replica.inputs.rejected()["extra-roots"]) == ((partner.certificate,), False)


@pytest.mark.parametrize(("trait", "cause"), [("delta CRL", "is a delta CRL"), ("CRL expired", "expired")])
def test_published_crls_are_not_lost_to_one_that_envoy_cannot_use(world, trait, cause):
    hierarchy = hierarchy_with(("CRLs", SIGNER))
    mount = Mount(hierarchy.files())
    world.start(cacerts=mount)
    published = crls_in_force(world.state)
    TRAITS[trait](hierarchy.cas[SIGNER], hierarchy)
    mount.files["ca-crl.pem"] = hierarchy.files()["ca-crl.pem"]
    world.settle()
    assert (len(published), crls_in_force(world.state)) == (2, published)
    assert cause in warnings(world)


def test_crls_that_were_published_beside_an_uncovered_extra_root_stay_with_a_warning(world):
    own, partner = world.ca("own"), world.ca("partner")
    store_unjudged(world, own.files() | {"ca-crl.pem": own.crl()}, (partner.certificate,))
    assert len(crls_in_force(world.state)) == 1
    assert "refuse some peers: add a CRL signed by 'CN=partner,O=Example'" in warnings(world)


def test_published_crls_keep_out_a_namesake_whose_crl_envoy_would_mistake(world):
    root = world.ca("root")
    old, new = world.ca("issuing", root), world.ca("issuing", root)
    world.start(cacerts=Mount(old.files() | {"ca-crl.pem": root.crl() + old.crl()}))
    with pytest.raises(CitadelError, match="no key identifier tells apart"):
        world.rotate(new, **{"ca-crl.pem": root.crl() + new.crl()})
    world.rotate(new, emergency=True, **{"ca-crl.pem": root.crl() + new.crl() + old.crl()})
    assert crls_in_force(world.state) == ()
    assert "no key identifier tells apart" in warnings(world)


@pytest.mark.parametrize(("wait", "published"), [(DAY, 1), (31 * DAY, 0)])
def test_a_withheld_crl_is_published_later_only_if_it_has_not_expired(world, tmp_path, wait, published):
    own, path = world.ca("own"), tmp_path / "extra.pem"
    path.write_bytes(pem(world.ca("partner").certificate))
    world.start(cacerts=Mount(own.files() | {"ca-crl.pem": own.crl()}), extra_roots=path)
    world.now += wait
    path.write_bytes(b"")
    world.start(at=0, extra_roots=path)
    assert (world.state.inputs.extra_roots, len(crls_in_force(world.state))) == ((), published)


def test_one_published_crl_can_be_refreshed_after_another_has_expired(world):
    signer = world.ca("signer", root := world.ca("root"))
    mount = Mount(signer.files() | {"ca-crl.pem": root.crl() + signer.crl()})
    world.start(cacerts=mount)
    world.wait(31 * DAY)
    mount.files["ca-crl.pem"] = signer.crl(now=world.now)
    world.settle()
    assert [crl.next_update_utc > world.now for crl in crls_in_force(world.state)] == [True, False]


@pytest.mark.parametrize("kept_in", ["root-cert.pem", "--extra-roots"])
def test_a_faulty_root_that_is_already_trusted_blocks_neither_a_first_start_nor_an_emergency(world, tmp_path, kept_in):
    root, path = world.ca("root"), tmp_path / "extra.pem"
    partner = hierarchy_with(("directory permitted, critical", SIGNER), depth=1).files()["root-cert.pem"]
    roots = {"root-cert.pem": pem(root.certificate) + partner * (kept_in == "root-cert.pem")}
    path.write_bytes(partner * (kept_in == "--extra-roots"))
    origin = {"cacerts": Mount(world.ca("first", root).files() | roots), "extra_roots": path}
    assert "which Go refuses" in world.start(**origin).problem
    world.published = {"istio-ca-root-cert": pem(root.certificate) + partner}
    world.start(at=0, **origin)
    assert len(world.issue().bundle) == 2
    second = world.ca("second", root)
    material = read_material(second.files() | roots, "cluster.local", world.now)
    assert examine(material, world.policy, world.state, world.now).after.target.authority == material.authority
    world.rotate(second, emergency=True, **roots)
    assert (world.shape()[0], len(world.shape()[2])) == (second.certificate, 2)
    assert "which Go refuses" in warnings(world)


def test_a_signer_among_the_roots_is_refused_or_if_already_published_keeps_crls_withheld(world, tmp_path):
    signer = world.ca("signer", middle := world.ca("middle", root := world.ca("root")))
    (path := tmp_path / "extra.pem").write_bytes(pem(signer.certificate))
    mount = Mount(signer.files() | {"ca-crl.pem": root.crl() + middle.crl() + signer.crl()})
    assert (
        "--extra-roots: 'CN=signer,O=Example' is an intermediate"
        in world.start(cacerts=mount, extra_roots=path).problem
    )
    world.published = {"istio-ca-root-cert": pem(root.certificate, signer.certificate)}
    world.start(at=0, cacerts=mount, extra_roots=path)
    assert crls_in_force(world.state) == ()
    assert "withheld: 'CN=signer,O=Example' is an intermediate" in warnings(world)


def test_a_crl_may_revoke_a_supplied_cross_certificate_only_after_the_rotation(world):
    old, new = world.ca("old", old_root := world.ca("old root")), world.ca("new", new_root := world.ca("new root"))
    cross = world.ca("new root", old_root, key=new_root.key).certificate
    crls = {"ca-crl.pem": old.crl() + old_root.crl(cross) + new.crl() + new_root.crl()}
    world.start(cacerts=Mount(old.files()))
    with pytest.raises(CitadelError, match="revokes the certificate at --cross-cert"):
        world.rotate(new, cross=cross, **crls)
    world.rotate(new, cross=cross)
    world.sync()
    with pytest.raises(CitadelError, match="revokes the cross-certificate"):
        world.rotate(new, **crls)
    world.change(
        lambda state, _: with_fields(state, epochs=tuple(replace(each, held=False) for each in state.rotation.epochs))
    )
    for _ in range(8):
        world.wait(DAY / 2)
    world.rotate(new, **crls)
    assert len(crls_in_force(world.state)) == 4


def test_an_emergency_withholds_a_crl_until_it_has_begun(world):
    root = world.ca("root")
    stolen, new = world.ca("stolen", root), world.ca("new", root)
    world.start(cacerts=Mount(stolen.files() | {"ca-crl.pem": root.crl() + stolen.crl()}))
    early = new.crl(now=world.now + HOUR + 2 * MINUTE)
    world.rotate(new, emergency=True, **{"ca-crl.pem": root.crl(stolen.certificate) + early})
    assert (world.shape()[0], crls_in_force(world.state)) == (new.certificate, ())
    assert "withheld: the CRL of 'CN=new,O=Example' is not valid until" in warnings(world)
    world.wait(3 * MINUTE)
    assert len(crls_in_force(world.state)) == 2


def test_an_emergency_leaves_out_a_damaged_crl_file_and_an_extra_root_that_clashes(world, tmp_path):
    partner, path = world.ca("partner").certificate, tmp_path / "extra.pem"
    path.write_bytes(hierarchy_with(depth=1).files()["root-cert.pem"] + pem(partner))
    world.start(extra_roots=path)
    new = hierarchy_with(("no authority key identifier", SIGNER))
    root = world.rotate(new, emergency=True, **{"ca-crl.pem": b"<html>404</html>"})
    world.start(at=0, extra_roots=path)
    assert world.issue().bundle == (root, partner)
    assert "An extra root is dropped: two CAs" in " ".join(event.text for event in world.state.journal.timeline)


@pytest.mark.slow
def test_istiod_tls_leaves_out_the_names_that_constraints_forbid(world):
    world.start(cacerts=Mount(hierarchy_with(("DNS permitted", ROOT)).files()))
    hosts = ["istiod.corp.example", "istiod-remote.istio-system.svc"]
    files = istiod_files(world.state, hosts, [], world.now)
    assert hosts_of(chain_in(files)[0]) == {"istiod.corp.example"}
    assert openssl_accepts(files["tls.crt"].encode(), files["ca.crt"].encode())
    assert istiod_files(world.state, hosts, [files], world.now) == files


@pytest.mark.slow
def test_a_ca_under_name_constraints_serves_tls_and_tells_commands_its_needs(tmp_path):
    files = hierarchy_with(("DNS permitted", SIGNER)).save(tmp_path / "cacerts")
    flags = ["--cacerts", files, "--hostname", "ca.corp.example"]
    with Ca(tmp_path, *flags) as ca:
        assert leaf_of(ca.sign(ca.token())).issuer.rfc4514_string() == "CN=signer,O=Example"
        other = hierarchy_with(("CA's name excluded", ROOT), label="other ").save(tmp_path / "other")
        refusal = ca.run("root", "rotate", "--to", other, "--yes", check=False)
        assert "forbid the host name 'ca.corp.example'" in " ".join(refusal.stderr.split())
