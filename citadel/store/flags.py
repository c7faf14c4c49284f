"""The flags, shared by several commands, that say where states, CA files, keys and published roots are."""

from pathlib import Path
from typing import Annotated

from citadel.flags import Flag
from citadel.keys.hsm_uri import HsmUri
from citadel.store.locations import RootNames, parse_location

LOCATION_HELP = "A folder, or secret://NAMESPACE/NAME."
ISTIO_NAMESPACE = RootNames().istio_namespace
ROOT_CONFIG_MAP = RootNames().config_map


def location_flag(variable: str, text: str, metavar: str = "FILES") -> Flag:
    return Flag(variable, f"{text} {LOCATION_HELP}", metavar, parse_location)


def _hsm(text: str) -> str:
    return str(HsmUri.parse(text).without_key())


IstioNamespaceOption = Annotated[str, Flag("CITADEL_ISTIO_NAMESPACE", "Where istiod runs.")]
PassphraseOption = Annotated[Path | None, Flag("CITADEL_PASSPHRASE_FILE", "Opens an encrypted CA key.")]
RootConfigMapOption = Annotated[str, Flag("PILOT_CA_CERT_CONFIGMAP", "The ConfigMap that gives pods the roots.")]
KeyStoreOption = Annotated[
    str | None,
    Flag("CITADEL_KEY_STORE", "Generate CA keys in the HSM at this PKCS#11 URI, not in the state.", "URI", _hsm),
]
