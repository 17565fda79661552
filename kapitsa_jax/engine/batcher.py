"""Decides what each step holds, for the sequences that the scheduler lets run."""

import collections
import dataclasses
import math
from typing import Literal

from kapitsa_jax.cache.keys import BLOCK_TOKENS, blocks_for, tenant_tag
from kapitsa_jax.engine import forcing
from kapitsa_jax.engine.deferral import Deferred
from kapitsa_jax.engine.embeddings import Embeddings
from kapitsa_jax.engine.mixing import Mixing
from kapitsa_jax.engine.prefill import Prefiller, ScheduledSpan
from kapitsa_jax.engine.scheduler import Scheduler
from kapitsa_jax.engine.sequence import Allocation, Sequence
from kapitsa_jax.engine.speculation import Cycle, Speculator, can_join_cycle, must_wait
from kapitsa_jax.errors import NON_FINITE, RequestError
from kapitsa_jax.interface.device import Device, Row, Step
from kapitsa_jax.interface.requests import Output, Token
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store.files import Clock
from kapitsa_jax.tiers.manager import CacheManager

# While others decode, a prefill step lasts this long, or a few of their steps if that is more.
_STALL_SECONDS = 0.06
_STALL_STEPS = 4
# Decode steps are queued this far ahead. A short one takes nearly as long to launch as to run, so
# with only one in hand any delay of the host would leave the device idle.
_QUEUE_SECONDS = 0.007
_QUEUE_SECONDS_BESIDE_COPIES = 0.025
# A step's sampler waits this long for its masks, or this share of a step if that is more.
_MASK_SECONDS = 0.001
_MASK_STEPS = 0.3
_LONE_MASK_SECONDS = 0.01  # With nobody to hold up. A late row would teach the pacer nothing.


@dataclasses.dataclass(eq=False)
class _InFlight:
    """A step that has been launched and not read."""

    step: Step
    sequences: list[Sequence]  # Empty for the vision tower's step.
    pieces: list[ScheduledSpan]  # Those of its first sequences. Any others decode.
    launched: float
    cycle: Cycle | None = None
    ended: float | None = None
    timed: bool = True  # False if its time says nothing about a decode step's.


