"""Bounded reads, and writes that a crash cannot leave half done."""

import codecs
import os
import re
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from citadel.errors import CitadelError, Forbidden
from citadel.text import decode_text

MAX_FILE_BYTES = 1 << 20


def exists(path: Path) -> bool:
    """Says whether the path exists. Unlike `Path.exists`, it raises an error if it cannot tell."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise CitadelError(f"{path.parent} is a file: give a folder") from None
    except OSError as error:
        raise CitadelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    return True


def read_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        # Opening a pipe that has no writer would otherwise never return.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(limit + 1)
    except OSError as error:
        kind = Forbidden if isinstance(error, PermissionError) else CitadelError
        raise kind(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    if len(data) > limit:
        raise CitadelError(f"{path} is over the limit of {limit // 1024} KiB: check that it is the right file")
    return data


def read_secret(path: Path) -> bytes:
    """Reads a passphrase or PIN, less the line ends and blank lines after it. Spaces may be part of it."""
    data = read_file(path)
    text = decode_text(data)
    if "\N{REPLACEMENT CHARACTER}" in text:  # A passphrase need not be text: OpenSSL encrypts with any bytes.
        return data.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
    body = text.rstrip()
    final_spaces = re.split("[\r\n]", text.removeprefix(body), maxsplit=1)[0]
    return (body + final_spaces).encode()


def make_folder(path: Path) -> None:
    """Creates a folder that only its owner can enter. One that exists keeps its mode."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CitadelError(f"cannot create the folder {path}: {error.strerror}; choose another path") from error


def make_output_private() -> None:
    """Call this before printing a secret. A shell makes the file in `> FILE` readable by all."""
    try:
        mode = os.fstat(sys.stdout.fileno()).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            os.fchmod(sys.stdout.fileno(), mode & 0o700)
    except OSError as error:
        cause = f"others can open the file on standard output, and it cannot be made private ({error.strerror})"
        raise CitadelError(f"{cause}: remove it, and run `umask 077` before the command") from None


def write_file(path: Path, data: bytes, mode: int = 0o600, *, for_folder_owner: bool = False) -> None:
    """Replaces a file atomically. The new content is on disk when this returns."""
    try:
        # Not a Path: pathlib interns every name that it sees, so random ones would make a long-lived process grow.
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fchmod(descriptor, mode)
                if for_folder_owner:
                    give_to_folder_owner(descriptor, path.parent)
                os.fsync(descriptor)
            os.replace(draft, path)  # noqa: PTH105
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)  # noqa: PTH108
        sync_folder(path.parent)
    except OSError as error:
        raise CitadelError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from error


def give_to_folder_owner(file: int | Path, folder: Path) -> None:
    """Gives a file to its folder's owner, so that a command under sudo does not lock the service out of it."""
    if os.geteuid() == 0:
        with suppress(PermissionError):
            os.chown(file, folder.stat().st_uid, -1, follow_symlinks=isinstance(file, int))


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
