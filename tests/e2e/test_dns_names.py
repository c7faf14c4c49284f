"""Names in leaves, through real commands. The first test is the example of docs/guides/dns-names.md."""

import os
import shutil
from pathlib import Path

import pytest
from cryptography import x509

from tests.testbed.authorities import make_ca, openssl_accepts
from tests.testbed.ca import Ca, leaf_of
from tests.testbed.guide import Reader, follow
from tests.testbed.postgres import Postgres
from tests.testbed.process import citadel, tool, wait_for


def dns_names(leaf):
    return leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value.get_values_for_type(x509.DNSName)


@pytest.fixture
def reader():
    # Not the shared server, as the guide changes who may log in.
    with Postgres() as database:
        path = os.pathsep.join([str(Path(tool("psql")).parent), os.environ["PATH"]])
        # The database's certificate is renewed about every two seconds.
        env = database.env | {"PATH": path, "SECRET_GRACE_PERIOD_RATIO": "0.95", "SECRET_TTL": "40s"}
        with Reader("guides/dns-names.md", env) as reader:
            yield reader


def test_postgresql_logs_a_workload_in_by_its_certificate_and_refuses_anothers(reader):
    def check(step, index=0):
        assert reader.run(step, index).split() == reader.blocks(step, "text")[0].split()

    def query(text):
        return follow(f'psql -Atc "{text}"', reader.folder, reader.env).strip()

    def served():
        return x509.load_pem_x509_certificate((files / "cert-chain.pem").read_bytes())

    # The guide's reader is the server's user. Root's files go to whoever owns their folder.
    files = Path(reader.env["PGDATA"], "mesh")
    files.mkdir()
    shutil.chown(files, files.parent.owner())

    (ca,) = reader.start("1. Start the CA with templates", "serving")
    check("2. Give the database a name and a certificate")
    reader.start("2. Give the database a name and a certificate", "renewed")
    wait_for((files / "key.pem").exists, "the database's files")
    (reader.folder / "db.token").unlink()
    first = served()
    reader.run("3. Have PostgreSQL ask for certificates")
    wait_for(lambda: query("SHOW ssl") == "on", "PostgreSQL to reload")
    del reader.env["SECRET_TTL"]
    reader.run("4. Get certificates for two workloads")
    check("4. Get certificates for two workloads", 1)
    check("5. Log in")
    other = "6. Try the other workload's certificate"
    assert reader.refused(other).endswith(reader.blocks(other, "text")[0])

    wait_for(lambda: served() != first, "a renewal")
    renewal = [line for line in ca.events("issued") if line["common_name"] == "data/postgres"][-1]
    assert renewal["method"] == "client-certificate"
    assert renewal["dns_names"] == dns_names(served()) == ["postgres.data.mesh.example", "db.example.com"]

    check("7. Take the name back")
    wait_for(lambda: dns_names(served()) == ["postgres.data.mesh.example"], "a renewal without the name")
    wait_for(lambda: "does not match host name" in try_login(reader), "PostgreSQL to show the new certificate")


def try_login(reader):
    return follow(f"{reader.blocks('5. Log in')[0].rstrip()} 2>&1 || true", reader.folder, reader.env)


@pytest.mark.parametrize(
    "flags",
    [
        ["--dns-name", "{account}-{namespace}.svc"],
        ["--dns-name", "{account}.{namespace}.svc", "--common-name", "{namespace}.{account}.svc"],
    ],
)
def test_templates_that_could_give_two_identities_one_name_are_refused_at_start(tmp_path, flags):
    result = citadel("serve", "--state", tmp_path / "state", *flags, check=False, timeout=30)
    assert result.returncode != 0
    assert "could give two identities one name" in result.stderr
    assert not (tmp_path / "state/state.json").exists()


def test_a_name_that_cannot_be_given_is_left_out_and_audited_and_the_certificate_still_works(tmp_path):
    constraint = x509.NameConstraints(None, [x509.DNSName("bank.svc")])
    files = make_ca("Mesh", make_ca("Corporate"), more=[constraint]).save(tmp_path / "files")
    flags = "--dns-name", "{account}.{namespace}.svc", "--common-name", "{namespace}/{account}"
    long = "a" * 60
    cases = {
        "istio-system/istiod": ([], {"istiod.istio-system.svc": "it is reserved"}),
        "shop/ca": ([], {"ca.shop.svc": "it is reserved"}),
        "bank/api": ([], {"api.bank.svc": "a name constraint forbids it"}),
        f"shop/{long}": ([f"{long}.shop.svc"], {f"shop/{long}": "it is too long for a common name"}),
    }
    with Ca(tmp_path, "--cacerts", files, "--hostname", "ca.shop.svc", *flags) as ca:
        for account, (names, left_out) in cases.items():
            reply = ca.sign(ca.token(account))
            leaf, line = leaf_of(reply), ca.events("issued")[-1]
            assert (dns_names(leaf), line["names_left_out"]) == (names, left_out)
            assert [part.value for part in leaf.subject] == ([] if account in left_out else [account])
            assert openssl_accepts("".join(reply[:-1]).encode(), reply[-1].encode())
        for name, cause in {"ca.shop.svc": "reserved", "db.bank.svc": "forbid", "db.shop.svc": "template"}.items():
            result = ca.run("token", "data/postgres", "--dns-name", name, check=False)
            assert (result.stdout, cause in result.stderr) == ("", True)
