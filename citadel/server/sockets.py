"""Reaches gRPC's sockets through the process's open files, as gRPC can neither list, close nor pause a connection."""

import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
import sys
import termios
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

Peer = tuple[str, int]
NO_PEER: Peer = ("", 0)
_RECEIVED = slice(128, 136)  # tcpi_bytes_received, in Linux's tcp_info
_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
# Classic BPF: load a word or a byte, mask it, jump if equal, and return how much of the packet to keep.
_WORD, _BYTE, _AND, _EQUAL, _KEEP = 0x20, 0x30, 0x54, 0x15, 0x06
_IP_HEADER = 0xFFF00000
_SOURCE_OFFSET = {4: 12, 6: 8}


class Link(NamedTuple):
    """One accepted connection, or a listening socket, which has `NO_PEER`."""

    descriptor: int
    port: int
    peer: Peer
    received: int = 0
    """All the bytes that the peer has sent, where the system tells."""
    unread: bool = False
    """gRPC has not got round to some of them."""


def links_on(ports: Collection[int]) -> list[Link]:
    links = []
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 (there may be tens of thousands)
        with suppress(OSError):  # It is no socket, or has just been closed.
            borrowed = socket.socket(type=socket.SOCK_STREAM, proto=0, fileno=descriptor)
            try:
                if (port := _port_of(borrowed)) in ports:
                    peer = _peer_of(borrowed)
                    unread = peer != NO_PEER and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
                    links.append(Link(descriptor, port, peer, _received_by(borrowed), unread))
            finally:
                borrowed.detach()
    return links


def cut(link: Link) -> None:
    with suppress(OSError), _opened(link) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def pause(link: Link, addresses: Iterable[str]) -> None:
    """Has Linux drop what exactly these addresses send to the socket. TCP sends it again, so they are only delayed."""
    if sys.platform != "linux":
        return
    with suppress(OSError), _opened(link) as copy:
        if steps := [step for address in addresses for step in _dropping(address)]:
            steps.append((_KEEP, 0, 0, 0xFFFFFFFF))
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
            copy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)))
        else:
            copy.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)


def _dropping(address: str) -> Iterator[tuple[int, int, int, int]]:
    """Yields the steps that drop this address's packets. A failed comparison jumps past the last of them."""
    source = ipaddress.ip_address(address)
    words = [word for (word,) in struct.iter_unpack("!I", source.packed)]
    yield from ((_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_EQUAL, 0, 2 * len(words) + 1, source.version << 4))
    for index, word in enumerate(words):
        yield _WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSET[source.version] + 4 * index
        yield _EQUAL, 0, 2 * (len(words) - index) - 1, word
    yield _KEEP, 0, 0, 0


@contextmanager
def _opened(link: Link) -> Iterator[socket.socket]:
    """gRPC's threads may have given the number to another file by now. A copy cannot change once it is checked."""
    descriptor = os.dup(link.descriptor)
    try:
        copy = socket.socket(type=socket.SOCK_STREAM, proto=0, fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    with copy:
        if _port_of(copy) != link.port or _peer_of(copy) != link.peer:
            raise OSError("the connection has ended")
        yield copy


def _port_of(opened: socket.socket) -> int:
    name = opened.getsockname()
    return name[1] if isinstance(name, tuple) else 0


def _peer_of(opened: socket.socket) -> Peer:
    """Names it as gRPC does, which takes IPv4 callers on an IPv6 socket."""
    try:
        address, port, *_ = opened.getpeername()
    except OSError:
        if not opened.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise
        return NO_PEER
    return address.removeprefix("::ffff:").partition("%")[0], port


def _received_by(opened: socket.socket) -> int:
    if sys.platform != "linux":
        return 0
    return int.from_bytes(opened.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)[_RECEIVED], sys.byteorder)
