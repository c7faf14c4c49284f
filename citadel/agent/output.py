"""An identity as files with Istio's names, and the task that keeps them current.

Each name is a link through `..data` into a folder that holds one whole set, as in a Kubernetes volume. One rename
swaps the set, so no crash leaves a key beside another key's certificate.
"""

# pathlib interns every name that it sees, which makes the interpreter's table grow. So no random name goes through it.
# ruff: noqa: PTH104, PTH114, PTH115, PTH118, PTH119, PTH208

import asyncio
import fcntl
import os
import random
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import structlog

from citadel.agent.access import make_open_folder, open_folder, set_access
from citadel.agent.identity import Identity
from citadel.agent.schedule import backoff
from citadel.agent.update import MAX_UPDATE_BYTES, TrustUpdate
from citadel.agent.watch import Changes
from citadel.errors import CitadelError
from citadel.files import give_to_folder_owner, read_file, write_file
from citadel.pki.certificates import certificates_pem
from citadel.pki.crl import crls_pem
from citadel.pki.keys import key_pem
from citadel.pki.pem import read_certificates, read_key
from citadel.tasks import off_loop

KEY, CHAIN, ROOTS = "key.pem", "cert-chain.pem", "root-cert.pem"
# The first is for programs that want a CRL from every CA of a chain, and the second for those that check only leaves.
CHAIN_CRLS, LEAF_CRLS = "ca-crl.pem", "leaf-crl.pem"
# It has no link. With it, an agent that restarts while the CA is away goes on refusing what is revoked.
_UPDATE = "trust-update.pb"
JOIN_KEY_PREFIX = "..join-key-"
_CURRENT = "..data"
_SET_PREFIX = "..set-"
_DRAFT_SET = f"{_SET_PREFIX}draft"


def write_identity(folder: Path, identity: Identity, key_mode: int = 0o600) -> None:
    with writing_to(folder):
        _swap_in(folder, identity, key_mode)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        make_open_folder(folder)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # `citadel request` may write to a running agent's folder
            yield
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except (FileExistsError, NotADirectoryError):
        raise CitadelError(f"cannot write to {folder}: a file is in the way; give a folder") from None
    except OSError as error:
        raise CitadelError(f"cannot write to {folder}: {error.strerror}; check the folder and its free space") from None


def read_identity(folder: Path, now: datetime, roots_file: str = ROOTS) -> Identity | None:
    """Returns None if the folder has no certificate, and raises if it has one that cannot be used."""
    if not os.path.lexists(folder / CHAIN):
        return None
    data, earlier = _read_set(folder), None
    while data != earlier:  # A swap between two reads would pair one set's key with another's certificate.
        data, earlier = _read_set(folder), data
    key = read_key(str(folder / KEY), data[KEY])
    chain = read_certificates(str(folder / CHAIN), data[CHAIN])
    roots = read_certificates(str(folder / roots_file), data.get(roots_file) or read_file(folder / roots_file))
    try:
        return replace(Identity.checked(key, chain, roots, now), update=_stored_update(folder))
    except CitadelError as error:
        raise CitadelError(f"{folder / CHAIN}: {error}") from None


def is_whole(folder: Path, *, with_crls: bool) -> bool:
    """Says whether no file is missing or empty. Contents are not judged, as an operator may be replacing them."""
    try:
        if with_crls and not all((folder / name).exists() for name in (CHAIN_CRLS, LEAF_CRLS)):
            return False
        return all((folder / name).stat().st_size for name in (KEY, CHAIN, ROOTS))
    except OSError:
        return False


def _stored_update(folder: Path) -> TrustUpdate | None:
    """A damaged update is passed over, since the certificate is still good and the CA will send another."""
    try:
        return TrustUpdate.parse(read_file(folder / _CURRENT / _UPDATE, MAX_UPDATE_BYTES))
    except CitadelError:
        return None


def _crl_files(folder: Path, identity: Identity) -> dict[str, bytes]:
    """A file stays once it is there. With no CRLs it has no bytes, as Envoy takes even a newline for a list of CRLs."""
    if not identity.update and not os.path.islink(folder / LEAF_CRLS):
        return {}
    crls = crls_pem(identity.revocations.crls)
    return {CHAIN_CRLS: b"" if identity.revocations.leaf_only else crls, LEAF_CRLS: crls}


