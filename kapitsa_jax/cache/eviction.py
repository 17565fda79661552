"""The eviction order of every tier: the greatest age divided by worth goes first."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from kapitsa_jax.cache.nodes import Checkpoint

# A checkpoint's worth: the chance of a hit, times the compute that it saves per byte.
type Policy = Callable[[Checkpoint[Any]], float]

# Chances of a hit, relative to the end of a conversation that has not come back yet.
_PARTIAL = 1 / 1024
_OLD = 1 / 8
_RETURNING = 2.0
_SHARED = 4.0  # Or an anchor, which is likely to become shared.

_CLASSES_PER_DOUBLING = 2
_YOUNGEST = 1e-3  # Seconds. Lets worth decide among checkpoints of this very moment.


def compute_per_byte(checkpoint: Checkpoint[Any]) -> float:
    """The engine's policy. An old checkpoint is always worth less than those that follow it."""
    if checkpoint.usage.partial:
        return _PARTIAL
    fallback = checkpoint.above
    # Old checkpoints go first, so no other can count on them.
    while fallback is not None and fallback.old and not checkpoint.old:
        fallback = fallback.above
    saved = checkpoint.depth - (fallback.depth if fallback else 0)
    return _chance(checkpoint) * saved / (saved + len(checkpoint.snapshot))


def _chance(checkpoint: Checkpoint[Any]) -> float:
    if checkpoint.old:
        return _OLD
    if checkpoint.shared or checkpoint.usage.anchor:
        return _SHARED
    return _RETURNING if checkpoint.usage.turns else 1.0


def least_recently_used(checkpoint: Checkpoint[Any]) -> float:
    """Plain LRU, to compare with."""
    return 1.0


def staleness(used: float, worth: float, now: float) -> float:
    return (max(now - used, 0.0) + _YOUNGEST) / worth


class Ranking[P]:
    """Checkpoints in eviction order.

    That order changes as time passes, but not among equal worths. So worths are rounded into
    classes, each a heap by last use, and the heaps are merged on demand.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._heaps: dict[float, list[tuple[float, int]]] = {}
        self._tickets: dict[Checkpoint[P], int] = {}
        self._live: dict[int, Checkpoint[P]] = {}  # A heap item with another ticket is void.
        self._counter = itertools.count()
        self._void = 0

    def update(self, checkpoint: Checkpoint[P]) -> None:
        self.discard(checkpoint)
        if checkpoint.below and not checkpoint.snapshot:
            return  # Evicting it would free nothing.
        steps = round(math.log2(self._policy(checkpoint)) * _CLASSES_PER_DOUBLING)
        heap = self._heaps.setdefault(2 ** (steps / _CLASSES_PER_DOUBLING), [])
        ticket = self._tickets[checkpoint] = next(self._counter)
        self._live[ticket] = checkpoint
        heapq.heappush(heap, (checkpoint.usage.used, ticket))

    def discard(self, checkpoint: Checkpoint[P]) -> None:
        ticket = self._tickets.pop(checkpoint, None)
        if ticket is None:
            return
        del self._live[ticket]
        self._void += 1
        if self._void > len(self._live) + 64:
            self._void = 0
            for heap in self._heaps.values():
                heap[:] = sorted(item for item in heap if item[1] in self._live)

    def order(self, now: float) -> Iterator[Checkpoint[P]]:
        """Yields the first to go first. Any change to the ranking ends the iterator's use."""
        frontier: list[tuple[float, int, float, int]] = []

        def visit(worth: float, index: int) -> None:
            if index < len(self._heaps[worth]):
                used, ticket = self._heaps[worth][index]
                heapq.heappush(frontier, (-staleness(used, worth, now), ticket, worth, index))

        for worth, heap in self._heaps.items():
            while heap and heap[0][1] not in self._live:
                heapq.heappop(heap)
                self._void -= 1
            visit(worth, 0)
        while frontier:
            _, ticket, worth, index = heapq.heappop(frontier)
            if ticket in self._live:
                yield self._live[ticket]
            visit(worth, 2 * index + 1)
            visit(worth, 2 * index + 2)
