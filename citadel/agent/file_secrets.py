"""Istio's `file-cert:CHAIN~KEY` and `file-root:FILE` names, confined to the folders that the operator listed."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from citadel.agent.secrets import Secret, certificate_secret, roots_secret
from citadel.agent.watch import WatchedFiles
from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.pki.pem import read_certificates, read_key


class UnknownSecret(CitadelError):
    """No amount of waiting will give this name a secret."""


def watch_secret(name: str, folders: Sequence[Path]) -> WatchedFiles[Secret]:
    kind, _, files = name.partition(":")
    paths = [Path(text) for text in files.split("~")] if kind == "file-cert" else [Path(files)]
    if (kind, len(paths)) not in (("file-cert", 2), ("file-root", 1)) or not files.isprintable():
        raise UnknownSecret(f"{name[:200]!r} is no secret: use default, ROOTCA, file-cert:CHAIN~KEY or file-root:FILE")
    for path in paths:
        _confined(path, folders)
    parse = partial(_certificate, name, paths[0], paths[1]) if kind == "file-cert" else partial(_roots, name, paths[0])
    # The check is made again at each read, since a link can be pointed elsewhere.
    return WatchedFiles(paths, parse, lambda path: _read_regular(_confined(path, folders)))


def _confined(path: Path, folders: Sequence[Path]) -> Path:
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
        raise UnknownSecret(f"{str(path)[:200]!r} is outside the folders that may be served: see --secret-folder")
    return real


def _read_regular(path: Path) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for some paths); opening a pipe would block
        raise CitadelError(f"{str(path)[:200]!r} is not a file: check the secret's name and the mount")
    return read_file(path)


def _certificate(name: str, chain_path: Path, key_path: Path, chain_data: bytes, key_data: bytes) -> Secret:
    chain, key = read_certificates(str(chain_path), chain_data), read_key(str(key_path), key_data)
    if chain[0].public_key() != key.public_key():
        raise CitadelError(f"{key_path} is not the key of {chain_path}: replace both together")
    return certificate_secret(name, chain, key)


def _roots(name: str, path: Path, data: bytes) -> Secret:
    return roots_secret(name, read_certificates(str(path), data))
