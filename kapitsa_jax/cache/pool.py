"""Numbered things to lend: pages and slots."""

import heapq
from collections.abc import Iterable


class Pool:
    """Lends the lowest numbers first, since on a CPU a page never used costs no memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.lent: set[int] = set()
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - len(self.lent)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        taken = []
        for _ in range(count):
            number = heapq.heappop(self._returned) if self._returned else len(self.lent)
            self.lent.add(number)
            taken.append(number)
        return taken

    def give(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.lent.remove(number)
            heapq.heappush(self._returned, number)
