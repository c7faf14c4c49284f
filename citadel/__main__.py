"""The entry point."""

import signal
import sys


def main() -> None:
    # Importing a server takes a second, in which SIGHUP would end it. `run_until_signalled` lets the signal through.
    if sys.argv[1:2] in (["serve"], ["agent"], ["dev"]):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from citadel.cli import app

    app.main()


if __name__ == "__main__":
    main()
