"""Reaches gRPC's sockets through the process's open files, as gRPC can neither list, close nor pause a connection."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
import termios
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

Peer = tuple[str, int]
NO_PEER: Peer = ("", 0)
_RECEIVED = slice(128, 136)  # tcpi_bytes_received, in Linux's tcp_info
_TCP_MD5SIG = 14
_UNKNOWN_KEY = os.urandom(16)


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


def pause(link: Link, address: str, *, paused: bool) -> bool:
    """Has Linux drop what this address sends to the socket. TCP sends it again, so it is only delayed.

    The socket is told to expect TCP signatures under a key that nobody has. Unlike a packet filter, that needs no
    capability. Returns False if the system cannot do it.
    """
    if sys.platform != "linux":
        return False
    source, key = ipaddress.ip_address(address), _UNKNOWN_KEY if paused else b""
    with suppress(OSError), _opened(link) as copy:
        if copy.family == socket.AF_INET6:
            mapped = source if source.version == 6 else ipaddress.IPv6Address(f"::ffff:{source}")
            sockaddr = struct.pack("H6x16s", copy.family, mapped.packed)
        elif source.version == 4:
            sockaddr = struct.pack("H2x4s", copy.family, source.packed)
        else:
            return True
        try:
            copy.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG, struct.pack("128s2xH4x80s", sockaddr, len(key), key))
        except OSError:
            return False
    return True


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
