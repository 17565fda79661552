"""Gives a sequence a slot, pages and its cached state, and takes them back."""

import numpy as np

from kapitsa_jax.cache.index import ResumePlan
from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.cache.pool import Pool
from kapitsa_jax.engine.sequence import Allocation, Sequence, Suspension
from kapitsa_jax.interface.device import Device
from kapitsa_jax.interface.images import rotary_shift
from kapitsa_jax.tiers.manager import CacheManager


class Admission:
    def __init__(self, device: Device, cache: CacheManager) -> None:
        self.slots = Pool(device.capacity.slots)
        self.suspended = 0
        self._device = device
        self._cache = cache

    def admit(self, sequence: Sequence, plan: ResumePlan) -> bool:
        """Puts a sequence in a free slot, unless running ones hold the pages that it needs."""
        # With a page to spare for each running sequence, the newcomer is not paused at once.
        table = self._cache.allocate(sequence.lookup, plan, sequence.blocks, len(self.slots.lent))
        if table is None:
            return False
        [slot] = self.slots.take(1)
        sequence.allocation = Allocation(slot, table, plan.base * BLOCK_TOKENS)
        if table.load is None:
            self._start(sequence, sequence.allocation)
        elif table.head:
            self._assign(sequence, sequence.allocation)
            self._restore(sequence.allocation)
        return True

    def finish_load(self, sequence: Sequence, allocation: Allocation) -> bool:
        """Starts a sequence whose load is done. False if that failed."""
        if loaded := self._cache.finish_load(allocation.table):
            self._start(sequence, allocation)
        return loaded

    def join_ends(self, allocation: Allocation) -> None:
        """Moves a sequence whose head has met its load to the end of the cached prefix."""
        self._cache.join_ends(allocation.table)
        self._restore(allocation)
        allocation.position = allocation.table.plan.depth * BLOCK_TOKENS

    def suspend(self, sequence: Sequence) -> bool:
        """Frees a slot by moving its state into pages. False if there are none for that."""
        allocation = sequence.allocation
        assert allocation is not None
        if not self._cache.suspend(allocation.table):
            return False
        self._device.suspend(allocation.slot, allocation.table.incoming)
        sequence.suspension = Suspension(allocation.table, allocation.position)
        self.suspended += 1
        self._vacate(sequence, allocation)
        return True

    def resume(self, sequence: Sequence) -> None:
        """Puts a suspended sequence, whose steps have all been read, in a free slot."""
        suspension, sequence.suspension = sequence.suspension, None
        assert suspension is not None
        self.suspended -= 1
        [slot] = self.slots.take(1)
        table, known = suspension.table, sequence.length + len(sequence.generated)
        sequence.allocation = Allocation(slot, table, min(suspension.position, known - 1))
        self._assign(sequence, sequence.allocation)
        self._device.resume(slot, table.incoming, rotary_shift(sequence.request.images))
        self._cache.resume(table)

    def release(self, sequence: Sequence) -> None:
        """Takes back whatever a sequence holds."""
        if allocation := sequence.allocation:
            self._cache.free(allocation.table)
            self._vacate(sequence, allocation)
        elif sequence.suspension:
            self._cache.free(sequence.suspension.table)
            sequence.suspension = None
            self.suspended -= 1

    def _vacate(self, sequence: Sequence, allocation: Allocation) -> None:
        sequence.allocation = None
        self.slots.give([allocation.slot])
        allocation.position = -1  # Sequences that wait for its prefix see this, and stop waiting.

    def _start(self, sequence: Sequence, allocation: Allocation) -> None:
        self._assign(sequence, allocation)
        self._restore(allocation)
        allocation.position = allocation.table.plan.depth * BLOCK_TOKENS

    def _restore(self, allocation: Allocation) -> None:
        if snapshot := allocation.table.snapshot:
            self._device.restore(allocation.slot, snapshot)

    def _assign(self, sequence: Sequence, allocation: Allocation) -> None:
        request, generated = sequence.request, np.array(sequence.generated, np.int32)
        self._device.assign(allocation.slot, request.sampling, request.prompt, generated)
        allocation.replay_until = sequence.length + len(generated)
