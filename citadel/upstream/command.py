"""An upstream that is a program: the CSR goes to its standard input, and the chain comes from its standard output."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding

from citadel.errors import CitadelError
from citadel.pki.paths import Certificates
from citadel.pki.pem import BadFile, parse_certificates
from citadel.upstream.base import Order, Unreadable
from citadel.upstream.redaction import redact
from citadel.upstream.settings import Program

MAX_OUTPUT_BYTES = 1 << 20
# A trace or a verbose client prints credentials on standard error, so only a line that is marked for us is repeated.
_REASON_MARK = "citadel: "
# How long the pipes may stay open after the program has ended, as they do when it leaves a child behind.
_LINGER_SECONDS = 1
_STDOUT, _STDERR = 1, 2


class CommandUpstream:
    """Runs the program once for each order, with no shell and no arguments."""

    takes_ca_extensions = True

    def __init__(self, program: Program) -> None:
        self._name = program.path

    async def sign(self, order: Order) -> Certificates:
        variables = {"CITADEL_ORDER": order.name, "CITADEL_TTL_SECONDS": str(int(order.lifetime.total_seconds()))}
        status, output = await self._run(order.csr.public_bytes(Encoding.PEM), variables)
        if status != 0:
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise CitadelError(f"{self._name} {ending}: {_reason(output[_STDERR])}")
        chain = bytes(output[_STDOUT])
        if chain.count(b"-----BEGIN ") > chain.count(b"-----END "):  # The parser would skip an unfinished last block.
            raise Unreadable(f"the output of {self._name} is cut short: have it fail when one of its steps does")
        try:
            return parse_certificates(f"the output of {self._name}", chain)
        except BadFile as error:
            # Without a sign that anything was signed, asking again soon costs nothing.
            failure = Unreadable if b"-----BEGIN " in chain else CitadelError
            raise failure(f"{error}: have it print the new certificate and its chain, root included") from None

    async def check(self) -> str:
        return f"{self._find()} can be run; it was not, since it would sign"

    def _find(self) -> str:
        if found := shutil.which(self._name):
            return found
        if " " in self._name:
            raise CitadelError(f"there is no program {self._name!r}: it gets no shell or arguments, so use a script")
        raise CitadelError(f"{self._name} is missing or not executable: check the path and its permissions")

    async def _run(self, request: bytes, variables: dict[str, str]) -> tuple[int, dict[int, bytearray]]:
        try:
            process, run = await asyncio.get_running_loop().subprocess_exec(
                _Run, self._find(), env=os.environ | variables, start_new_session=True
            )
        except OSError as error:
            raise CitadelError(
                f"cannot run {self._name}: {error.strerror}; a script needs Unix line ends, no byte-order mark, "
                "and a first line such as #!/bin/sh whose interpreter exists"
            ) from None
        try:
            stdin: Any = process.get_pipe_transport(0)
            stdin.write(request)
            stdin.close()
            await run.ended.wait()
            if not run.overflowed:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await run.drained.wait()
            status = process.get_returncode()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.get_pid(), signal.SIGKILL)
            process.close()
        if run.overflowed or status is None:
            raise CitadelError(
                f"{self._name} printed over {MAX_OUTPUT_BYTES // 2**20} MiB: have it print only the chain"
            )
        return status, run.output


class _Run(asyncio.SubprocessProtocol):
    """Collects what one run prints, up to the limit on each stream."""

    def __init__(self) -> None:
        self.output = {_STDOUT: bytearray(), _STDERR: bytearray()}
        self.overflowed = False
        self.ended, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output[fd]) + len(data) > MAX_OUTPUT_BYTES:
            self.overflowed = True
            self.ended.set()
        else:
            self.output[fd] += data

    def process_exited(self) -> None:
        self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


def _reason(stderr: bytearray) -> str:
    for line in reversed(stderr.decode(errors="replace").splitlines()):
        if line.startswith(_REASON_MARK):
            return redact(line.removeprefix(_REASON_MARK))
    return (
        f"run it by hand to see why, or have it say so on standard error, in a line that starts with {_REASON_MARK!r}"
    )
