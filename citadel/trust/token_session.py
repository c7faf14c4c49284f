"""Sessions with PKCS#11 tokens. One call runs at a time, and any failure makes the next one start afresh."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from citadel.errors import CitadelError, Unavailable
from citadel.files import read_secret
from citadel.trust.token_uri import TokenUri

try:
    import pkcs11
    from pkcs11.exceptions import PinIncorrect, PKCS11Error
except ImportError:
    raise CitadelError(
        "keys in a token need the pkcs11 extra: install Citadel with `pip install '.[pkcs11]'`"
    ) from None

_WAIT_SECONDS = 3
_lock = threading.Lock()
_sessions: dict[TokenUri, Any] = {}
_modules: dict[str, Any] = {}
_wrong_pins: set[tuple[TokenUri, bytes]] = set()


@contextmanager
def token_session(uri: TokenUri) -> Iterator[Any]:
    token = uri.without_key()
    if not _lock.acquire(timeout=_WAIT_SECONDS):
        raise _unavailable(uri, "it is not answering")
    try:
        if token not in _sessions:
            _sessions[token] = _log_in(token)
        yield _sessions[token]
    except PKCS11Error as error:
        _forget(token.module_path)
        raise _unavailable(uri, f"{type(error).__name__} {error}".strip()) from None
    finally:
        _lock.release()


def _log_in(uri: TokenUri) -> Any:
    try:
        pin = read_secret(Path(uri.pin_file))
    except CitadelError as error:
        raise _unavailable(uri, str(error)) from None
    # Tokens lock after a few wrong PINs, so the same wrong one is never tried twice.
    if (uri, pin) in _wrong_pins:
        raise _unavailable(uri, f"the PIN in {uri.pin_file} is wrong")
    if uri.module_path not in _modules:
        _modules[uri.module_path] = pkcs11.lib(uri.module_path)
    module = _modules[uri.module_path]
    module.initialize()
    tokens = [token for token in module.get_tokens() if set(uri.token) <= _attributes(token).items()]
    if len(tokens) != 1:
        raise PKCS11Error(f"the URI matches {len(tokens)} tokens")
    # A login is shared by all of a process's sessions with one token, and a second one is an error.
    for session in _sessions.values():
        if session.token == tokens[0]:
            return session
    try:
        return tokens[0].open(rw=not tokens[0].flags & pkcs11.TokenFlag.WRITE_PROTECTED, user_pin=pin.decode("latin-1"))
    except PinIncorrect:
        _wrong_pins.add((uri, pin))
        raise PKCS11Error(f"the PIN in {uri.pin_file} is wrong") from None


def _attributes(token: Any) -> dict[str, str]:
    serial = token.serial.decode(errors="replace").strip()
    return {"token": token.label, "serial": serial, "manufacturer": token.manufacturer_id, "model": token.model}


def _forget(module_path: str) -> None:
    """A module finds a token that has come back only when it is initialised again."""
    for uri in [uri for uri in _sessions if uri.module_path == module_path]:
        del _sessions[uri]
    if module_path in _modules:
        with suppress(PKCS11Error):
            _modules[module_path].finalize()


def _unavailable(uri: TokenUri, cause: str) -> Unavailable:
    return Unavailable("token_unavailable", f"cannot use {uri} ({cause})", "check the token, its module and its PIN")
