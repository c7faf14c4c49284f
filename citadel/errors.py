"""The errors that cross package boundaries. The command line and the gRPC service each translate them once."""


class CitadelError(Exception):
    """Something an operator can mend. The message names the cause and the fix, and holds no secret."""


class Forbidden(CitadelError):
    """The caller lacks the right to read something."""


def unexpected(error: Exception) -> str:
    """Describes an error that nobody foresaw. Its own text may hold anything, a key included, so it is left out."""
    return f"unexpected {type(error).__name__}"


class Refusal(CitadelError):
    """Why one request gets no certificate. `reason` is a stable code for metrics and audit lines."""

    def __init__(self, reason: str, detail: str, fix: str = "") -> None:
        super().__init__(f"{detail}: {fix}" if fix else detail)
        self.reason = reason
        self.detail = detail
        self.fix = fix


class Unauthenticated(Refusal):
    """The caller is unknown, or may not have this identity. It is told nothing but a request ID."""


class InvalidRequest(Refusal):
    """The request is wrong, and sending it again will not help."""


class Unavailable(Refusal):
    """The CA cannot decide or sign just now. The same request may succeed later, or on another replica."""


class Overloaded(Refusal):
    """Too much work is in progress."""


class CannotSign(Refusal):
    """The signing material is unusable until an operator acts."""