class Batcher:
    """Launches steps ahead of the device, and reads their results in order."""

    def __init__(
        self, scheduler: Scheduler, device: Device, cache: CacheManager, clock: Clock, stats: Stats
    ) -> None:
        self.speculator = Speculator(device, stats)
        self._scheduler = scheduler
        self._device = device
        self._capacity = device.capacity
        self._cache = cache
        self._clock = clock
        self._stats = stats
        self._embeddings = Embeddings(device, stats)
        self._prefiller = Prefiller(device.capacity, cache, self._embeddings, stats)
        self._mixing = Mixing(device.capacity, cache)
        self._flights: collections.deque[_InFlight] = collections.deque()
        self._deferred: list[Deferred] = []
        self._decode_next = False
        self._force_next = False
        self._encode_next = True
        self._awaits_pixels = False  # Nothing can be launched until an image's pixels arrive.
        self._oldest_next = False
        self._last_end = 0.0

    @property
    def has_work(self) -> bool:
        """Whether `step` has more to do than to poll copies."""
        if self._flights or (self._scheduler.may_admit and self._scheduler.waiting):
            return True
        if any(deferred.has_work for deferred in self._deferred):
            return True
        if self._awaits_pixels:
            return False
        return any(
            s.allocation and not s.allocation.table.load and not s.awaits_mask
            for s in self._scheduler.running
        )

    def cancel(self, sequence: Sequence) -> None:
        self._keep_progress(sequence)
        self._scheduler.finish(sequence)

    def suspend(self, sequence: Sequence) -> None:
        self._sample_deferred()
        self._scheduler.suspend(sequence)

    def erase_images(self, tenant: str) -> None:
        self._embeddings.erase(tenant_tag(tenant))

    def step(self) -> list[Output]:
        if self._flights and self._flights[0].ended is None and self._flights[0].step.ready():
            self._flights[0].ended = self._clock.monotonic()
        self._sample_deferred()
        self._scheduler.finish_loads()
        if self._scheduler.admission_is_due:
            while victim := self._scheduler.background_victim():
                self._keep_progress(victim)
                self._scheduler.requeue(victim)
            self._scheduler.admit()
        if self._launch():
            unread = self._lookahead()
        else:
            unread = max(len(self._flights) - 1, 0) if self._scheduler.running else 0
        outputs: list[Output] = []
        while len(self._flights) > unread:
            self._read(self._flights.popleft(), outputs)
        return outputs

    def _lookahead(self) -> int:
        """How many steps may stay unread. A grammar's next mask waits for its last token."""
        if self._deferred and not self._deferred[-1].late:
            return 0
        step = self._cache.rates.decode.seconds(1)
        copies = self._cache.copying
        ahead = _QUEUE_SECONDS_BESIDE_COPIES if copies else _QUEUE_SECONDS
        most = min(self._capacity.lookahead, 1 + int(ahead / step)) if step else 1
        if most == 1 or any(flight.pieces or not flight.sequences for flight in self._flights):
            return 1
        return 1 if any(sequence.constraint for sequence in self._scheduler.running) else most

    def _sample_deferred(self) -> None:
        """A row whose mask is late is sampled in a later step, and its neighbours go on."""
        for deferred in self._deferred:
            if on_time := not deferred.late:
                share = self._cache.rates.decode.seconds(_MASK_STEPS)
                alone = len(self._scheduler.sequences) == 1
                deferred.wait(
                    self._clock, max(_LONE_MASK_SECONDS if alone else _MASK_SECONDS, share)
                )
            self._scheduler.may_admit |= deferred.drop_gone()
            if sampled := deferred.sample():
                self._flights.append(_InFlight(*sampled, [], deferred.launched, timed=on_time))
                if on_time:
                    self.speculator.pacer.launch(self._batch_size(), 0)
        self._deferred = [deferred for deferred in self._deferred if not deferred.done]

    def _keep_progress(self, sequence: Sequence) -> None:
        """Before a prefill is interrupted, computes one more block to leave a checkpoint."""
        allocation = sequence.allocation
        if allocation is None or allocation.table.load or not self._capacity.snapshot_pages:
            return
        depth = allocation.position // BLOCK_TOKENS
        end = (depth + 1) * BLOCK_TOKENS
        encoded = self._embeddings.covers(sequence, allocation.position, end)
        if allocation.table.last_checkpoint < depth and end < sequence.length and encoded:
            allocation.table.checkpoints.setdefault(depth + 1, False)
            self._prefill([self._prefiller.cut(sequence, allocation, blocks=1, checkpoints=1)], [])

    # What a step holds.

    def _launch(self) -> bool:
        self._awaits_pixels = False
        running = self._scheduler.running
        if self._flights and running and running[0].request.background:
            return False  # So a new request waits for one background step at most.
        prompts, replies = [], []
        for sequence in running:
            allocation = sequence.allocation
            if allocation is None or sequence.awaits_load or allocation.deferred:
                continue
            if sequence.awaits_mask and not _can_defer(sequence, allocation):
                continue
            if allocation.position < sequence.length:
                prompts.append(sequence)
            elif sequence.sampled < sequence.max_tokens:
                replies.append(sequence)
        if prompts and not (
            replies and (self._decode_next or self._mixing.gathers(prompts, replies))
        ):
            if self._prefill_or_encode(prompts, replies):
                return True
            self._awaits_pixels = not replies
        if replies:
            self._decode_next = False
            self._mixing.note_decode(prompts_wait=bool(prompts))
        return bool(replies) and self._force_or_decode(replies)

    def _prefill_or_encode(self, prompts: list[Sequence], replies: list[Sequence]) -> bool:
        """Launches a step of prefill, or of the vision tower. If both have work, they alternate."""
        stall = max(_STALL_SECONDS, self._cache.rates.decode.seconds(_STALL_STEPS))
        seconds = stall if replies or prompts[0].request.background else None
        ready = self._embeddings.review(prompts)
        if len(ready) < len(prompts) and (self._encode_next or not ready):
            tokens, launched = self._capacity.step_tokens, self._clock.monotonic()
            if seconds is not None and (each := self._cache.rates.token_seconds(0)):
                tokens = min(tokens, math.ceil(seconds / each))
            if step := self._embeddings.encode(tokens):
                self._flights.append(_InFlight(step, [], [], launched))
                self._stats.encoder_steps += 1
                self._encode_next, self._decode_next = False, True
                return True
        if ready:
            riders = self._mixing.riders(replies)
            self._encode_next, self._decode_next = True, not riders or len(riders) < len(replies)
            self._prefill(self._pack(ready, seconds, bool(riders)), riders)
        return bool(ready)

    def _pack(
        self, prompts: list[Sequence], seconds: float | None, mixed: bool
    ) -> list[ScheduledSpan]:
        """Short prompts go first, but the oldest is never left out of two steps in a row."""
        oldest = prompts[0]
        prompts.sort(key=lambda s: (not (self._oldest_next and s is oldest), _tokens_left(s)))
        pieces = self._prefiller.pack(prompts, seconds, mixed)
        self._oldest_next = all(piece.sequence is not oldest for piece in pieces)
        return pieces

    def _prefill(self, pieces: list[ScheduledSpan], riders: list[Sequence]) -> None:
        launched, spans = self._clock.monotonic(), [piece.span for piece in pieces]
        rows = [self._row(sequence) for sequence in riders]
        step = self._device.mixed(spans, rows) if rows else self._device.prefill(spans)
        for piece in pieces:
            self._prefiller.commit(piece)
            piece.sequence.in_flight += 1
        sequences = [piece.sequence for piece in pieces] + riders
        self._flights.append(_InFlight(step, sequences, pieces, launched))
        self._mixing.note_prefill(sum(piece.end == piece.sequence.length for piece in pieces))
        self._stats.prefill_steps += 1
        self._stats.mixed_steps += bool(rows)
        self._scheduler.may_admit = True

    def _force_or_decode(self, replies: list[Sequence]) -> bool:
        """If some replies are forced and some sampled, their steps alternate."""
        forced = [sequence for sequence in replies if sequence.request.forced]
        if not forced:
            return self._decode(replies)
        self._force_next = len(forced) == len(replies) or not self._force_next
        if self._force_next:
            return self._force(forced)
        return self._decode([sequence for sequence in replies if not sequence.request.forced])

    def _force(self, replies: list[Sequence]) -> bool:
        packed = forcing.pack(replies, self._capacity)
        for sequence, rows in packed:
            if sequence.allocation and sequence.allocation.room < rows:
                self._grow(sequence, sequence.allocation)
        runs = {s: forcing.next_run(s, rows, self._stats) for s, rows in packed if s.allocation}
        if runs:
            launched, step = self._clock.monotonic(), self._device.force(list(runs.values()))
            self._flights.append(_InFlight(step, list(runs), [], launched, timed=False))
            self._stats.decode_steps += 1
        return bool(runs)

    def _batch_size(self) -> int:
        return sum(
            bool(s.allocation and s.allocation.position >= s.length)
            for s in self._scheduler.running
        )

    def _decode(self, replies: list[Sequence]) -> bool:
        batch_size = self._batch_size()
        drafts = self.speculator.choose(replies, batch_size)
        if drafts is not None:
            replies = list(filter(can_join_cycle, replies))
            drafts = self.speculator.choose(replies, batch_size) if replies else None
        if must_wait(replies, drafts):
            return False
        for sequence in replies:
            allocation = sequence.allocation
            wanted = sequence.wanted_drafts(drafts) if drafts else 0
            if allocation and allocation.room <= wanted and not self._grow(sequence, allocation):
                return False
        sequences = [sequence for sequence in replies if sequence.allocation]
        if not sequences:
            return False
        launched = self._clock.monotonic()
        if drafts is not None:
            step, cycle = self.speculator.launch(sequences, drafts, batch_size)
            self._flights.append(_InFlight(step, sequences, [], launched, cycle))
        elif any(sequence.awaits_mask for sequence in sequences):
            rows = [self._row(sequence) for sequence in sequences]
            self._deferred.append(Deferred(self._device.forward(rows), sequences, rows, launched))
        else:
            step = self._device.decode([self._row(sequence) for sequence in sequences])
            self.speculator.pacer.launch(batch_size, 0)
            self._flights.append(_InFlight(step, sequences, [], launched))
        self._stats.decode_steps += 1
        return True

    def _grow(self, sequence: Sequence, allocation: Allocation) -> bool:
        """Finds a sequence its next page, pausing others for it, though not for drafts.

        False if only the cycle in flight can tell whether it needs one.
        """
        while sequence.allocation and not self._cache.grow(allocation.table):
            if allocation.room or sequence.pending_drafts:
                return bool(allocation.room)
            self._scheduler.make_room()
        return True

    def _row(self, sequence: Sequence) -> Row:
        allocation = sequence.allocation
        assert allocation is not None
        position = allocation.position
        allocation.position += 1
        sequence.in_flight += 1
        if position >= allocation.replay_until:
            sequence.sampled += 1
            return Row(allocation.slot, position, allocation.table.pages, mask=sequence.mask)
        sample = allocation.position == allocation.replay_until
        sequence.sampled += sample
        self._stats.tokens_replayed += not sample
        token = sequence.generated[position - sequence.length]
        return Row(allocation.slot, position, allocation.table.pages, token, sample, sequence.mask)

    # What comes back.

    def _read(self, flight: _InFlight, outputs: list[Output]) -> None:
        results = flight.step.results()
        seconds = self._time(flight)
        if flight.cycle:
            self.speculator.settle(flight.cycle, flight.sequences, results, seconds)
        elif results and flight.timed and not flight.pieces:
            self.speculator.pacer.record(len(results), seconds, ())
        for index, (sequence, result) in enumerate(zip(flight.sequences, results, strict=True)):
            sequence.in_flight -= 1
            if sequence.finished:
                continue  # It was cancelled, or had stopped before this step was read.
            self._scheduler.may_admit |= sequence.allocation is None
            sequence.scores += result.scores
            prompt_done = index < len(flight.pieces) and flight.pieces[index].end == sequence.length
            if not all(math.isfinite(score.logprob) for score in result.scores):
                outputs.append(self._fail(sequence))
            elif result.token or (prompt_done and sequence.max_tokens == 0):
                outputs.append(self._report(sequence, result.token))
            for token in result.more:
                if not sequence.finished:
                    outputs.append(self._report(sequence, token))

    def _report(self, sequence: Sequence, token: Token | None) -> Output:
        if token and not math.isfinite(token.logprob):  # One such logit spoils the normaliser.
            return self._fail(sequence)
        request, first = sequence.request, not sequence.generated
        finish: Literal["stop", "length"] | None = None
        if token:
            sequence.generated.append(token.id)
            self._stats.tokens_generated += 1
        if token and token.id in request.stop_tokens:
            finish = "stop"
        elif len(sequence.generated) == sequence.max_tokens:
            finish = "length"
        if finish:
            self._scheduler.finish(sequence)
        elif token:
            sequence.advance(token.id)
        if first:
            return Output(request.id, token, finish, sequence.lookup.reuse, tuple(sequence.scores))
        return Output(request.id, token, finish)

    def _fail(self, sequence: Sequence) -> Output:
        self._scheduler.finish(sequence)
        self._cache.distrust(sequence.lookup)
        self._stats.non_finite += 1
        message = (
            "The model gave non-finite logits: its weights are damaged, or a value overflowed."
        )
        return Output(sequence.request.id, error=RequestError(message, NON_FINITE))

    def _time(self, flight: _InFlight) -> float:
        start = max(flight.launched, self._last_end)
        self._last_end = end = self._clock.monotonic() if flight.ended is None else flight.ended
        if not (flight.timed and flight.sequences):
            return end - start
        if not flight.pieces:
            self._cache.rates.decode.add(1, start, end)
            return end - start
        spans = [piece.span for piece in flight.pieces]
        tokens = sum(blocks_for(len(span.tokens)) for span in spans) * BLOCK_TOKENS
        longest = max(spans, key=lambda span: len(span.tokens))
        mixed = len(flight.sequences) > len(spans)
        self._cache.rates.add_prefill(tokens, longest.start, start, end, mixed)
        return end - start


def _can_defer(sequence: Sequence, allocation: Allocation) -> bool:
    """Whether its next row is an ordinary one, which is fed the token that was sampled last."""
    return allocation.position >= allocation.replay_until and not sequence.request.forced


def _tokens_left(sequence: Sequence) -> int:
    assert sequence.allocation is not None
    return sequence.length - sequence.allocation.position
