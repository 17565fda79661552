"""Shares the slots evenly among tenants, and each tenant's among its groups of requests."""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable

from kapitsa_jax.engine.sequence import Sequence

_TURN_SECONDS = 1.0  # How long a tenant keeps its only slot while another has none.
_TENANT = operator.attrgetter("tenant")
_GROUP = operator.attrgetter("group")


class Shares:
    """Who holds how many slots, at one moment."""

    def __init__(self, running: list[Sequence]) -> None:
        self._tenants = collections.Counter(map(_TENANT, running))
        self._groups = collections.Counter(map(_GROUP, running))
        self._running = running.copy()

    def order(self, waiting: list[Sequence]) -> list[Sequence]:
        """The order of admission for sequences that are given by rank."""
        by_group = _in_turns(waiting, _GROUP, self._groups)
        return _in_turns(by_group, _TENANT, self._tenants)

    def heaviest(self) -> Sequence:
        """The youngest sequence of the largest group of the tenant that holds most."""
        return self._by_weight[-1]

    def over_share(self, newcomer: Sequence) -> Sequence | None:
        """A running sequence whose slot would make the shares more even if the newcomer had it."""
        top, own = self._top, self._heaviest.get(newcomer.tenant)
        if top and self._tenants[top.tenant] > self._tenants[newcomer.tenant] + 1:
            return top
        if own and self._groups[own.group] > self._groups[newcomer.group] + 1:
            return own
        return None

    def out_of_turn(self, newcomer: Sequence, now: float) -> Sequence | None:
        """With more tenants than slots they take turns. Gives a sequence whose turn is over."""
        longest = self._longest
        if longest is None or self._tenants[newcomer.tenant]:
            return None
        return longest if now - longest.since >= _TURN_SECONDS else None

    # Admission into free slots needs none of these.

    @functools.cached_property
    def _by_weight(self) -> list[Sequence]:
        return sorted(self._running, key=self._weight)

    @functools.cached_property
    def _heaviest(self) -> dict[str, Sequence]:
        """By tenant. One whose state is still being loaded has nothing to save."""
        return {s.tenant: s for s in self._by_weight if not s.is_loading}

    @functools.cached_property
    def _top(self) -> Sequence | None:
        return max(self._heaviest.values(), key=self._weight, default=None)

    @functools.cached_property
    def _longest(self) -> Sequence | None:
        return min(self._heaviest.values(), key=lambda s: s.since, default=None)

    def _weight(self, sequence: Sequence) -> tuple[int, int, tuple[bool, int]]:
        return self._tenants[sequence.tenant], self._groups[sequence.group], sequence.rank


def _in_turns(
    sequences: Iterable[Sequence],
    owner: Callable[[Sequence], Hashable],
    held: collections.Counter[Hashable],
) -> list[Sequence]:
    """Sorts by how many slots the owner would hold before each one, then by rank."""
    counts, turns = dict(held), {}
    for sequence in sequences:
        name = owner(sequence)
        counts[name] = turn = counts.get(name, 0) + 1
        turns[sequence] = (sequence.request.background, turn, sequence.rank)
    return sorted(turns, key=turns.__getitem__)
