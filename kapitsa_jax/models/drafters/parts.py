"""What the drafters with weights share: how their rows are computed, and how a ring is filled."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from kapitsa_jax.models.drafters.drafter import DraftInputs
from kapitsa_jax.models.mixers import Attention
from kapitsa_jax.models.rope import Rope
from kapitsa_jax.models.tensor import Tensor
from pallas_kernels import GRID, matmul, matrices, norm, ring
from pallas_kernels.backend import Op
from pallas_kernels.collectives import logits
from pallas_kernels.matmul_narrow import NARROW_ROWS
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import MAX_RUN, Metadata
from pallas_kernels.tiles import map_tiles

DEFAULT_WINDOW = 4096  # What full attention sees when no config names a window.

add_norm = jax.jit(norm.add_norm, static_argnums=4)


@dataclasses.dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int

    def tensors(self) -> dict[str, Tensor]:
        return {"": Tensor.projection(self.outputs, self.inputs, sensitive=True)}

    def pack(self, tensors: Mapping[str, Matrix], dtype: jnp.dtype) -> Matrix:
        return matrices.cast(tensors[""], dtype)


def whole_tiles(weight: jax.Array) -> jax.Array:
    """Pads a weight's outputs to what the matmul kernels take."""
    return jnp.pad(weight, ((0, -len(weight) % matmul.GROUP), (0, 0)))


def padded_matmul(outputs: int, inputs: int) -> Op:
    """For a weight that has been through `whole_tiles`."""
    return matmul.op(outputs + -outputs % matmul.GROUP, inputs)


class _PrefillRows(Metadata):
    prefill: ClassVar[bool] = True


def row_metadata(inputs: DraftInputs, length: int) -> Metadata:
    """`length` rows for each sequence. `project` gives a row the same bits whatever the length."""
    live, backend = inputs.live * length, inputs.backend
    if backend.gpu_kernels and len(inputs.slot) * length > NARROW_ROWS:
        return _PrefillRows(live, dataclasses.replace(backend, fp8_activations=False))
    return Metadata(live, dataclasses.replace(backend, decode_tile=MAX_RUN))


def _row_by_row(meta: Metadata) -> Metadata:
    """The decode kernels, for any number of rows.

    A position's place among the rows varies here, and so does the kernel that `meta` would choose.
    In these, one sequence of instructions computes every row.
    """
    return Metadata(meta.live, meta.backend)


def ring_metadata(inputs: DraftInputs) -> ring.RingMetadata:
    return ring.RingMetadata(inputs.live, inputs.backend, inputs.slot, inputs.end)


def normed(x: jax.Array, scale: jax.Array, meta: Metadata, eps: float) -> jax.Array:
    return add_norm(x, jnp.zeros_like(x)[:, None], scale, _row_by_row(meta), eps)[1]


def with_logits(
    choose: Callable[..., jax.Array],
    head: jax.Array,
    meta: Metadata,
    hidden: jax.Array,
    *more: jax.Array,
) -> jax.Array:
    """`choose(meta, logits, hidden, *more)`. In XLA, only one tile's logits exist at a time."""

    def run(meta: Metadata, hidden: jax.Array, *more: jax.Array) -> jax.Array:
        return choose(meta, logits(head, hidden, meta), hidden, *more)

    if meta.backend.gpu_kernels:
        return run(meta, hidden, *more)
    return map_tiles(
        functools.partial(run, Metadata(jnp.array([1]), meta.backend)), meta, hidden, *more
    )


@dataclasses.dataclass(frozen=True)
class RingLayout:
    """The ring of some attention layers whose keys and values all come from one vector a token."""

    attention: Attention
    layers: int
    rope: Rope
    sliding_window: int  # The ring holds at least this many positions.

    @property
    def window(self) -> int:
        return self.sliding_window + -self.sliding_window % GRID

    def ops(self) -> list[Op]:
        attention = self.attention
        merged = matmul.op(self.layers * attention.planes * attention.heads.size, attention.width)
        return [*attention.projection_ops(), merged, ring.op(attention.heads)]

    def shape(self, slots: int, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
        planes = self.layers * self.attention.planes
        return jax.ShapeDtypeStruct((slots, planes, self.window, self.attention.heads.size), dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def merge(self, layers: Sequence[Any]) -> Any:
        """From the layers' packed attention, one projection: all their keys, then all values."""
        heads = self.attention.heads
        edges = [heads.size * head for head in (heads.query, heads.query + heads.kv, heads.gate)]
        rows = [
            matrices.take_rows(layer["in"], slice(*keys_or_values))
            for keys_or_values in itertools.pairwise(edges)
            for layer in layers
        ]
        scales = None
        if self.attention.norm_eps is not None:
            scales = jnp.concatenate([layer["scales"][heads.query :] for layer in layers])
        return {"in": matrices.concatenate(rows), "scales": scales}

    def angles(self, positions: jax.Array, meta: Metadata) -> tuple[jax.Array, jax.Array]:
        return self.rope.angles(positions.reshape(-1), self.attention.heads.size, meta)

    def write(self, merged: Any, held: jax.Array, x: jax.Array, inputs: DraftInputs) -> jax.Array:
        """x: [sequences * length, width]."""
        length = len(x) // len(inputs.slot)
        meta = row_metadata(inputs, length)
        angles = self.angles(inputs.end[:, None] + jnp.arange(-length, 0), meta)
        projected = matmul.project(x, merged["in"], meta)
        heads = self.layers * self.attention.heads.kv
        keys = self.attention.rotate(merged, projected, angles, heads, _row_by_row(meta))
        new = jnp.concatenate([keys, projected[:, keys.shape[1] :]], axis=1)
        return ring.write(held, new.reshape(-1, length, new.shape[1]), ring_metadata(inputs))
