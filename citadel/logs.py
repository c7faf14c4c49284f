"""Log lines go to standard error: JSON, unless a person is watching."""

import sys

import structlog
from structlog.typing import Processor


def configure_logs(level: str = "info") -> None:
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
    ]
    if sys.stderr.isatty():
        # Values are quoted, so a caller's text cannot drive the terminal, and tracebacks show no local variables.
        plain = structlog.dev.plain_traceback
        processors.append(structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=plain))
    else:
        processors += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
