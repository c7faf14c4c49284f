"""Sessions with HSMs, through PKCS#11.

A call into a module cannot be interrupted, and may never return. So each module has one thread, which nothing waits
for without a limit: not a request, the replica's loop, a command, or the end of the process.
"""

import ctypes
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from citadel.errors import CitadelError, Unavailable
from citadel.files import read_secret
from citadel.keys.hsm_uri import HsmUri

try:
    import pkcs11
    from pkcs11.exceptions import NoSuchKey, PinIncorrect, PinInvalid, PinLenRange, PKCS11Error
except ImportError:
    raise CitadelError("keys in an HSM need the pkcs11 extra: install Citadel with `pip install '.[pkcs11]'`") from None

_LOGIN_SECONDS = 6
_Result = TypeVar("_Result")
_modules: dict[str, "_Module"] = {}
_modules_lock = threading.Lock()


def in_session(uri: HsmUri, work: Callable[[Any], _Result], seconds: float) -> _Result:
    """Runs `work` on a session that is logged in, twice if that turns out to be stale. Raises `Unavailable`."""
    with _modules_lock:
        if uri.module_path not in _modules:
            _modules[uri.module_path] = _Module(uri.module_path)
        module = _modules[uri.module_path]
    try:
        return module.call(uri.without_key(), work, seconds)
    except TimeoutError:
        cause = "it is not answering"
    except NoSuchKey:
        cause = "the HSM has no such private key"
    except (PKCS11Error, CitadelError, OSError) as error:
        cause = str(error) or type(error).__name__
    raise Unavailable("token_unavailable", f"cannot use {uri} ({cause})", "check the HSM, its module and its PIN")


class _Module:
    def __init__(self, path: str) -> None:
        self._path = path
        self._library: Any = None
        self._sessions: dict[HsmUri, Any] = {}
        self._wrong_pins: set[tuple[HsmUri, str, int]] = set()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], HsmUri, Callable[[Any], Any], float]] = queue.SimpleQueue()
        self._due: float | None = None
        """When the call in progress should have ended."""
        threading.Thread(target=self._run, name="pkcs11", daemon=True).start()

    def call(self, hsm: HsmUri, work: Callable[[Any], _Result], seconds: float) -> _Result:
        if (due := self._due) and time.monotonic() > due:
            raise TimeoutError
        seconds += 0 if hsm in self._sessions else _LOGIN_SECONDS
        result: Future[_Result] = Future()
        self._jobs.put((result, hsm, work, seconds))
        try:
            return result.result(seconds)
        finally:
            result.cancel()

    def _run(self) -> None:
        while True:
            result, hsm, work, seconds = self._jobs.get()
            if result.set_running_or_notify_cancel():
                self._due = time.monotonic() + seconds
                try:
                    result.set_result(self._do(hsm, work))
                except Exception as error:
                    result.set_exception(error)
                self._due = None

    def _do(self, hsm: HsmUri, work: Callable[[Any], _Result]) -> _Result:
        if hsm in self._sessions:
            try:
                return work(self._sessions[hsm])
            except PKCS11Error:
                self._reset()
        try:
            self._sessions[hsm] = self._log_in(hsm)
            return work(self._sessions[hsm])
        except PKCS11Error:
            self._reset()
            raise

    def _log_in(self, uri: HsmUri) -> Any:
        pin_file = Path(uri.pin_file)
        try:
            pin = read_secret(pin_file).decode()
        except UnicodeDecodeError:
            raise CitadelError(f"{pin_file} is not Unicode text: save it as UTF-8") from None
        attempt = uri, pin, pin_file.stat().st_mtime_ns
        spaces = ", perhaps by the spaces around it" if pin != pin.strip() else ""
        wrong = CitadelError(f"the PIN in {pin_file} is wrong{spaces}, and is not tried again until that file changes")
        if attempt in self._wrong_pins:  # An HSM locks itself after a few wrong PINs.
            raise wrong
        self._library = pkcs11.lib(self._path)
        tokens = [token for token in self._library.get_tokens() if set(uri.token) <= _attributes(token).items()]
        if len(tokens) != 1:
            raise PKCS11Error(f"the URI matches {len(tokens) or 'no'} tokens")
        (token,) = tokens
        # A login is shared by all of a process's sessions with one HSM, and a second one is an error.
        for session in self._sessions.values():
            if session.token == token:
                return session
        try:
            return token.open(rw=not token.flags & pkcs11.TokenFlag.WRITE_PROTECTED, user_pin=pin)
        except (PinIncorrect, PinInvalid, PinLenRange):
            self._wrong_pins.add(attempt)
            self._reset()  # the session that failed to log in is still open
            raise wrong from None

    def _reset(self) -> None:
        """Closes the module, which finds an HSM that has come back only when it is initialised again."""
        self._sessions.clear()
        if self._library is None or not self._library.initialized:
            return
        # python-pkcs11 keeps the GIL through this one call, so a module that hung in it would stop the whole process.
        with suppress(AttributeError):
            ctypes.CDLL(self._path).C_Finalize(None)
        with suppress(PKCS11Error):
            self._library.finalize()


def _attributes(token: Any) -> dict[str, str]:
    serial = token.serial.decode(errors="replace").strip()
    return {"token": token.label, "serial": serial, "manufacturer": token.manufacturer_id, "model": token.model}
