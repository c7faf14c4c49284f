"""Two replicas live under a corporate root through several intermediates, while Envoy makes handshakes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from cryptography import x509

from citadel.pki.paths import issued_by
from tests.testbed.agent import Agent
from tests.testbed.authorities import make_ca, pem
from tests.testbed.balancer import Balancer
from tests.testbed.envoy import MutualTls, Traffic
from tests.testbed.process import tool, wait_for
from tests.testbed.site import Site
from tests.testbed.vault import reviewing_token

LEAF_SECONDS = 8
SHORT, LONG = 2 * LEAF_SECONDS, 3600
SETTINGS = {"DEFAULT_WORKLOAD_CERT_TTL": f"{LEAF_SECONDS}s", "CITADEL_ROTATION_MARGIN": "1s"}


class ByVault:
    def __init__(self, site, vault):
        self._vault, self._mount, self._auth = vault, vault.mount_pki(), vault.trust_cluster(site.cluster)
        self._jwt = reviewing_token(site.cluster, site.namespace, "citadel", site.folder / "jwt")
        vault.add_role(self._auth, site.namespace, "citadel", f"{self._mount}/root/sign-intermediate")
        self.env, self.outage, self.outage_words = vault.env, vault.sealed, "Vault is sealed"
        self.flags = ["--upstream", f"vault:{self._mount}", "--vault-role", "citadel", "--vault-jwt-file", self._jwt]
        self.flags += ["--vault-auth-mount", self._auth]

    def grant(self, seconds):
        self._vault.request("POST", f"sys/mounts/{self._mount}/tune", {"max_lease_ttl": f"{seconds}s"})

    def new_root(self, name):
        root = make_ca(name)
        self._vault.import_issuer(self._mount, root)
        return root.certificate

    def signed(self):
        return self._vault.signed(self._mount)

    def credentials(self):
        tokens = self._vault.login_tokens(self._auth)
        assert not any(map(self._vault.is_valid, tokens))
        return [self._jwt.read_text(), *tokens]


class ByCommand:
    """`openssl ca` behind a script that traces itself, so that its password is on standard error."""

    PASSWORD = "correct-horse-battery"
    SCRIPT = """#!/bin/sh -ex
cd "$(dirname "$0")"
password={password}
if [ -e closed ]; then echo "citadel: the CA is closed" >&2; exit 1; fi
end=$(date -u -d "+$(cat seconds) seconds" +%y%m%d%H%M%SZ)
{openssl} ca -batch -notext -config ca.cnf -in /dev/stdin -enddate "$end" -key "$password"
cat root-cert.pem
"""
    CONFIG = """[ca]
