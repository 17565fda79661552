"""What every op is told about a step: its rows, and the form that computes them."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from pallas_kernels import GRID

MAX_RUN = 16  # Most rows of one sequence in a step that verifies drafts.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """Which implementation of the ops runs. It is part of the arithmetic: it can move bits."""

    mosaic: bool = False
    shards: int = 1  # Devices that share the model.
    # The XLA form's fixed shapes.
    prefill_tile: int = GRID
    decode_tile: int = 1
    key_pages: int = 4
    # Mosaic only.
    cores: int = 132
    interpret: bool = False

    def storage(self, dtype: jnp.dtype) -> jnp.dtype:
        """The pool's type. XLA on a CPU widens bfloat16 to move it, so there it holds integers."""
        return jnp.dtype(dtype if self.mosaic else f"uint{8 * jnp.dtype(dtype).itemsize}")


class Work(struct.PyTreeNode):
    """Rows of which the first `live` count. The others may hold anything, going in and out."""

    live: jax.Array  # int32[1]
    form: Form = struct.field(pytree_node=False)

    prefill: ClassVar[bool] = False

    @property
    def tile(self) -> int:
        return self.form.prefill_tile if self.prefill else self.form.decode_tile


class Rows(Work):
    """A decode step: one token of each sequence."""

    slot: jax.Array  # int32[rows]: the row of the recurrent leaves and of `pages`.
    position: jax.Array  # int32[rows]
    pages: jax.Array  # int32[slots, pages a sequence]


class Runs(Rows):
    """A decode step that verifies drafts: each sequence has a run of rows, one a position.

    Every row gets the bits of a plain decode step. A recurrent op takes a run's first row into
    its state and leaves the others pending. Its `commit` is later given the same step with `count`
    cut to the rows that were accepted, and takes those in too.
    """

    count: jax.Array  # int32[rows]: the length of the run that starts at this row, or 0.


class Tentative(struct.PyTreeNode):
    """What a recurrent op gives in place of its state when the step is `Runs`."""

    state: Any
    pending: Any  # What `commit` needs of each row.


class Chunks(Work):
    """A prefill step: spans of prompts, each in whole chunks of `GRID` rows."""

    slot: jax.Array  # int32[chunks]
    position: jax.Array  # int32[chunks]: of the chunk's first token.
    pages: jax.Array  # int32[slots, pages a sequence]
    length: jax.Array  # int32[chunks]: tokens in the chunk. The rest is finite padding.
    first: jax.Array  # int32[chunks]: 1 where a span starts from its slot's state.
    sink: jax.Array  # int32[chunks]: the row that takes the state after the chunk, or -1.

    prefill: ClassVar[bool] = True


def token_positions(work: Rows | Chunks) -> jax.Array:
    """int32[rows]: where each row stands in its sequence."""
    if isinstance(work, Rows):
        return work.position
    return (work.position[:, None] + jnp.arange(GRID, dtype=jnp.int32)).reshape(-1)


def run_lengths(work: Rows) -> jax.Array:
    """int32[rows]: the length of the run that starts at each row. A plain row is a run of 1."""
    if isinstance(work, Runs):
        return work.count
    return (jnp.arange(len(work.slot)) < work.live).astype(jnp.int32)


def accepted_drafts(work: Runs) -> jax.Array:
    """bool[rows]: the rows that `commit` has to take in."""
    row = jnp.arange(len(work.count))
    return (work.count == 0) & (row < lax.cummax(row + work.count))
