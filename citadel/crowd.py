"""Chooses whom a full listener drops. Turning newcomers away would let the first to come keep all others out."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable
from typing import TypeVar

_Holder = TypeVar("_Holder")


def crowded_out(holders: Iterable[tuple[_Holder, str, int]], room: int) -> list[_Holder]:
    """Takes each holder with its address and its size, and returns those that must go for the rest to fit in `room`.

    The address that holds most always loses next. Within an address, and between equal ones, the earlier goes first.
    """
    held: Counter[str] = Counter()
    queues: dict[str, deque[tuple[_Holder, int]]] = {}
    for holder, address, size in holders:
        held[address] += size
        queues.setdefault(address, deque()).append((holder, size))
    largest = [(-size, order, address) for order, (address, size) in enumerate(held.items())]
    heapq.heapify(largest)
    excess, dropped = held.total() - room, []
    while excess > 0:
        negated, order, address = largest[0]
        holder, size = queues[address].popleft()
        heapq.heapreplace(largest, (negated + size, order, address))
        excess -= size
        dropped.append(holder)
    return dropped