default_ca = corporate
[corporate]
certificate = ca-cert.pem
private_key = ca-key.pem
database = index
serial = serial
new_certs_dir = issued
default_md = sha256
preserve = yes
policy = any
x509_extensions = intermediate
[any]
commonName = supplied
[intermediate]
basicConstraints = critical, CA:true, pathlen:0
keyUsage = critical, keyCertSign, cRLSign
"""

    def __init__(self, site):
        self._folder = folder = site.folder / "corporate"
        (folder / "issued").mkdir(parents=True)
        script = self.SCRIPT.format(password=self.PASSWORD, openssl=tool("openssl"))
        for name, text in {"sign": script, "ca.cnf": self.CONFIG, "index": "", "serial": "1000\n"}.items():
            (folder / name).write_text(text)
        (folder / "sign").chmod(0o755)
        self.flags, self.env, self.outage_words = ["--upstream", f"exec:{folder / 'sign'}"], {}, "the CA is closed"

    @contextmanager
    def outage(self):
        (self._folder / "closed").touch()
        yield
        (self._folder / "closed").unlink()

    def grant(self, seconds):
        (self._folder / "new").write_text(str(seconds))
        (self._folder / "new").replace(self._folder / "seconds")

    def new_root(self, name):
        root = make_ca(name)
        root.save(self._folder)
        return root.certificate

    def signed(self):
        return [x509.load_pem_x509_certificate(path.read_bytes()) for path in sorted(self._folder.glob("issued/*"))]

    def credentials(self):
        return [self.PASSWORD]


class Life(ExitStack):
    """A running mesh. `signers` lists every intermediate that the state has been seen to want."""

    def __init__(self, site, corporate):
        super().__init__()
        self.site, self.corporate, self.signers, self.stored = site, corporate, [], set()

    def start(self):
        site, enter = self.site, self.enter_context
        flags = (*self.corporate.flags, "--upstream-roots", site.folder / "pins.pem", "--log-level", "debug")
        env = SETTINGS | self.corporate.env
        self.replicas = [enter(site.replica(*flags, env=env, wait=False)) for _ in range(2)]
        for replica in self.replicas:
            replica.wait_ready()
        service, roots = enter(Balancer([each.address for each in self.replicas])), enter(site.mounted_roots())
        agent_flags = ("--ttl", f"{LEAF_SECONDS}s", "--grace-ratio", "0.8")
        self.agents = [
            enter(Agent(site.folder / name, service.address, roots, site.token(name), *agent_flags))
            for name in ("client", "server")
        ]
        envoy = enter(MutualTls(site.folder, *(agent.ready().socket for agent in self.agents)))
        self.traffic = enter(Traffic(envoy.ready(), interval=0.1))

    def wait(self, condition, what):
        def look():
            state = self.site.state()
            self.stored.add(self.site.cluster.secret(self.site.namespace, "state")["state.json"].decode())
            if state.target.authority.signer not in self.signers:
                self.signers.append(state.target.authority.signer)
            return condition(state)

        return wait_for(look, what, timeout=90, interval=0.25)

    def renew_now(self):
        self.replicas[0].run("root", "rotate", "--yes")

    def wait_for_signer(self, number):
        """Waits until both agents hold a leaf of that intermediate."""

        def in_use(_):
            return self.signers[number:] and all(issued_by(a.chain()[0], self.signers[number]) for a in self.agents)

        self.wait(in_use, f"intermediate {number} to be in use")


def live_through_everything(site, corporate):
    first_root = corporate.new_root("First root")
    (site.folder / "pins.pem").write_bytes(pem(first_root))
    corporate.grant(LONG)
    with Life(site, corporate) as life:
        life.start()
        life.wait_for_signer(0)
        assert site.state().newest.config.bundle == (first_root,)

        corporate.grant(SHORT)
        with corporate.outage():
            life.renew_now()
            problem = life.wait(
                lambda state: state.renewal.job.failures >= 2 and state.renewal.job.problem, "two failures"
            )
            assert corporate.outage_words in problem
            assert all(replica.metric("citadel_upstream_failures") for replica in life.replicas)
        life.wait_for_signer(1)

        # Four more come unasked, each at half of the life before. The last is long, to outlast a change of root.
        life.wait_for_signer(4)
        corporate.grant(LONG)
        life.wait_for_signer(5)

        second_root = corporate.new_root("Second root")
        (site.folder / "pins.pem").write_bytes(pem(first_root, second_root))
        life.renew_now()
        life.wait_for_signer(6)
        handshakes = life.traffic.successes
        life.wait(lambda _: life.traffic.successes > handshakes + 10 or life.traffic.failures, "handshakes")
        assert issued_by(life.signers[6], second_root)
        assert [replica.metric("citadel_upstream_failures") for replica in life.replicas] == [0, 0]

    assert life.traffic.failures == []
    assert corporate.signed() == life.signers
    assert len({signer.subject for signer in life.signers}) == len(life.signers) == 7
    written = json.dumps([*life.stored, *(replica.process.output() for replica in life.replicas)])
    assert corporate.outage_words in written
    assert [credential for credential in corporate.credentials() if credential in written] == []
    return life.traffic.successes


def test_no_handshake_fails_through_an_outage_five_renewals_and_a_new_root_and_each_costs_one_signature(
    cluster, vault, tmp_path_factory
):
    """Vault and a command go side by side, as nearly all of the time is spent waiting."""
    first, second = (
        Site(cluster, cluster.create_namespace(), tmp_path_factory.mktemp(name)) for name in ("vault", "exec")
    )
    with ThreadPoolExecutor() as pool:
        handshakes = list(
            pool.map(live_through_everything, (first, second), (ByVault(first, vault), ByCommand(second)))
        )
    print(f"\nhandshakes under Vault and under a command: {handshakes}")
    assert min(handshakes) > 100
