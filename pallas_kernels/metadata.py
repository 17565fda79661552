"""What every op is told about a step: its rows, and the back end that computes them."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from pallas_kernels import GRID
from pallas_kernels.backend import Backend

MAX_RUN = 16  # Most rows of one sequence in a step that verifies drafts.


class Metadata(struct.PyTreeNode):
    """A step's rows: the first `live` are tokens. The rest are padding, and may hold anything."""

    live: jax.Array  # int32[1]
    backend: Backend = struct.field(pytree_node=False)

    prefill: ClassVar[bool] = False

    @property
    def tile(self) -> int:
        return self.backend.prefill_tile if self.prefill else self.backend.decode_tile


class DecodeMetadata(Metadata):
    """A decode step: one token of each sequence."""

    slot: jax.Array  # int32[rows]: the row of the recurrent leaves and of `pages`.
    position: jax.Array  # int32[rows]
    pages: jax.Array  # int32[slots, pages a sequence]


class VerifyMetadata(DecodeMetadata):
    """A decode step that verifies drafts: each sequence has a run of rows, one a position.

    Every row gets the bits of a plain decode step. A recurrent op takes a run's first row into
    its state and leaves the others pending. Its `commit` is later given the same step with `count`
    cut to the rows that were accepted, and takes those in too.
    """

    count: jax.Array  # int32[rows]: the length of the run that starts at this row, or 0.


class ForcedMetadata(VerifyMetadata):
    """Every row will be accepted, so an op may take more than the first into its state at once."""


class PendingState(struct.PyTreeNode):
    """What a recurrent op gives in place of its state in a step that verifies drafts."""

    state: Any
    pending: Any  # What `commit` needs of each row.


class PrefillMetadata(Metadata):
    """A prefill step: spans of prompts, each in whole chunks of `GRID` rows."""

    slot: jax.Array  # int32[chunks]
    position: jax.Array  # int32[chunks]: of the chunk's first token.
    pages: jax.Array  # int32[slots, pages a sequence]
    length: jax.Array  # int32[chunks]: tokens in the chunk. The rest is finite padding.
    first: jax.Array  # int32[chunks]: 1 where a span starts from its slot's state.
    save_slot: jax.Array  # int32[chunks]: the slot that takes the state after the chunk, or -1.

    prefill: ClassVar[bool] = True


def token_positions(meta: DecodeMetadata | PrefillMetadata) -> jax.Array:
    """int32[rows]: where each row stands in its sequence."""
    if isinstance(meta, DecodeMetadata):
        return meta.position
    return (meta.position[:, None] + jnp.arange(GRID, dtype=jnp.int32)).reshape(-1)


def run_lengths(meta: DecodeMetadata) -> jax.Array:
    """int32[rows]: the length of the run that starts at each row. A plain row is a run of 1."""
    if isinstance(meta, VerifyMetadata):
        return meta.count
    return (jnp.arange(len(meta.slot)) < meta.live).astype(jnp.int32)


def accepted_drafts(meta: VerifyMetadata) -> jax.Array:
    """bool[rows]: the rows that `commit` has to take in."""
    row = jnp.arange(len(meta.count))
    return (meta.count == 0) & (row < lax.cummax(row + meta.count))
