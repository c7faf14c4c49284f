"""Bounded reads, and writes that a crash cannot leave half done."""

import os
import tempfile
from pathlib import Path

from citadel.errors import CitadelError

MAX_FILE_BYTES = 1 << 20


def read_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise CitadelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    if len(data) > limit:
        raise CitadelError(f"{path} is over the limit of {limit // 1024} KiB: check that it is the right file")
    return data


def make_folder(path: Path) -> None:
    """Creates a folder that only its owner can enter. One that exists keeps its mode."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CitadelError(f"cannot create the folder {path}: {error.strerror}; choose another path") from error


def write_file(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Readers see the old content or the new, and the new is on disk when this returns."""
    try:
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        draft = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fchmod(descriptor, mode)
                os.fsync(descriptor)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        raise CitadelError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from error


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
