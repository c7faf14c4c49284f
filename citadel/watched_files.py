"""Notices changes to files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from citadel.errors import CitadelError
from citadel.files import read_file
from citadel.tasks import off_loop

log = structlog.get_logger()
_Value = TypeVar("_Value")


class WatchedFiles(Generic[_Value]):
    """The last good value of some files. Comparing contents works however they are mounted or replaced."""

    def __init__(
        self, paths: Sequence[Path], parse: Callable[..., _Value], read: Callable[[Path], bytes] = read_file
    ) -> None:
        self._paths, self._parse, self._read = paths, parse, read
        self._contents: list[bytes] | None = None
        self.value: _Value | None = None
        self.problem = ""

    async def refresh(self) -> bool:
        """Polls without holding up the event loop."""
        return await off_loop(", ".join(map(str, self._paths)), self.poll)

    def poll(self) -> bool:
        """Reads the files, and says whether the value changed. A problem is logged once, and changes nothing."""
        last, self._contents = self._contents, None
        try:
            self._contents = [self._read(path) for path in self._paths]
            if self._contents == last:
                return False
            value = self._parse(*self._contents)
        except CitadelError as error:
            if str(error) != self.problem:
                log.warning("file_unusable", cause=str(error), keeping_last_good=self.value is not None)
            self.problem = str(error)
            return False
        changed = value != self.value
        self.value, self.problem = value, ""
        return changed
