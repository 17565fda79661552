"""What the target makes of a row: the streams that a drafter reads, and what it would say next."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from kapitsa_jax.models.config import Config
from kapitsa_jax.models.step import Batch, Params, head_of, state_shapes, step
from kapitsa_jax.offline.training.corpus import MOST_EXAMPLES_IN_ROW, Row
from kapitsa_jax.offline.training.folders import write_whole
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.programs import compiler_options
from pallas_kernels import GRID
from pallas_kernels.backend import Backend
from pallas_kernels.matmul_narrow import NARROW_ROWS
from pallas_kernels.metadata import PrefillMetadata

_LABELS = 8
_LARGEST_TILE = 512


class Lesson(NamedTuple):
    features: Any  # [tokens, taps x width]
    labels: Any  # int32[tokens, _LABELS]: the likeliest next tokens.
    odds: Any  # f32[tokens, _LABELS]: their probabilities, among themselves.


class Teacher:
    """`reads` are taps of `step`, or None for what the head reads. Keeps lessons in `cache`."""

    def __init__(
        self, plan: RunnerPlan, params: Params, reads: tuple[int | None, ...], cache: Path | None
    ) -> None:
        self._backend, self._params, self._cache = plan.backend, params, cache
        self._program = jax.jit(
            functools.partial(_teach, plan.config, reads), compiler_options=compiler_options(plan)
        )

    def teach(self, row: Row) -> Lesson:
        """The features may be on the device; the rest is on the host."""
        path = self._cache / f"{row.name}.safetensors" if self._cache else None
        if path and path.exists():
            with safetensors.safe_open(path, framework="numpy") as file:
                return Lesson(*map(file.get_tensor, Lesson._fields))
        size = len(row.tokens)
        if self._backend.gpu_kernels:  # They take whole tiles of rows.
            row = dataclasses.replace(row, tokens=np.pad(row.tokens, (0, -size % NARROW_ROWS)))
        padded = self._program(self._params, row.tokens, _lay_out(row, self._backend))
        lesson = Lesson(*(array[:size] for array in padded))
        if path:
            path.parent.mkdir(exist_ok=True)
            write_whole(path, safetensors.numpy.save(jax.device_get(lesson._asdict())))
        return Lesson(lesson.features, np.asarray(lesson.labels), np.asarray(lesson.odds))


def _lay_out(row: Row, backend: Backend) -> PrefillMetadata:
    """One prefill step, in which each example has a slot, and each chunk the page of its number."""
    size = len(row.tokens)
    tops = np.arange(0, size, GRID)
    starts, ends = np.array([(span.start, span.stop) for span in row.spans]).T
    slot = np.searchsorted(starts, tops, side="right") - 1
    length = np.clip(ends[slot] - tops, 0, GRID)
    first_pages = np.resize(starts // GRID, min(len(tops), MOST_EXAMPLES_IN_ROW))
    fields: dict[str, Any] = {
        "live": GRID * np.count_nonzero(length, keepdims=True),
        "slot": slot,
        "position": tops - starts[slot],
        "pages": np.minimum(first_pages[:, None] + np.arange(len(tops)), len(tops) - 1),
        "length": length,
        "first": tops == starts[slot],
        "save_slot": np.full(len(tops), -1),
    }
    # Serving keeps its tiles small for the sake of short steps. A row is long.
    tile = max(tile for tile in range(GRID, _LARGEST_TILE + 1, GRID) if size % tile == 0)
    return PrefillMetadata(
        backend=dataclasses.replace(backend, prefill_tile=tile),
        **{name: value.astype(np.int32) for name, value in fields.items()},
    )


def _teach(
    config: Config,
    reads: tuple[int | None, ...],
    params: Params,
    tokens: jax.Array,
    meta: PrefillMetadata,
) -> Lesson:
    slots, pages = meta.pages.shape
    shapes = state_shapes(config, meta.backend, params.embedding.dtype, pages, slots)
    state = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    taps = tuple(read for read in reads if read is not None)
    _, outputs = step(config, params, state, Batch(tokens, meta), taps)
    streams = dict(zip((*taps, None), (*outputs.tapped, outputs.hidden), strict=True))
    real = (jnp.arange(GRID) < meta.length[:, None]).reshape(-1, 1)  # The rest may be NaN.

    def likeliest(hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.inner(hidden, head_of(params), preferred_element_type=jnp.float32)
        return jax.lax.top_k(logits[:, : config.vocab_size], _LABELS)

    tiles = jnp.where(real, outputs.hidden, 0).reshape(-1, meta.tile, config.width)
    logits, labels = (x.reshape(-1, _LABELS) for x in jax.lax.map(likeliest, tiles))
    features = jnp.concatenate([streams[read] for read in reads], axis=1)
    return Lesson(jnp.where(real, features, 0), labels, jax.nn.softmax(logits))
