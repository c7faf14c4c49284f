import os
import shutil
import socket
import stat
from pathlib import Path

import grpc
import pytest

from citadel.agent import listener
from citadel.errors import CitadelError
from tests.agent.clients import until
from tests.testbed.agent import SDS
from tests.testbed.http2 import still_open


@pytest.mark.parametrize(("changes", "mode"), [({}, 0o600), ({"socket_mode": 0o666}, 0o666)])
async def test_the_socket_has_its_mode_and_answers_before_it_can_be_seen(start, settings, monkeypatch, changes, mode):
    rename, seen = Path.replace, []

    def watched_rename(draft, target):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(10)
            probe.connect(str(draft))
            settings_frame = probe.recv(9)[3] == 4
        seen.append((target.exists(), settings_frame, stat.S_IMODE(draft.stat().st_mode)))
        return rename(draft, target)

    monkeypatch.setattr(Path, "replace", watched_rename)
    await start(**changes)
    assert seen == [(False, True, mode)]
    assert list(settings.socket.parent.iterdir()) == [settings.socket]


@pytest.mark.parametrize("remove", [Path.unlink, lambda path: shutil.rmtree(path.parent)])
async def test_a_socket_that_disappears_is_bound_again(start, connect, settings, logs, remove):
    await start()
    remove(settings.socket)
    await until(lambda: logs("socket_rebound"))
    assert list(await connect().fetch("default")) == ["default"]


async def test_a_dead_socket_is_replaced_and_ours_is_removed_at_exit(start, stack, settings):
    settings.socket.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(settings.socket))
    assert (await start()).unready() is None
    await stack.aclose()
    assert list(settings.socket.parent.iterdir()) == []


async def test_a_second_agent_leaves_the_first_ones_socket_alone(start, connect):
    await start()
    with pytest.raises(CitadelError, match="another process is serving"):
        await start()
    assert await connect().fetch("default")


async def test_a_path_that_another_server_takes_is_reported_and_regained_when_it_is_free(start, settings):
    agent = await start()
    with socket.socket(socket.AF_UNIX) as other:
        settings.socket.unlink()
        other.bind(str(settings.socket))
        other.listen()
        assert "another process" in await until(agent.unready)
    await until(lambda: agent.unready() is None)


async def test_a_bad_path_gets_one_message_and_loses_no_file(start, settings):
    with pytest.raises(CitadelError, match="is not a socket"):
        await start(socket=settings.token_file)
    with pytest.raises(CitadelError, match="cannot listen on"):
        await start(socket=settings.token_file / "agent.sock")
    with pytest.raises(CitadelError, match="too long"):
        await start(socket=settings.socket.with_name("s" * 100))
    assert settings.token_file.read_text() == "shop/web\n"


async def test_a_relative_path_with_unusual_characters_works(start, settings, monkeypatch):
    monkeypatch.chdir(settings.socket.parents[1])
    await start(socket=Path("a b%20?#é/s"))
    assert Path("a b%20?#é/s").is_socket()


async def test_the_socket_bounds_its_connections_and_serves_those_that_it_has(start, connect, settings, stack):
    await start()
    proxy = connect()
    await proxy.fetch("default")
    crowd = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(300)]
    for each in crowd:
        each.connect(str(settings.socket))
    await until(lambda: still_open(crowd) < 256, timeout=5)
    assert await proxy.fetch("default")


async def test_a_connection_that_says_nothing_is_closed(start, settings, monkeypatch):
    assert listener._OPTIONS["grpc.server_handshake_timeout_ms"] <= 30_000
    monkeypatch.setitem(listener._OPTIONS, "grpc.server_handshake_timeout_ms", 200)
    await start()
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(settings.socket))
        await until(lambda: not still_open([silent]))


async def test_a_call_that_never_sends_its_request_is_ended(start, connect, monkeypatch):
    monkeypatch.setattr("citadel.agent.calls.REQUEST_SECONDS", 0.1)
    await start()
    methods = [f"{SDS}/{name}" for name in ("FetchSecrets", "StreamSecrets", "DeltaSecrets")]
    methods += [f"/SpiffeWorkloadAPI/{name}" for name in ("FetchX509SVID", "FetchJWTSVID")]
    for method in methods:
        call = connect().channel.stream_stream(method)(timeout=10)
        assert (await call.code(), await call.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, "no request came")


async def test_the_socket_bounds_its_calls(start, connect, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CALLS", 2)
    await start()
    streams = [await connect().subscribe("default") for _ in range(2)]
    for stream in streams:
        await stream.receive()
    with pytest.raises(grpc.aio.AioRpcError, match="RESOURCE_EXHAUSTED"):
        await connect().fetch("default")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to any group")
async def test_a_socket_that_admits_a_group_has_its_folders(start, settings):
    settings.socket.parent.mkdir(exist_ok=True)
    os.chown(settings.socket.parent, 0, 4003)
    await start(socket_mode=0o660)
    assert settings.socket.stat().st_gid == 4003
