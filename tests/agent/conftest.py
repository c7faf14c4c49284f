import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import grpc
import pytest
import structlog
from structlog.testing import capture_logs

from citadel.agent import renewal, run
from citadel.agent.settings import AgentSettings
from tests.agent.clients import Sds
from tests.agent.scripted_ca import ScriptedCa


@pytest.fixture(autouse=True)
def logs():
    structlog.reset_defaults()
    with capture_logs() as lines:
        yield lambda event: [line for line in lines if line["event"] == event]
    assert [line for line in lines if line["event"] == "agent_fault"] == []


@pytest.fixture
def ca(tmp_path):
    scripted = ScriptedCa(tmp_path / "ca-root.pem").start()
    yield scripted
    scripted.stop()


@pytest.fixture
def settings(ca, tmp_path):
    (tmp_path / "token").write_text("shop/web\n")
    with tempfile.TemporaryDirectory(prefix="sds") as shallow:
        socket = Path(shallow, "run", "agent.sock")
        yield AgentSettings(ca_addr=ca.address, ca_root=ca.root_file, token_file=tmp_path / "token", socket=socket)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as exits:
        yield exits


@pytest.fixture
def start(settings, stack, monkeypatch):
    """Runs an agent in this process, with these changes to its settings. It looks around 50 times a second."""
    for module in (renewal, run):
        monkeypatch.setattr(module, "TICK", timedelta(milliseconds=20))

    async def start(wait=True, **changes):
        agent = await stack.enter_async_context(run.running_agent(replace(settings, **changes)))
        if wait:
            await agent.first_identity()
        return agent

    return start


@pytest.fixture
def connect(settings, stack):
    """Each call makes a connection of its own."""

    def connect():
        channel = grpc.aio.insecure_channel(f"unix:{settings.socket}", [("grpc.use_local_subchannel_pool", 1)])
        stack.push_async_callback(channel.close)
        return Sds(channel)

    return connect
