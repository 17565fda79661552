"""Rows whose forward pass has been launched, and whose sampler waits for a mask.

A mask needs the last token on the host, and a forward pass needs it only on the device. So the
token is read, and the mask computed, while the pass runs.
"""

import dataclasses

from kapitsa_jax.engine.sequence import Allocation, Sequence
from kapitsa_jax.interface.device import Forward, Row, Step
from kapitsa_jax.store.files import Clock


@dataclasses.dataclass(frozen=True, eq=False)
class _Held:
    sequence: Sequence
    allocation: Allocation
    samples: bool  # False if the row replays a token.

    @property
    def is_gone(self) -> bool:
        """Whether the sequence has ended or been paused. Its slot may be another's by now."""
        return self.sequence.allocation is not self.allocation

    @property
    def lacks_mask(self) -> bool:
        constraint = self.sequence.constraint
        return self.samples and not self.is_gone and bool(constraint and constraint.mask is None)


class Deferred:
    """One forward pass. All steps before it must be read before any of its rows is sampled."""

    def __init__(
        self, forward: Forward, sequences: list[Sequence], rows: list[Row], launched: float
    ) -> None:
        self.launched = launched
        self.late = False  # The rows that are left have missed their turn.
        self._forward = forward
        self._held: dict[int, _Held] = {}
        for index, (sequence, row) in enumerate(zip(sequences, rows, strict=True)):
            assert sequence.allocation is not None
            sequence.allocation.deferred = True
            self._held[index] = _Held(sequence, sequence.allocation, row.sample)

    @property
    def done(self) -> bool:
        return not self._held

    @property
    def has_work(self) -> bool:
        """Until it is late, a step waits for its masks, and wakes sooner than a poll would."""
        return not (self.late and all(held.lacks_mask for held in self._held.values()))

    def wait(self, clock: Clock, seconds: float) -> None:
        """Until all masks are ready, or at most so long."""
        deadline = clock.monotonic() + seconds
        for held in self._held.values():
            if held.lacks_mask and (constraint := held.sequence.constraint):
                constraint.wait(max(deadline - clock.monotonic(), 0))

    def drop_gone(self) -> bool:
        """Forgets the rows of sequences that no longer run. True if there were any."""
        gone = [self._held.pop(i) for i, held in list(self._held.items()) if held.is_gone]
        for held in gone:
            held.sequence.in_flight -= 1
            held.sequence.sampled -= held.samples
        return bool(gone)

    def sample(self) -> tuple[Step, list[Sequence]] | None:
        """Launches the sampler for the rows that have their masks, if any. The others stay."""
        self.late = True
        ready = {
            i: self._held.pop(i) for i, held in list(self._held.items()) if not held.lacks_mask
        }
        if not ready:
            return None
        for held in ready.values():
            held.allocation.deferred = False
        step = self._forward.sample({i: held.sequence.mask for i, held in ready.items()})
        return step, [held.sequence for held in ready.values()]
