"""What keeps a long-lived process small. The sizes themselves are measured in bench/."""

import os
import platform
import subprocess
import sys

import pytest

from bench.usage import heap_mib
from citadel.agent.output import write_identity
from citadel.memory import release_unused
from tests.agent.scripted_ca import Root

COUNT_HEAPS = """
import ctypes, threading
from citadel.memory import share_one_heap
share_one_heap()
thread = threading.Thread(target=bytearray, args=(10_000,))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")


@needs_glibc
@pytest.mark.parametrize(("chosen", "heaps"), [({}, 1), ({"MALLOC_ARENA_MAX": "4"}, 2)])
def test_threads_share_one_heap_unless_the_operator_chose_a_number(chosen, heaps):
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"} | chosen
    done = subprocess.run([sys.executable, "-c", COUNT_HEAPS], env=env, capture_output=True, text=True, check=True)
    assert done.stderr.count("Arena") == heaps


@needs_glibc
def test_pages_freed_in_the_middle_of_the_heap_go_back_to_the_system():
    blocks = [b"x" * 50_000 for _ in range(1000)]
    blocks = blocks[::10]
    before = heap_mib(os.getpid())
    release_unused()
    assert heap_mib(os.getpid()) < before - 20


def test_a_rotation_interns_no_new_name(tmp_path, monkeypatch):
    identity, names, intern = Root().identity(), set(), sys.intern
    monkeypatch.setattr(sys, "intern", lambda name: names.add(name) or intern(name))
    for _ in range(2):
        write_identity(tmp_path, identity)
    before = set(names)
    write_identity(tmp_path, identity)
    assert names == before
