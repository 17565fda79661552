"""Cuts prompts into the spans of a prefill step, and shares what that step computes."""

import dataclasses

import numpy as np

from kapitsa_jax.cache.keys import BLOCK_TOKENS, blocks_for
from kapitsa_jax.engine.embeddings import Embeddings
from kapitsa_jax.engine.sequence import Allocation, Sequence, resume_limit
from kapitsa_jax.interface.device import Capacity, Span
from kapitsa_jax.interface.requests import Tokens
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.tiers.manager import CacheManager


@dataclasses.dataclass(frozen=True, eq=False)
class ScheduledSpan:
    sequence: Sequence
    allocation: Allocation
    span: Span

    @property
    def end(self) -> int:
        return self.span.start + len(self.span.tokens)


class Prefiller:
    def __init__(
        self, capacity: Capacity, cache: CacheManager, embeddings: Embeddings, stats: Stats
    ) -> None:
        self._embeddings = embeddings
        self._capacity = capacity
        self._cache = cache
        self._stats = stats

    def pack(
        self, sequences: list[Sequence], seconds: float | None, mixed: bool
    ) -> list[ScheduledSpan]:
        """Fills one step from the sequences in order, to last about `seconds` at most."""
        capacity = self._capacity
        blocks, checkpoints = capacity.step_tokens // BLOCK_TOKENS, capacity.step_checkpoints
        pieces: list[ScheduledSpan] = []
        for sequence in sequences[: capacity.step_spans]:
            assert sequence.allocation is not None
            token_seconds = self._cache.rates.token_seconds(sequence.allocation.position, mixed)
            block_seconds = BLOCK_TOKENS * (token_seconds or 0)
            allowed = blocks
            if seconds is not None and block_seconds:
                allowed = min(blocks, max(int(seconds / block_seconds), 0 if pieces else 1))
            if allowed == 0:
                break
            pieces.append(piece := self.cut(sequence, sequence.allocation, allowed, checkpoints))
            blocks -= blocks_for(len(piece.span.tokens))
            checkpoints -= len(piece.span.checkpoints)
            if seconds is not None:
                seconds -= blocks_for(len(piece.span.tokens)) * block_seconds
            if piece.span.checkpoints and not checkpoints:
                break
        return pieces

    def cut(
        self, sequence: Sequence, allocation: Allocation, blocks: int, checkpoints: int
    ) -> ScheduledSpan:
        """The next span of a prompt, within so many blocks and checkpoints."""
        start, table = allocation.position, allocation.table
        if table.head:
            blocks = min(blocks, allocation.head_blocks)
        end = min(start + blocks * BLOCK_TOKENS, sequence.length)
        snapshots = {}
        if checkpoints:
            due = self._cache.due_checkpoints(table, start, end)
            if len(due) > checkpoints:
                end = (due[checkpoints] - 1) * BLOCK_TOKENS
            # The deepest matters most, should there not be pages for all.
            for depth in reversed(due[:checkpoints]):
                if pages := self._cache.allocate_snapshot():
                    snapshots[depth * BLOCK_TOKENS] = pages
        table.extend(blocks_for(end))
        span = Span(
            slot=allocation.slot,
            start=start,
            tokens=sequence.request.prompt[start:end],
            pages=table.pages[: blocks_for(end)],
            checkpoints=dict(sorted(snapshots.items())),
            sample=end == sequence.length and sequence.sampled == 0 < sequence.max_tokens,
            forced=next(iter(sequence.request.forced), -1),
            scored=_scored(sequence, end),
            candidates=sequence.request.candidates if end == sequence.length else (),
            mask=sequence.mask,
            image_inputs=self._embeddings.image_inputs(sequence, start, end),
        )
        return ScheduledSpan(sequence, allocation, span)

    def commit(self, piece: ScheduledSpan) -> None:
        """Call it after the launch. Device calls run in order, so the pages can be shared now."""
        sequence, allocation, span = piece.sequence, piece.allocation, piece.span
        allocation.position = piece.end
        sequence.sampled += span.sample
        if span.scored is not None:
            sequence.unscored = piece.end + 1
            sequence.lookup.limit = resume_limit(sequence.length, sequence.unscored)
        self._cache.commit(allocation.table, piece.end, span.checkpoints)
        self._stats.tokens_computed += len(span.tokens)
        self._stats.checkpoints += len(span.checkpoints)


def _scored(sequence: Sequence, end: int) -> Tokens | None:
    """The unscored prompt tokens that a span ending at `end` predicts."""
    tokens = sequence.request.prompt[sequence.unscored : end + 1]
    if len(tokens) == 0:
        return None
    return np.append(tokens, np.int32(-1)) if end == sequence.length else tokens
