"""The head of a prefix, which is computed forwards while a load brings the rest backwards.

No split is fixed. Each step takes a share of the blocks that are still unread away from the load,
so the two ends meet wherever their true speeds put them, and wrong rates cost a step or two.
"""

import math

from kapitsa_jax.cache.index import ResumePlan
from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.interface.device import Capacity
from kapitsa_jax.store.files import Clock
from kapitsa_jax.tiers.loader import PageLoad, pages_between_polls

# Where reading alone would have won, steps are short, since a new request waits for two of them.
_IDLE_STEP_SECONDS = 0.03


class Head:
    def __init__(
        self, plan: ResumePlan, load: PageLoad, capacity: Capacity, rates: Rates, clock: Clock
    ) -> None:
        self.depth = plan.base  # How far the steps launched so far take it.
        self._plan = plan
        self._load = load
        self._capacity = capacity
        self._rates = rates
        self._clock = clock
        self._started = clock.monotonic()
        self._last_step = 0  # In blocks.

    @property
    def tail(self) -> int:
        """The depth after which the load brings all blocks. Without its snapshot it is no use."""
        return self._plan.depth - max(self._load.size - self._capacity.snapshot_pages, 0)

    @property
    def is_whole(self) -> bool:
        """Whether it is the whole prefix, so that the slot has the state and needs no snapshot."""
        return self.depth == self._plan.depth

    @property
    def has_met(self) -> bool:
        return self.is_whole or (self._load.done and self.depth == self.tail)

    def next_blocks(self, idle: bool, in_flight: bool) -> int:
        """The most blocks to compute now. `idle`: no other sequence has use for the device."""
        load, plan = self._load, self._plan
        if load.failed:
            return self.tail - self.depth
        if not (idle or plan.head == "always"):
            return 0
        unread, unattended = load.unread, pages_between_polls(self._capacity)
        # A load that falls behind its tier's rate, or stalls, is judged by its own.
        own = (self._clock.monotonic() - self._started) / (load.size - unread + unattended)
        read = max(self._page_seconds(), own)
        compute = self._rates.prefill_seconds(self.depth, self.depth + 1)
        if not compute:
            return 0
        # As many as would be computed, after the step in flight, just as the others are read.
        queued = self._last_step * compute if in_flight else 0.0
        share = (unread * read - queued) / (read + compute)
        # The loop waits for each step, and meanwhile the load must not run dry.
        seconds = min(unattended * read, math.inf if plan.head == "always" else _IDLE_STEP_SECONDS)
        blocks = int(min(share, max(seconds / compute, 1)))
        return min(max(blocks, 0 if in_flight else 1), unread, plan.depth - self.depth)

    def advance(self, position: int) -> int:
        """Takes the end of a launched step. Gives how many pages the load need no longer bring."""
        self._last_step, self.depth = (
            position // BLOCK_TOKENS - self.depth,
            position // BLOCK_TOKENS,
        )
        return max(self.depth - self.tail, 0)

    def _page_seconds(self) -> float:
        if self._plan.source == "remote":
            return self._rates.fetch.seconds(1)
        return self._rates.read.seconds(self._capacity.page_bytes)
