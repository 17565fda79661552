"""Turns a decode step into a speculative cycle when that pays, and settles it afterwards.

Until a cycle is read, its sequences are treated as if every draft had been accepted.
"""

import dataclasses
from collections.abc import Sequence as Listed

import numpy as np

from kapitsa_jax.engine.pacing import Pacer
from kapitsa_jax.engine.sequence import Allocation, Sequence
from kapitsa_jax.interface.device import Device, DraftRun, Result, Step
from kapitsa_jax.interface.stats import Stats


@dataclasses.dataclass(frozen=True, eq=False)
class Cycle:
    runs: list[DraftRun]
    allocations: list[Allocation]


class Speculator:
    def __init__(self, device: Device, stats: Stats) -> None:
        self.forced: int | None = None
        self._device = device
        self._capacity = device.capacity
        self._stats = stats
        self.pacer = Pacer(device.capacity)

    def choose(self, sequences: list[Sequence], batch_size: int) -> int | None:
        """Drafts for each sequence, or None if the next step cannot or need not be a cycle.

        `batch_size` also counts those that wait for a mask, and so is the same from step to step.
        A plain step needs positions, which pending drafts leave open: a cycle of none does not.
        """
        capacity, count = self._capacity, len(sequences)
        if count > capacity.cycle_sequences or any(map(_is_replaying, sequences)):
            return None
        drafts = self.pacer.choose(batch_size) if self.forced is None else self.forced
        drafts = min(drafts, capacity.most_drafts, capacity.cycle_rows // count - 1)
        return drafts if drafts or any(sequence.pending_drafts for sequence in sequences) else None

    def launch(self, sequences: list[Sequence], drafts: int, batch_size: int) -> tuple[Step, Cycle]:
        """Each sequence drafts no further than its pages reach."""
        cycle = Cycle([], [])
        for sequence in sequences:
            allocation = sequence.allocation
            assert allocation is not None
            if allocation.drafter_position != allocation.position:
                self._sync_drafter(sequence, allocation)
            made = min(sequence.wanted_drafts(drafts), allocation.room - 1)
            masks = sequence.draft_masks if made and sequence.constraint else None
            run = DraftRun(allocation.slot, made, allocation.table.pages, sequence.mask, masks)
            cycle.runs.append(run)
            cycle.allocations.append(allocation)
            sequence.sampled += made + 1
            allocation.position += made + 1
            sequence.pending_drafts += made
            sequence.in_flight += 1
        if any(run.drafts for run in cycle.runs):  # Or else the drafter does not run.
            for allocation in cycle.allocations:
                allocation.drafter_position = allocation.position
        whole = drafts and any(run.drafts == drafts for run in cycle.runs)
        self.pacer.launch(batch_size, drafts if whole else None)
        return self._device.speculate(cycle.runs), cycle

    def settle(
        self, cycle: Cycle, sequences: list[Sequence], results: Listed[Result], seconds: float
    ) -> None:
        counts = []
        for sequence, allocation, run, result in zip(
            sequences, cycle.allocations, cycle.runs, results, strict=True
        ):
            rejected = run.drafts - len(result.more)
            sequence.sampled -= rejected
            if allocation is sequence.allocation:
                allocation.position -= rejected
                allocation.drafter_position -= rejected
            sequence.pending_drafts -= run.drafts
            if run.drafts and not sequence.finished:
                counts.append((run.drafts, len(result.more)))
                self._stats.draft_cycles += 1
                self._stats.tokens_drafted += run.drafts
                self._stats.drafts_accepted += len(result.more)
        self.pacer.record(len(sequences), seconds, counts)

    def _sync_drafter(self, sequence: Sequence, allocation: Allocation) -> None:
        fed = np.array(sequence.generated[: allocation.position - sequence.length], np.int32)
        tokens = np.concatenate([sequence.request.prompt, fed])
        self._device.sync_drafter(
            allocation.slot, tokens, allocation.table.pages, allocation.drafter_position
        )
        allocation.drafter_position = allocation.position


def can_join_cycle(sequence: Sequence) -> bool:
    """A cycle needs its masks at once. And no first token waits for a drafter to be synced."""
    return bool(sequence.generated) and not sequence.awaits_mask


def must_wait(sequences: list[Sequence], drafts: int | None) -> bool:
    """Whether a step in flight has to be read first.

    A plain step needs its positions, and a drafter that has not followed needs all tokens but the
    last sampled.
    """
    if drafts is None:
        return any(sequence.pending_drafts for sequence in sequences)
    return any(
        s.allocation
        and s.allocation.drafter_position != s.allocation.position
        and s.sampled > len(s.generated) + 1
        for s in sequences
    )


def _is_replaying(sequence: Sequence) -> bool:
    return (
        sequence.allocation is not None
        and sequence.allocation.position < sequence.allocation.replay_until
    )
