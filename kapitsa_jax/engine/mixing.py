"""Decides which replies ride in a prefill step, and when a prompt waits for another to join it.

A mixed step reads the weights once for its prompts and its replies, and moves no bit of either.
"""

from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.engine.sequence import Sequence
from kapitsa_jax.interface.device import Capacity
from kapitsa_jax.tiers.manager import CacheManager

# A mixed step takes longer than a decode step however short its prompt is. So where prompts come
# often, a lone one lets up to this many decode steps go first.
_GATHER_STEPS = 8
_OFTEN = 1 / 6  # Prompts a step.
_DECAY = 0.98  # Each step multiplies the weight of older ones by this.


class Mixing:
    def __init__(self, capacity: Capacity, cache: CacheManager) -> None:
        self._least = capacity.least_mixed_rows
        self._most_tokens = capacity.step_tokens // 2  # Of a prompt that leaves room for another.
        self._cache = cache
        self._rate = 0.0  # Prompts completed a step, lately.
        self._waited = 0

    def riders(self, replies: list[Sequence]) -> list[Sequence]:
        """Each has a page for its row. One that would have to pause another for it stays behind."""
        return list(filter(self._has_room, self._able(replies)))

    def gathers(self, prompts: list[Sequence], replies: list[Sequence]) -> bool:
        """Whether a decode step should go first. A prompt that has begun does not wait."""
        first = prompts[0]
        if len(prompts) > 1 or self._waited >= _GATHER_STEPS or self._rate < _OFTEN:
            return False
        assert first.allocation is not None
        position, plan = first.allocation.position, first.allocation.table.plan
        begun = position != plan.depth * BLOCK_TOKENS
        short = first.length - position <= self._most_tokens
        return short and not begun and bool(self._able(replies))

    def note_decode(self, prompts_wait: bool) -> None:
        self._rate *= _DECAY
        self._waited = self._waited + 1 if prompts_wait else 0

    def note_prefill(self, completed: int) -> None:
        self._rate = self._rate * _DECAY + completed * (1 - _DECAY)
        self._waited = 0

    def _able(self, replies: list[Sequence]) -> list[Sequence]:
        """Those whose next row is known in full, if they are enough."""
        if not 0 < self._least <= len(replies):
            return []
        able = [s for s in replies if not (s.awaits_mask or s.pending_drafts or s.request.forced)]
        return able if len(able) >= self._least else []

    def _has_room(self, sequence: Sequence) -> bool:
        assert sequence.allocation is not None
        return sequence.allocation.room > 0 or self._cache.grow(sequence.allocation.table)
