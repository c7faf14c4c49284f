"""The Unix socket. Whoever can connect to it gets the private key, so its mode is the access control."""

import os
import socket
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import grpc
import structlog

from citadel.agent.access import make_open_folder, set_access
from citadel.errors import CitadelError

log = structlog.get_logger()
_MAX_PATH_BYTES = 103  # the least that the common systems allow
MAX_CALLS = 2048
_OPTIONS = {
    "grpc.max_receive_message_length": 1 << 20,  # Envoy's first request lists every extension that it has
    "grpc.max_concurrent_streams": 1024,
    "grpc.http2.max_ping_strikes": 0,
    # Well under the usual limit on open files, so that renewals and probes always have some.
    "grpc.max_allowed_incoming_connections": 256,
    "grpc.server_handshake_timeout_ms": 30_000,
    "grpc.max_connection_idle_ms": 5 * 60_000,
}


class Listener:
    """The gRPC server on the agent's socket. It binds the socket again if that is removed."""

    def __init__(self, path: Path, mode: int, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        self._path, self._mode, self._handlers = path, mode, handlers
        self._server: grpc.aio.Server | None = None
        self._file: os.stat_result | None = None
        self.problem = ""

    async def open(self) -> None:
        try:
            self._check_free()
            make_open_folder(self._path.parent)
            # The socket is bound in a hidden folder and then moved, so that nobody sees it with another mode or
            # before it is served. pilot-agent deletes a socket that does not respond at once.
            with tempfile.TemporaryDirectory(prefix=".", dir=self._path.parent) as hidden:
                await self._serve_at(self._path.with_name(Path(hidden).name) / "s")
        except OSError as error:
            raise CitadelError(f"cannot listen on {self._path}: {error.strerror}; choose another --socket") from None

    async def reopen_if_lost(self) -> None:
        if self._is_in_place():
            self.problem = ""
            return
        try:
            await self.open()
        except CitadelError as error:
            if str(error) != self.problem:
                log.warning("socket_lost", cause=str(error))
            self.problem = str(error)
        else:
            self.problem = ""
            log.info("socket_rebound", socket=str(self._path))

    async def close(self) -> None:
        if self._is_in_place():
            with suppress(OSError):
                self._path.unlink()
        if self._server:
            await self._server.stop(None)

    async def _serve_at(self, draft: Path) -> None:
        if max(len(bytes(draft)), len(bytes(self._path))) > _MAX_PATH_BYTES:
            raise CitadelError(f"{self._path} is too long for a Unix socket: choose a shorter --socket")
        server = grpc.aio.server(
            handlers=self._handlers, options=[*_OPTIONS.items()], maximum_concurrent_rpcs=MAX_CALLS
        )
        try:
            server.add_insecure_port(f"unix:{quote(bytes(draft))}")
        except RuntimeError:
            raise CitadelError(f"{self._path.parent} cannot hold a Unix socket: choose another --socket") from None
        await server.start()
        replaced, self._server = self._server, server
        if replaced:
            await replaced.stop(None)
        set_access(draft, self._mode, self._path.parent)
        self._file = draft.stat()
        draft.replace(self._path)

    def _is_in_place(self) -> bool:
        try:
            return self._file is not None and os.path.samestat(self._file, self._path.lstat())
        except OSError:
            return False

    def _check_free(self) -> None:
        """Only a socket that nobody serves may be replaced."""
        if not os.path.lexists(self._path):
            return
        if not stat.S_ISSOCK(self._path.lstat().st_mode):
            raise CitadelError(f"{self._path} exists and is not a socket: remove it, or choose another --socket")
        with socket.socket(socket.AF_UNIX) as probe, suppress(ConnectionRefusedError):
            probe.setblocking(False)
            probe.connect(str(self._path))
            raise CitadelError(f"another process is serving {self._path}: stop it, or choose another --socket")
