"""Chooses how many tokens to draft, from measured acceptance and step times. It moves no bit."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable

from kapitsa_jax.engine.device import Capacity

_LENGTHS = (15, 7, 3, 1)
_TRIAL_SHARE = 0.008  # Of decoding time, what may be lost on trying the other choices.
_MEMORY = 0.96  # What a step leaves of the weight of older evidence.
_DOUBT = 0.3  # Cycles' worth of belief that a draft fares as the one before it did.
_MOST_CREDIT = 0.002  # Seconds.


@dataclasses.dataclass
class _Cost:
    seconds: float = 0.0  # The median of the recent ones: a delay of the host skews two.
    measured: int = 0  # At which step, last.
    recent: collections.deque[float] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=5)
    )


class Pacer:
    """Takes the length that gives most tokens a second, and now and then tries another.

    Each step earns a small share of its time as credit, and a trial pays for the time it lost.
    So a useless drafter costs that share, and one that starts to be right is soon noticed.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._tried = [0.0] * capacity.most_drafts  # For each place: cycles that got that far.
        self._accepted = [0.0] * capacity.most_drafts
        self._tokens = [1.0] * (capacity.most_drafts + 1)  # Expected of a cycle, by its drafts.
        self._costs: dict[int, dict[int, _Cost]] = {}  # By load, then by drafts.
        self._steps = self._last_cycle = 0
        self._credit = 0.0
        self._trial: tuple[int, int] | None = None  # Load and drafts, until it has been timed.

    def choose(self, sequences: int) -> int:
        """Drafts for each of so many sequences; 0 for a plain step."""
        load, costs = _load(sequences), self._choices(sequences)
        if len(costs) == 1 or not costs[0].seconds:
            return 0
        best = self._best(costs)
        if self._credit > 0 and (self._trial is None or self._trial[0] != load):
            others = (drafts for drafts in costs if drafts != best)
            self._trial = load, min(others, key=lambda drafts: costs[drafts].measured)
        return self._trial[1] if self._trial and self._trial[0] == load else best

    def record(self, drafts: int, seconds: float, runs: Iterable[tuple[int, int]], n: int) -> None:
        """Takes a step of `n` sequences, with each one's numbers of drafts made and accepted."""
        costs = self._choices(n)
        self._steps += 1
        if len(costs) == 1 or drafts not in costs:
            return
        best, tokens = self._best(costs), 1 + self._learn(runs) / n if drafts else 1.0
        self._credit += _TRIAL_SHARE * seconds
        if drafts != best and costs[best].seconds:
            self._credit -= seconds - tokens * costs[best].seconds / self._tokens[best]
        self._credit = min(self._credit, _MOST_CREDIT)
        cost = costs[drafts]
        cost.recent.append(seconds)
        cost.seconds, cost.measured = statistics.median_low(cost.recent), self._steps
        if self._trial == (_load(n), drafts):
            self._trial = None

    def _choices(self, sequences: int) -> dict[int, _Cost]:
        load, capacity = _load(sequences), self._capacity
        if load not in self._costs:
            fits = load <= capacity.cycle_sequences
            most = min(capacity.most_drafts, capacity.cycle_rows // load - 1) if fits else 0
            self._costs[load] = {n: _Cost() for n in (0, *(min(n, most) for n in _LENGTHS))}
        return self._costs[load]

    def _best(self, costs: dict[int, _Cost]) -> int:
        timed = (drafts for drafts, cost in costs.items() if cost.seconds)
        return min(timed, key=lambda n: costs[n].seconds / self._tokens[n], default=0)

    def _learn(self, runs: Iterable[tuple[int, int]]) -> int:
        """Gives the number of drafts accepted."""
        fade, self._last_cycle = _MEMORY ** (self._steps - self._last_cycle), self._steps
        tried = self._tried = [count * fade for count in self._tried]
        accepted = self._accepted = [count * fade for count in self._accepted]
        total = 0
        for made, right in runs:
            total += right
            for place in range(min(made, right + 1)):
                tried[place] += 1
                accepted[place] += place < right
        chance, reach = 0.0, 1.0
        for place in range(len(tried)):
            chance = (accepted[place] + _DOUBT * chance) / (tried[place] + _DOUBT)
            reach *= chance
            self._tokens[place + 1] = self._tokens[place] + reach
        return total


def _load(sequences: int) -> int:
    """Steps cost about the same up to the next power of two."""
    return 1 << (sequences - 1).bit_length()
