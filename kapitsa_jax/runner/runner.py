"""The real `Device`: it owns the state and turns the scheduler's calls into program launches."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from kapitsa_jax.interface.device import DraftRun, ForcedRun, HostPage, Mask, Result, Row, Span
from kapitsa_jax.interface.images import Cells
from kapitsa_jax.interface.requests import Sampling, Token, Tokens
from kapitsa_jax.models import shards
from kapitsa_jax.models.step import Params, State, head_of
from kapitsa_jax.runner import compile_cache, cycle, graphs, interpreter, programs, sampler
from kapitsa_jax.runner.encoder import Encoder, Encoding
from kapitsa_jax.runner.kernels import describe_kernels
from kapitsa_jax.runner.page_table import PageTable
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.provenance import Provenance
from kapitsa_jax.runner.readback import InJax, Launched, Pending, StreamReadback
from kapitsa_jax.runner.sampler_inputs import SamplerInputs, SampleRow, cycle_rows
from kapitsa_jax.runner.sharding import PAGES, specs_of
from kapitsa_jax.runner.transfers import PinnedTransfers, Transfers
from pallas_kernels import GRID
from pallas_kernels.metadata import MAX_RUN


def allocate(plan: RunnerPlan, shapes: Any) -> Any:
    """Nothing reads state that it has not written, so the contents do not matter."""

    def on(device: Any) -> Any:
        with jax.default_device(device):
            if plan.hardware.cpu:
                # A callback that writes nothing leaves memory untouched: it costs RAM once used.
                return jax.jit(buffer_callback(lambda *_: None, shapes))()
            return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    own = [on(device) for device in jax.devices()[: plan.backend.shards]]
    if len(own) == 1:
        return own[0]
    return jax.tree.map(lambda spec, *parts: shards.join(parts, spec), specs_of(shapes), *own)


@dataclasses.dataclass(frozen=True)
class _Forward:
    sample: Callable[[Mapping[int, Mask | None]], Launched]


class Runner:
    def __init__(
        self,
        plan: RunnerPlan,
        params: Params,
        state: State,
        compiled: Mapping[Any, Any],
        encoder: Encoder | None,
        provenance: Provenance,
    ) -> None:
        self.plan, self.state, self.encoder = plan, state, encoder
        self.capacity, self.costs = plan.capacity, plan.costs
        kernels = describe_kernels(plan.config, plan.backend, plan.params)
        self.description = f"{plan.hardware.name}, {plan.dtype.name}, {kernels}"
        self.description += ", FP8 cache" if plan.config.fp8_cache else ""
        self.replays = {
            key: graphs.Replay(program, programs.donated_arguments(key))
            for key, program in compiled.items()
            if programs.is_replayed(plan, key)
        }
        self.programs = {**compiled, **self.replays}
        self._sampler = self._put(sampler.initial_state(plan.slots, plan.config.vocab_size))
        self._sampler_inputs = SamplerInputs(plan, compiled)
        self._shifts = [0] * plan.slots  # Of rotary positions, as each slot's last span said.
        self._table = PageTable(self._put(np.zeros(plan.table_shape, np.int32)), compiled["patch"])
        staging = programs.staging_shape(plan)
        if plan.backend.shards > 1:
            staging = shards.whole_shape(staging, PAGES, plan.backend.shards)
        kind = PinnedTransfers if plan.hardware.cuda else Transfers
        self._transfers = kind(staging, compiled["blank"])
        self._downloads = ThreadPoolExecutor(2, "download")
        self._uploads = ThreadPoolExecutor(4, "upload")
        self._workspace: list[jax.Array] = []
        self._read_back: Callable[..., Pending] = InJax  # For programs that may be replayed.
        self.set_weights((params, encoder and encoder.params), provenance)

    @property
    def weights(self) -> tuple[Params, Any]:
        """The model's with its drafter's, and the tower's."""
        return self.params, self.encoder and self.encoder.params

    def set_weights(self, weights: tuple[Params, Any], provenance: Provenance) -> None:
        """They have the plan's shapes. State that other weights computed must not be used again."""
        (params, tower), self.provenance = weights, provenance
        self.params: Params = params
        copy = self.plan.head_copy and self.programs["copy_head"](head_of(params))
        self._drafting = cycle.for_drafting(params, jax.block_until_ready(copy))
        self._accepting = cycle.for_accepting(self.plan.config, params)
        if self.encoder:
            self.encoder.params = tower
        if self.replays:
            self._capture()

    def assign(self, slot: int, sampling: Sampling, prompt: Tokens, generated: Tokens) -> None:
        self._sampler_inputs.assign(slot, sampling)
        if sampler.is_adjusted(sampling):
            rows = sampler.adjustments(sampling, prompt, generated, self.capacity.vocab_size)
            self._sampler = self.programs["adjust"](self._sampler, np.int32(slot), *rows)

    def restore(self, slot: int, snapshot: Sequence[int]) -> None:
        self._move("restore", slot, snapshot)

    def suspend(self, slot: int, snapshot: Sequence[int]) -> None:
        self._move("save", slot, snapshot)

    def resume(self, slot: int, snapshot: Sequence[int], shift: int) -> None:
        self._move("restore", slot, snapshot)
        self._shifts[slot] = shift

    def prefill(self, spans: Sequence[Span], at_least: int = 0) -> Launched:
        """`at_least` pads the step to that many rows, which changes no result."""
        return self.mixed(spans, (), at_least)

    def mixed(self, spans: Sequence[Span], riders: Sequence[Row], at_least: int = 0) -> Launched:
        offsets = np.cumsum([0, *(-(-len(span.tokens) // GRID) * GRID for span in spans)]).tolist()
        sizes = self.plan.mixed_rows if riders else self.plan.prefill_rows
        rows = _fit(sizes, max(offsets[-1], at_least))
        inputs = np.zeros((rows // GRID, programs.PREFILL_COLUMNS), np.int32)
        inputs[:, programs.SAVE_SLOT] = -1
        saves: list[tuple[int, Sequence[int]]] = []
        for i, span in enumerate(spans):
            self._lay_out(span, inputs[offsets[i] // GRID : offsets[i + 1] // GRID], saves)
            inputs[i, programs.LOGITS_ROW] = offsets[i] + len(span.tokens) - 1
            self._shifts[span.slot] = span.image_inputs.shift if span.image_inputs else 0
        image_inputs = self.encoder.prefill_arguments(spans, offsets, rows) if self.encoder else ()
        given = (inputs, self._table.covering([*spans, *riders]), *image_inputs)
        if riders:
            size = self.plan.decode_rows[-1]
            given = (self._sampler.last, self._decode_inputs(riders, size), *given)
        program = self.programs["mixed" if riders else "prefill", rows]
        self.state, last_hidden, hidden = program(self.params, self.state, *given)
        samples = [
            SampleRow(span.slot, span.start + len(span.tokens), span.forced, span.mask)
            if span.sample
            else None
            for span in spans
        ]
        samples += [
            SampleRow(r.slot, r.position + 1, mask=r.mask) if r.sample else None for r in riders
        ]
        scores = self._score(spans, offsets, hidden)
        awaited, read = self._sample(last_hidden, samples)
        for row, pages in saves:  # After the sampler, so that no first token waits for them.
            self._move("save", row, pages)
        return Launched(awaited, lambda: list(map(Result, read(), scores() + [()] * len(riders))))

    def encode(self, cells: Cells, rows: Tokens) -> Encoding:
        assert self.encoder
        return Encoding(self.encoder.launches(cells, rows), self.costs.flops_per_token)

    def decode(self, rows: Sequence[Row], at_least: int = 0) -> Launched:
        masks = {i: row.mask for i, row in enumerate(rows)}
        return self._sample_rows(rows, self._forward(rows, at_least), masks)

    def forward(self, rows: Sequence[Row], at_least: int = 0) -> _Forward:
        hidden = self._forward(rows, at_least)
        if self.replays:  # The next step of that size would overwrite it.
            hidden = self.programs["copy", len(hidden)](hidden)
        return _Forward(functools.partial(self._sample_rows, rows, hidden))

    def sync_drafter(self, slot: int, tokens: Tokens, pages: Sequence[int], known: int) -> None:
        plan, end, number = self.plan, len(tokens), np.int32(slot)
        assert plan.config.drafter
        self.set_history(slot, tokens, end)
        held = self.state.draft
        # The ring lags a cycle behind, and drafting itself adds the newest positions.
        missing = min(end - max(known - MAX_RUN, 0), plan.config.drafter.window)
        table = self._table.covering([DraftRun(slot, 0, pages)])
        for back in reversed(range(0, missing, plan.ingest_rows)):
            stretch = (number, np.int32(end - back), table)
            held = self.programs["ingest"](self._drafting, self.state.pool, held, *stretch)
        self.state = self.state.replace(draft=held)

    def set_history(self, slot: int, tokens: Tokens, end: int) -> None:
        """Sets a slot's history. Its last sampled token goes at `end`; later ones are drafts."""
        held = self.state.draft
        history = np.zeros(held.history.shape[1], np.int32)
        history[: len(tokens)] = tokens
        given = (self._sampler.last, np.int32(slot), history, np.int32(end))
        self.state = self.state.replace(draft=self.programs["set_history"](held, *given))

    def speculate(self, runs: Sequence[DraftRun]) -> Launched:
        if any(run.drafts for run in runs):
            self.draft(runs)
        return self.verify(runs)

    def draft(self, runs: Sequence[DraftRun], at_least: int = 0) -> None:
        size = _fit(self.plan.cycle_sequences, max(len(runs), at_least))
        slots = np.array([run.slot for run in runs] + [-1] * (size - len(runs)), np.int32)
        held = (self.state.pool, self.state.draft, slots, self._table.covering(runs))
        drafted = self.programs["draft", size](self._drafting, *held)
        if drafted is not self.state.draft:  # A new state would have each of its arrays checked.
            self.state = self.state.replace(draft=drafted)

    def verify(self, runs: Sequence[DraftRun], at_least: int = 0) -> Launched:
        table = self._table.covering(runs)
        rows = [
            (run.slot, i, run.drafts + 1, self._shifts[run.slot])
            for run in runs
            for i in range(run.drafts + 1)
        ]
        size = _fit(self.plan.cycle_rows, max(len(rows), at_least))
        inputs = np.zeros((size, cycle.COLUMNS), np.int32)
        inputs[: len(rows)], inputs[len(rows) :, 0] = rows, -1
        drafts = None
        if any(run.draft_masks for run in runs):
            drafts = InJax(self.programs["read_drafts"](self.state.draft))
        state, outputs = self.programs["verify", size](self.params, self.state, inputs, table)
        # The masks are computed while the device verifies.
        wanted = cycle_rows(runs, drafts)
        key, settings, mask = self._sampler_inputs.for_rows("accept", size, wanted)
        self.state, self._sampler, out = self.programs[key](
            self._accepting, state, self._sampler, outputs, inputs, table, settings, mask
        )
        pending = self._read_back(out)
        top_logprobs = [self._sampler_inputs.top_logprobs[run.slot] for run in runs]

        def read() -> list[Result]:
            parts = np.split(pending.wait(), np.cumsum([run.drafts + 1 for run in runs]))
            accepted = (
                [sampler.decode(row, top) for row in part[part[:, 0, 0] >= 0]]
                for part, top in zip(parts, top_logprobs, strict=False)
            )
            return [Result(first, more=tuple(more)) for first, *more in accepted]

        return Launched(pending, read)

    def force(self, runs: Sequence[ForcedRun]) -> Launched:
        inputs = np.zeros((self.capacity.forced_rows, programs.FORCE_COLUMNS), np.int32)
        slot, position, token, shift, following, top_logprobs, count = inputs.T
        slot[:] = -1
        end, reported = 0, []
        for run in runs:
            length, top = len(run.tokens) - 1, self._sampler_inputs.top_logprobs[run.slot]
            rows = slice(end, end := end + length)
            slot[rows], shift[rows], top_logprobs[rows] = run.slot, self._shifts[run.slot], top
            token[rows], following[rows] = run.tokens[:-1], run.tokens[1:]
            position[rows], count[rows.start] = run.position + np.arange(length), length
            reported.append((slice(end - run.scored, end), top))
        self.state, out = self._force(self.params, self.state, inputs, self._table.covering(runs))
        pending = InJax(out)

        def read() -> list[Result]:
            found = (sampler.decode_rows(pending.wait()[rows], top) for rows, top in reported)
            return [Result(next(iter(each), None), more=tuple(each[1:])) for each in found]

        return Launched(pending, read)

    def download(self, pages: Sequence[int]) -> Future[list[HostPage]]:
        staged = self.programs["gather"](
            self.state.pool, self._transfers.spare(), self._padded(pages)
        )
        return self._downloads.submit(self._transfers.to_host, staged, len(pages))

    def host_pages(self, count: int) -> list[HostPage]:
        return self._transfers.host_pages(count)

    def release_host_pages(self) -> None:
        self._transfers.release()

    def stage(self, data: Sequence[HostPage]) -> Future[object]:
        return self._uploads.submit(self._transfers.to_device, data)

    def place(self, staged: object, pages: Sequence[int]) -> None:
        pool, placed = self.programs["place"](self.state.pool, staged, self._padded(pages))
        self._transfers.recycle(staged, placed)
        self.state = self.state.replace(pool=pool)

    @functools.cached_property
    def _force(self) -> Any:
        with interpreter.without_collections():
            return compile_cache.find_force(self.plan)

    def _capture(self) -> None:
        self._workspace.clear()
        given = (self._step_arguments, (self.state, self._sampler), self.plan.graph_bytes)
        (self.state, self._sampler), self._workspace = graphs.capture_all(self.replays, *given)
        if stream := next((r.graph.stream for r in self.replays.values() if r.graph), None):
            rows = max(self.plan.decode_rows + self.plan.cycle_rows)
            self._table.stream = stream
            self._read_back = StreamReadback(stream, rows * sampler.ROW_BYTES).start

    def _step_arguments(self, key: Any, held: tuple[State, sampler.SamplerState]) -> list[Any]:
        """With None for each input that is copied at every call."""
        (state, sampled), names = held, programs.argument_names(key)
        resident = {"params": self.params, "state": state, "pool": state.pool}
        resident |= {"sampler_state": sampled, "last": sampled.last, "head": head_of(self.params)}
        resident["pages"] = self._table.covering(())
        match key:
            case ("draft", _):
                resident |= {"params": self._drafting, "state": state.draft}
            case ("accept", rows, _):
                (outputs,) = self.replays["verify", rows].outputs
                resident |= {"params": self._accepting, "outputs": outputs}
        if self.encoder:
            resident["embeddings"] = self.encoder.embeddings
        elif "embeddings" in names:
            names = names[: names.index("embeddings")]
        return list(map(resident.get, names))

    def _put(self, tree: Any) -> Any:
        return shards.everywhere(tree, self.plan.backend.shards)

    def _forward(self, rows: Sequence[Row], at_least: int) -> jax.Array:
        size = _fit(self.plan.decode_rows, max(len(rows), at_least))
        inputs = self._decode_inputs(rows, size)
        self.state, hidden = self.programs["decode", size](
            self.params, self.state, self._sampler.last, inputs, self._table.covering(rows)
        )
        return hidden

    def _decode_inputs(self, rows: Sequence[Row], size: int) -> np.ndarray:
        inputs = np.full((size, programs.DECODE_COLUMNS), (-1, 0, 0, 0), np.int32)
        inputs[: len(rows)] = [
            (r.slot, r.position, -1 if r.token is None else r.token, self._shifts[r.slot])
            for r in rows
        ]
        return inputs

    def _lay_out(self, span: Span, chunks: np.ndarray, saves: list[Any]) -> None:
        """Fills a span's rows of the inputs, and notes which rows of state to save afterwards."""
        count, offsets = len(span.tokens), GRID * np.arange(len(chunks))
        chunks[:, :GRID].flat[:count] = span.tokens
        chunks[:, programs.SLOT] = span.slot
        chunks[:, programs.POSITION] = span.start + offsets
        chunks[:, programs.LENGTH] = np.minimum(count - offsets, GRID)
        chunks[0, programs.FIRST] = 1
        chunks[-1, programs.SAVE_SLOT] = span.slot
        for position, pages in span.checkpoints.items():
            row = span.slot if position == span.start + count else self.plan.slots + len(saves)
            chunks[(position - span.start) // GRID - 1, programs.SAVE_SLOT] = row
            saves.append((row, pages))

    def _move(self, program: str, row: int, pages: Sequence[int]) -> None:
        if self.capacity.snapshot_pages:
            given = np.array(row, np.int32), np.array(pages, np.int32)
            self.state = self.programs[program](self.state, *given)

    def _score(
        self, spans: Sequence[Span], offsets: list[int], hidden: jax.Array
    ) -> Callable[[], list[tuple[Token, ...]]]:
        """Scores a few rows at a time, so that a prompt's logits never exist all at once."""
        rows, samples, ends = [], [], [0]
        for span, offset in zip(spans, offsets, strict=False):
            end = offset + len(span.tokens)
            scored = [] if span.scored is None else span.scored.tolist()
            following = ((end - 1, token) for token in span.candidates)
            for row, token in (*enumerate(scored, end - len(scored)), *following):
                if token >= 0:
                    rows.append(row)
                    samples.append(SampleRow(span.slot, 1, forced=token))
            ends.append(len(rows))
        size, readers = self.plan.decode_rows[-1], []
        for start in range(0, len(rows), size):
            index = np.resize(np.array(rows[start : start + size], np.int32), size)
            taken = self.programs["take", len(hidden)](hidden, index)
            readers.append(self._sample(taken, samples[start : start + size])[1])

        def read() -> list[tuple[Token, ...]]:
            tokens = [token for reader in readers for token in reader() if token]
            return [tuple(tokens[start:end]) for start, end in itertools.pairwise(ends)]

        return read

    def _sample_rows(
        self, rows: Sequence[Row], hidden: jax.Array, masks: Mapping[int, Mask | None]
    ) -> Launched:
        samples = [
            SampleRow(r.slot, r.position + 1, mask=masks[i]) if r.sample and i in masks else None
            for i, r in enumerate(rows)
        ]
        awaited, read = self._sample(hidden, samples)

        def results() -> list[Result]:
            tokens = read()
            return [Result(tokens[i]) for i in masks]

        return Launched(awaited, results)

    def _sample(
        self, hidden: jax.Array, samples: Sequence[SampleRow | None]
    ) -> tuple[Pending, Callable[[], list[Token | None]]]:
        """Launches the sampler. Gives what to wait for, and a function that reads the tokens."""
        wanted = {i: sample for i, sample in enumerate(samples) if sample}
        if not wanted:
            return self._read_back(hidden, fetch=False), lambda: [None] * len(samples)
        key, settings, mask = self._sampler_inputs.for_rows("sample", len(hidden), wanted)
        given = (head_of(self.params), self._sampler, hidden, settings, mask)
        self._sampler, out = self.programs[key](*given)
        pending = self._read_back(out)
        by_slot = self._sampler_inputs.top_logprobs
        top_logprobs = [by_slot[row.slot] if row else None for row in samples]

        def read() -> list[Token | None]:
            rows = zip(pending.wait(), top_logprobs, strict=False)
            return [None if top is None else sampler.decode(row, top) for row, top in rows]

        return pending, read

    def _padded(self, pages: Sequence[int]) -> np.ndarray:
        """Page numbers past the pool's end move nothing."""
        numbers = self.capacity.pages + np.arange(self.capacity.transfer_pages, dtype=np.int32)
        numbers[: len(pages)] = pages
        return numbers


def _fit(sizes: Sequence[int], rows: int) -> int:
    return next(size for size in sizes if size >= rows)
