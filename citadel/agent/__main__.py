"""The process that `citadel agent` turns into. Its first argument is a pipe that holds its settings."""

import asyncio
import gc
import os
import pickle
import sys

from citadel.memory import do_without_rich, share_one_heap

do_without_rich()

from citadel.agent.run import running_agent  # noqa: E402
from citadel.agent.settings import AgentSettings  # noqa: E402
from citadel.errors import CitadelError  # noqa: E402
from citadel.logs import configure_logs  # noqa: E402
from citadel.tasks import run_until_signalled  # noqa: E402


async def serve(settings: AgentSettings) -> None:
    async with running_agent(settings):
        await asyncio.Event().wait()


def main() -> None:
    with os.fdopen(int(sys.argv[1]), "rb") as pipe:
        settings, log_level = pickle.load(pipe)
    share_one_heap()
    configure_logs(log_level)
    gc.freeze()  # collections need not walk the imported modules
    try:
        run_until_signalled(serve(settings))
    except CitadelError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
