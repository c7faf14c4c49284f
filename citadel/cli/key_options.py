"""The flags that say how a root's key is generated."""

from typing import Annotated

import typer

from citadel.cli.options import parsed_by
from citadel.pki.keys import KeyType


def _token(text: str) -> str:
    from citadel.keys.hsm_uri import HsmUri

    return str(HsmUri.parse(text).without_key())


KeyTypeOption = Annotated[
    KeyType, typer.Option("--key-type", envvar="CITADEL_KEY_TYPE", help="The kind of key for roots that it makes.")
]
KeyStoreOption = Annotated[
    str | None,
    typer.Option(
        "--key-store",
        envvar="CITADEL_KEY_STORE",
        parser=parsed_by(_token),
        metavar="URI",
        help="Generate root keys in this PKCS#11 token, not in the state.",
    ),
]
