"""A real Vault for tests, with TLS, a seal and an audit log."""

import http.client
import ipaddress
import json
import signal
import ssl
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cryptography import x509

from tests.testbed.authorities import make_ca, pem, private_pem
from tests.testbed.kube import RequestError, unique
from tests.testbed.process import Process, free_port, tool

# A database driver inside Vault would otherwise probe cloud metadata addresses as it starts, and look for a keyring.
OFFLINE = {"SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true", "DBUS_SESSION_BUS_ADDRESS": "/dev/null"}


class Vault:
    """Use as a context manager. Requests are made with the root token."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.address = f"https://127.0.0.1:{self.port}"
        self.ca_file, self._audit_file = self.folder / "ca.pem", self.folder / "audit.log"
        self.env = {"VAULT_ADDR": self.address, "VAULT_CACERT": str(self.ca_file), "VAULT_NAMESPACE": ""}
        self.root_token = ""

    def __enter__(self):
        self._process = Process(
            [tool("vault"), "server", "-config", self._configure()], self.folder / "vault.log", OFFLINE | self.env
        )
        try:
            self._process.wait_until(self._answers, "Vault to listen")
            secrets = self.request("POST", "sys/init", {"secret_shares": 1, "secret_threshold": 1})
            self.root_token, (self._unseal_key,) = secrets["root_token"], secrets["keys"]
            self._unseal()
            options = {"file_path": str(self._audit_file), "log_raw": "true"}
            self.request("POST", "sys/audit/file", {"type": "file", "options": options})
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()

    def _configure(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        root, names = (
            make_ca("Vault TLS"),
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
        )
        server, identity = make_ca("Vault", root, ca=False, more=[names]), self.folder / "tls.pem"
        self.ca_file.write_bytes(pem(root.certificate))
        identity.write_bytes(pem(server.certificate) + private_pem(server.key))
        listener = {"address": f"127.0.0.1:{self.port}", "tls_cert_file": str(identity), "tls_key_file": str(identity)}
        config = {"storage": {"inmem": {}}, "listener": {"tcp": listener}, "disable_mlock": True}
        (path := self.folder / "config.json").write_text(json.dumps(config))
        return path

    def _answers(self):
        with suppress(OSError):
            return self.request("GET", "sys/seal-status")

    def _unseal(self):
        self.request("POST", "sys/unseal", {"key": self._unseal_key})

    def request(self, method, path, body=None):
        tls = ssl.create_default_context(cafile=self.ca_file)
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=tls, timeout=30)) as connection:
            connection.request(method, f"/v1/{path}", body and json.dumps(body), {"X-Vault-Token": self.root_token})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise RequestError(response.status, text)
        return text and json.loads(text)

    @contextmanager
    def sealed(self):
        self.request("POST", "sys/seal")
        try:
            yield
        finally:
            self._unseal()

    @contextmanager
    def hung(self):
        """Vault accepts connections and answers nothing."""
        self._process.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.popen.send_signal(signal.SIGCONT)

    def mount_pki(self, name=None):
        name = name or unique("pki")
        self.request(
            "POST",
            f"sys/mounts/{name}",
            {"type": "pki", "config": {"max_lease_ttl": "87600h", "default_lease_ttl": "1s"}},
        )
        return name

    def new_root(self, mount, name, **options):
        """Generates a root in the mount, makes it the default issuer, and returns it."""
        body = {"common_name": name, "issuer_name": name, "key_type": "ec", "ttl": "87600h", **options}
        made = self.request("POST", f"{mount}/root/generate/internal", body)["data"]
        self.request("POST", f"{mount}/config/issuers", {"default": made["issuer_id"]})
        return x509.load_pem_x509_certificate(made["certificate"].encode())

    def import_issuer(self, mount, authority):
        """Makes an `OutsideCa` the default issuer. Vault is not given the CAs above it."""
        bundle = (pem(authority.certificate) + private_pem(authority.key)).decode()
        made = self.request("POST", f"{mount}/issuers/import/bundle", {"pem_bundle": bundle})["data"]
        self.request("POST", f"{mount}/config/issuers", {"default": made["imported_issuers"][0]})

    def policy(self, path):
        """Returns the name of a new policy that allows only a write to the path."""
        name = unique("policy")
        self.request("POST", f"sys/policies/acl/{name}", {"policy": f'path "{path}" {{ capabilities = ["update"] }}'})
        return name

    def token(self, path):
        return self.request("POST", "auth/token/create", {"policies": [self.policy(path)]})["auth"]["client_token"]

    def trust_cluster(self, cluster, **options):
        """Mounts Kubernetes auth. Unless it is given a reviewer token, Vault asks the API server as the caller."""
        mount = unique("kubernetes")
        self.request("POST", f"sys/auth/{mount}", {"type": "kubernetes"})
        config = {"kubernetes_host": cluster.url, "kubernetes_ca_cert": cluster.certificate_file.read_text()}
        self.request("POST", f"auth/{mount}/config", config | {"disable_local_ca_jwt": True, **options})
        return mount

    def add_role(self, auth_mount, namespace, account, path, **options):
        """Adds the role `citadel`, in which that service account may write to the path."""
        bound = {"bound_service_account_names": [account], "bound_service_account_namespaces": [namespace]}
        role = bound | {"token_policies": [self.policy(path)], **options}
        self.request("POST", f"auth/{auth_mount}/role/citadel", role)

    def replies(self, path):
        """The successful replies to requests for the path, by Vault's audit log."""
        entries = map(json.loads, self._audit_file.read_text().split("\n")[:-1])
        return [
            entry["response"]
            for entry in entries
            if entry["type"] == "response" and entry["request"]["path"] == path and not entry.get("error")
        ]

    def signed(self, mount):
        """Each intermediate that the mount's default issuer has signed, in order."""
        texts = (reply.get("data", {}).get("certificate") for reply in self.replies(f"{mount}/root/sign-intermediate"))
        return [x509.load_pem_x509_certificate(text.encode()) for text in texts if text]

    def login_tokens(self, auth_mount):
        return [reply["auth"]["client_token"] for reply in self.replies(f"auth/{auth_mount}/login") if "auth" in reply]

    def is_valid(self, token):
        try:
            return bool(self.request("POST", "auth/token/lookup", {"token": token}))
        except RequestError as error:
            if error.status != 403:
                raise
            return False


def reviewing_token(cluster, namespace, account, file):
    """Writes a pod's token that the API server accepts, for an account that may review tokens, as the chart's may."""
    rule = {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"]}
    cluster.grant(namespace, account, [rule])
    cluster.create_pod(namespace, account, account=account)
    file.write_text(cluster.token(namespace, account, pod=account, audiences=()))
    return file
