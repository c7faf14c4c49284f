"""The command line that every benchmark has."""

import argparse
import os
import sys

import pytest

from bench.generator import LoadFailed


def parser_of(module, description, *sizes):
    """Each size is a flag, its default, the least that it may be, and its help."""
    form = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(f"python -m {module}", description=description, formatter_class=form)
    for flag, default, least, text in sizes:
        parser.add_argument(flag, type=_at_least(least), default=default, metavar="N", help=f"{text} (%(default)s)")
    return parser


def run(main, options):
    """`main` returns whether every target was met."""
    os.environ.setdefault("MALLOC_ARENA_MAX", "1")  # The servers that are started from here run as in the image.
    try:
        sys.exit(0 if main(options) else 1)
    # The test bed skips or fails when a program is missing.
    except (LoadFailed, pytest.skip.Exception, pytest.fail.Exception) as error:
        sys.exit(str(error))


def _at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"give {least} or more")
        return int(text)

    return number
