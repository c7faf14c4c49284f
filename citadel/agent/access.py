"""Lets in whoever --key-mode and --socket-mode are meant to admit: the folder's group, whatever the umask."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import structlog

log = structlog.get_logger()


def make_open_folder(path: Path) -> None:
    """Creates a folder, and its parents, that anyone may enter. The modes of the files in it then decide.

    Each takes its parent's group where it can, to pass on to those files.
    """
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(mode=0o755, parents=True, exist_ok=True)
    for each in reversed(missing):
        if group := each.parent.stat().st_gid:
            with suppress(PermissionError):
                os.chown(each, -1, group, follow_symlinks=False)
        open_folder(each)


def open_folder(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o055 != 0o055:
        path.chmod(mode | 0o055)


def set_access(file: Path, mode: int, folder: Path) -> None:
    """Gives a file its mode, and the group of `folder` if that mode admits a group. Root's group is nobody's choice."""
    group = folder.stat().st_gid
    if mode & 0o070 and group not in (0, file.stat().st_gid):
        try:
            os.chown(file, -1, group, follow_symlinks=False)
        except PermissionError:
            fix = f"add the agent's user to that group, or run `chmod g+s {folder}`"
            log.warning("group_not_admitted", folder=str(folder), group=group, fix=fix)
    file.chmod(mode)
