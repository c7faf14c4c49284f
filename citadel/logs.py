"""Log lines go to standard error: JSON, unless a person is watching."""

import atexit
import io
import sys

import structlog
from structlog.typing import FilteringBoundLogger, Processor

from citadel.log_buffer import LogBuffer

_DRAIN_SECONDS = 5
_buffer: LogBuffer | None = None


def log_to_stderr() -> None:
    """Keeps a command's log lines out of its standard output, which is where structlog writes by default."""
    # Python has no sys.stderr if the descriptor was closed, and structlog would then fall back to standard output.
    stream = sys.stderr or io.StringIO()
    structlog.configure(
        processors=_processors(stream.isatty()),
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )


def configure_logs(level: str = "info") -> None:
    """Sets up a long-running process's log. From here on, no write to standard error can block or fail."""
    global _buffer
    processors = _processors(sys.stderr.isatty())
    _buffer = LogBuffer(sys.stderr.fileno(), _report_loss)
    atexit.register(_buffer.drain, _DRAIN_SECONDS)
    # Libraries' logging, warnings and tracebacks all end here. They get a stream of their own, so that an unfinished
    # line of theirs cannot run into one of ours.
    sys.stderr = _lines_to(_buffer)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(_lines_to(_buffer)),
        cache_logger_on_first_use=True,
    )


def audit_logger() -> FilteringBoundLogger:
    """A logger that no --log-level silences."""
    logger: FilteringBoundLogger = structlog.wrap_logger(None, wrapper_class=structlog.make_filtering_bound_logger(0))
    return logger


def log_problem() -> str | None:
    return _buffer.problem() if _buffer else None


def log_lines_lost() -> int:
    return _buffer.lines_lost if _buffer else 0


async def log_written() -> None:
    """Waits, briefly and only while the log keeps up, until the lines so far have left the process."""
    if _buffer:
        await _buffer.written()


def _processors(terminal: bool) -> list[Processor]:
    common: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso", utc=True)]
    if terminal:
        # Values are quoted, so a caller's text cannot drive the terminal, and tracebacks show no local variables.
        plain = structlog.dev.plain_traceback
        return [*common, structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=plain)]
    return [*common, structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]


def _lines_to(buffer: LogBuffer) -> io.TextIOWrapper:
    return io.TextIOWrapper(buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True)


def _report_loss(lines: int) -> None:
    structlog.get_logger().error("log lines were lost while the log was stuck", lines=lines)
