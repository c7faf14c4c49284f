import os

import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given
from hypothesis import strategies as st

from citadel._proto.secret_pb2 import Secret
from citadel.agent.catalog import UnknownSecret, watch_secret
from citadel.agent.output import write_identity
from citadel.files import write_file
from citadel.pki.keys import key_pem
from tests.agent.clients import leaf_in, roots_in, until
from tests.agent.scripted_ca import Root, pem


@pytest.fixture
def mounted(tmp_path):
    write_identity(tmp_path / "mounted", Root().identity())
    return tmp_path / "mounted"


async def test_file_secrets_follow_a_swapped_volume(start, connect, mounted):
    await start(secret_folders=(mounted,))
    names = [f"file-cert:{mounted}/cert-chain.pem~{mounted}/key.pem", f"file-root:{mounted}/root-cert.pem"]
    stream = await connect().subscribe(*names)
    assert list(await stream.receive()) == names
    new = Root().identity()
    write_identity(mounted, new)
    received = {}
    while len(received) < len(names):  # Each is pushed once its files have been read.
        received |= await stream.receive()
    certificate, roots = map(received.get, names)
    assert (leaf_in(certificate), roots_in(roots)) == (new.chain[0], set(new.roots))


async def test_a_pair_is_served_only_once_it_is_there_and_matches(start, connect, mounted, logs):
    await start(secret_folders=(mounted,))
    first, second = Root().identity(), Root().identity()
    name = f"file-cert:{mounted}/tls.crt~{mounted}/tls.key"
    stream = await connect().subscribe(name)
    await until(lambda: logs("file_unusable"))
    write_file(mounted / "tls.crt", pem(*first.chain).encode())
    write_file(mounted / "tls.key", key_pem(first.key))
    assert leaf_in((await stream.receive())[name]) == first.chain[0]

    write_file(mounted / "tls.crt", pem(*second.chain).encode())
    await until(lambda: "is not the key of" in logs("file_unusable")[-1]["cause"])
    assert leaf_in((await connect().fetch(name))[name]) == first.chain[0]
    write_file(mounted / "tls.key", key_pem(second.key))
    assert leaf_in((await stream.receive())[name]) == second.chain[0]


@pytest.mark.parametrize("path", ["mounted-2/key.pem", "mounted/../mounted-2/key.pem", "mounted/link"])
def test_a_file_outside_the_listed_folders_is_refused(tmp_path, mounted, path):
    write_identity(tmp_path / "mounted-2", Root().identity())
    (mounted / "link").symlink_to(tmp_path / "mounted-2/key.pem")
    for name in (f"file-root:{tmp_path / path}", f"file-cert:{mounted}/cert-chain.pem~{tmp_path / path}"):
        with pytest.raises(UnknownSecret, match="--secret-folder"):
            watch_secret(name, [mounted])


def test_a_link_that_is_later_pointed_outside_is_not_followed(tmp_path, mounted):
    write_identity(tmp_path / "outside", Root().identity())
    files = watch_secret(f"file-root:{mounted}/link", [mounted])
    (mounted / "link").symlink_to(tmp_path / "outside/root-cert.pem")
    assert (files.poll(), files.value) == (False, None)
    assert "--secret-folder" in files.problem


def test_a_root_secret_never_carries_a_key_and_a_pipe_is_not_opened(mounted):
    identity = Root().identity()
    (mounted / "both.pem").write_bytes(key_pem(identity.key) + pem(*identity.roots).encode())
    os.mkfifo(mounted / "pipe")
    both, pipe = (watch_secret(f"file-root:{mounted / name}", [mounted]) for name in ("both.pem", "pipe"))
    assert (both.poll(), pipe.poll()) == (True, False)
    assert Secret.FromString(both.value.message).validation_context.trusted_ca.inline_bytes.decode() == pem(
        *identity.roots
    )


@given(st.sampled_from(["", "file-cert:", "file-root:"]), st.text() | st.text("~/.a"))
def test_with_no_folder_listed_every_name_is_refused(prefix, rest):
    with pytest.raises(UnknownSecret):
        watch_secret(prefix + rest, [])


async def test_a_crl_is_pushed_when_it_appears_kept_when_damaged_and_cleared_when_emptied(
    ca, start, connect, tmp_path, mounted, logs
):
    path, crl = tmp_path / "ca-crl.pem", ca.root.crl(7).public_bytes(Encoding.PEM)
    await start(crl_file=path, secret_folders=(mounted,))
    stream = await connect().subscribe("ROOTCA")

    async def pushed():
        context = (await stream.receive())["ROOTCA"].validation_context
        return context.crl.inline_bytes if context.HasField("crl") else None

    assert await pushed() is None
    write_file(path, crl)
    assert await pushed() == crl
    (unrelated,) = (await connect().fetch(f"file-root:{mounted}/root-cert.pem")).values()
    assert not unrelated.validation_context.HasField("crl")
    write_file(path, crl[:100])
    await until(lambda: logs("file_unusable"))
    assert (await connect().fetch("ROOTCA"))["ROOTCA"].validation_context.crl.inline_bytes == crl
    write_file(path, b"")
    assert await pushed() is None


async def test_the_systems_roots_are_served_with_no_flag_less_any_damaged_one(start, connect, tmp_path, monkeypatch):
    first, second, bundle = Root().certificate, Root().certificate, tmp_path / "system.pem"
    bundle.write_text(pem(first))
    monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
    await start()
    stream = await connect().subscribe("file-root:system")
    assert roots_in((await stream.receive())["file-root:system"]) == {first}
    write_file(bundle, f"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n{pem(second)}".encode())
    assert roots_in((await stream.receive())["file-root:system"]) == {second}
