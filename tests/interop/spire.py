"""A SPIRE server, as the CA of a partner's trust domain."""

import json
import os
import subprocess

from cryptography import x509

DOMAIN = "bank.example"
ENDPOINT_ID = f"spiffe://{DOMAIN}/spire/server"
_CONFIG = """
server {{
  trust_domain = "{domain}"
  bind_address = "{address}"
  socket_path = "{folder}/api.sock"
  data_dir = "{folder}/data"
  federation {{
    bundle_endpoint {{
      address = "{address}"
      port = 8443
      refresh_hint = "1s"
      profile "https_spiffe" {{}}
    }}
  }}
}}
plugins {{
  DataStore "sql" {{
    plugin_data {{
      database_type = "sqlite3"
      connection_string = "{folder}/datastore.sqlite3"
    }}
  }}
  KeyManager "memory" {{ plugin_data {{}} }}
}}
"""


class Spire:
    variable = "CITADEL_TEST_SPIRE_SERVER"

    def __init__(self, network, folder):
        host, self.folder, self._program = network.add_host(), folder, os.environ[self.variable]
        self.url = f"https://{host.address}:8443"
        (folder / "server.conf").write_text(_CONFIG.format(domain=DOMAIN, address=host.address, folder=folder))
        command, env = [self._program, "run", "-config", "server.conf"], {"AWS_EC2_METADATA_DISABLED": "true"}
        self.process = network.enter_context(host.start(command, folder / "spire.log", folder, env))
        self.process.wait_until(lambda: self.run("healthcheck", check=False), "SPIRE to be ready")

    def run(self, words, check=True):
        command = [self._program, *words.split(), "-socketPath", self.folder / "api.sock"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=self.folder)
        assert not check or result.returncode == 0, result.stderr
        return "" if result.returncode else result.stdout

    def authority(self, words):
        return json.loads(self.run(f"localauthority x509 {words} -output json"))

    def roots(self):
        return set(x509.load_pem_x509_certificates(self.run("bundle show").encode()))

    def fetched(self, domain, form="pem"):
        return self.run(f"bundle list -id spiffe://{domain} -format {form}").encode()

    def x509_svid(self):
        self.run(f"x509 mint -spiffeID spiffe://{DOMAIN}/api -write .")
        return (self.folder / "svid.pem").read_bytes()

    def jwt_svid(self, audience):
        return self.run(f"jwt mint -spiffeID spiffe://{DOMAIN}/api -audience {audience}").strip()