def _read_set(folder: Path) -> dict[str, bytes]:
    return {name: read_file(folder / name) for name in (KEY, CHAIN, ROOTS)}


def _swap_in(folder: Path, identity: Identity, key_mode: int) -> None:
    # The set in use outlasts this swap, for a reader that is part of the way through it.
    in_use = os.path.basename(os.path.realpath(folder / _CURRENT))
    for name in os.listdir(folder):
        if name.startswith(_SET_PREFIX) and name != in_use:
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
    draft = folder / _DRAFT_SET
    draft.mkdir(0o700)
    crl_files = _crl_files(folder, identity)
    public = {CHAIN: certificates_pem(identity.chain), ROOTS: certificates_pem(identity.roots), **crl_files}
    if identity.update:
        public[_UPDATE] = identity.update.message
    write_file(draft / KEY, key_pem(identity.key))
    set_access(draft / KEY, key_mode, folder)
    for name, data in public.items():
        write_file(draft / name, data, 0o644)
    for name in (KEY, *public, "."):
        give_to_folder_owner(draft / name, folder)
    open_folder(draft)  # Only now: a change of mode can clear the setgid bit, by which the files got their group.
    fresh = _shelve(draft)
    if (current := folder / _CURRENT).is_dir() and not current.is_symlink():
        _shelve(current)  # the folder is a copy that followed links
    _point(current, fresh)
    for name in (*crl_files, ROOTS, KEY, CHAIN):
        _point(folder / name, f"{_CURRENT}/{name}")
    for join_key in folder.glob(f"{JOIN_KEY_PREFIX}*"):
        join_key.unlink()


def _shelve(files: Path) -> str:
    """Renames a set, and returns its new name. No name is used twice, so a slow reader never mixes two sets."""
    name = _SET_PREFIX + os.urandom(6).hex()
    os.rename(files, os.path.join(files.parent, name))
    return name


def _point(link: Path, target: str) -> None:
    if link.is_symlink() and os.readlink(link) == target:
        return
    draft = link.with_name("..draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


log = structlog.get_logger()
COMMAND_SECONDS = 30


class OutputWriter:
    """Keeps --output-certs current and runs --on-change, retrying each until it works. Neither delays a renewal."""

    def __init__(self, folder: Path, key_mode: int, command: str | None) -> None:
        self._folder, self._key_mode, self._command = folder, key_mode, command
        self._offers = Changes()
        self._wanted: Identity | None = None
        self._finished: Identity | None = None
        self._failures = 0
        self.written: Identity | None = None

    def offer(self, identity: Identity) -> None:
        self._wanted, self._failures = identity, 0
        self._offers.announce()

    async def rewrite_if_lost(self) -> None:
        """Writes the files again if one has gone, since a VM that reboots without them needs a new token."""
        with_crls = bool(self.written and self.written.update)
        if self.written and not await off_loop(self._folder, lambda: is_whole(self._folder, with_crls=with_crls)):
            self.written = self._finished = None
            self._offers.announce()

    async def step(self) -> timedelta:
        await self._offers.until(lambda: not (self._wanted is self.written is self._finished))
        identity = self._wanted
        assert identity
        try:
            if identity is not self.written:
                await asyncio.to_thread(write_identity, self._folder, identity, self._key_mode)
                self.written = identity
            if self._command:
                await run_command(self._command, self._folder)
            self._finished = identity
        except CitadelError as error:
            log.warning("output_failed", cause=str(error))
            self._failures += 1
            await self._offers.until(lambda: self._wanted is not identity, backoff(self._failures, random.random()))
        return timedelta(0)


async def run_command(command: str, folder: Path, seconds: float = COMMAND_SECONDS) -> None:
    # The output goes to a file, since a daemon that the command starts would hold a pipe open.
    with tempfile.TemporaryFile(dir=folder) as output:
        process = await asyncio.create_subprocess_shell(
            command, stdin=asyncio.subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            async with asyncio.timeout(seconds):
                status = await process.wait()
        except TimeoutError:
            raise CitadelError(f"--on-change was killed after {seconds} s: make it return sooner") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if status:
            output.seek(0)
            raise CitadelError(f"--on-change exited with {status}: {output.read(500).decode(errors='replace')!r}")
