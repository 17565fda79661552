"""What the drafters with weights share: how their rows are computed, and how a ring is filled."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kapitsa_jax.models.blocks import Attention
from kapitsa_jax.models.config import Tensor
from kapitsa_jax.models.drafters.drafter import Stretches
from pallas_kernels import GRID, matmul, norm, ring, rotary
from pallas_kernels.collectives import logits
from pallas_kernels.tiles import map_tiles
from pallas_kernels.work import MAX_RUN, Work

DEFAULT_WINDOW = 4096  # What full attention sees when no config names a window.
_NARROW_ROWS = 128

add_norm = jax.jit(norm.add_norm, static_argnums=4)


@dataclasses.dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int

    def tensors(self) -> dict[str, Tensor]:
        return {"": Tensor.linear(self.outputs, self.inputs)}

    def pack(self, tensors: Mapping[str, jax.Array], dtype: jnp.dtype) -> jax.Array:
        return tensors[""].astype(dtype)


def whole_tiles(weight: jax.Array) -> jax.Array:
    """Pads a weight's outputs to what the matmul kernels take."""
    return jnp.pad(weight, ((0, -len(weight) % matmul.GROUP), (0, 0)))


class _Wide(Work):
    prefill: ClassVar[bool] = True


def rows_of(stretches: Stretches, length: int) -> Work:
    """`length` rows for each sequence. `project` gives a row the same bits whatever the length."""
    live, form = stretches.live * length, stretches.form
    if form.mosaic and len(stretches.slot) * length > _NARROW_ROWS:
        return _Wide(live, form)
    return Work(live, dataclasses.replace(form, decode_tile=MAX_RUN))


def _row_by_row(work: Work) -> Work:
    """The decode kernels, for any number of rows.

    A position's place among the rows varies here, and so does the kernel that `work` would choose.
    In these, one sequence of instructions computes every row.
    """
    return Work(work.live, work.form)


def blocks_of(stretches: Stretches) -> ring.Blocks:
    return ring.Blocks(stretches.live, stretches.form, stretches.slot, stretches.end)


def normed(x: jax.Array, scale: jax.Array, work: Work, eps: float) -> jax.Array:
    return add_norm(x, jnp.zeros_like(x)[:, None], scale, _row_by_row(work), eps)[1]


def with_logits(
    pick: Callable[..., jax.Array], head: jax.Array, work: Work, hidden: jax.Array, *more: jax.Array
) -> jax.Array:
    """`pick(work, logits, hidden, *more)`. The XLA form never holds more than a tile's logits."""

    def run(work: Work, hidden: jax.Array, *more: jax.Array) -> jax.Array:
        return pick(work, logits(head, hidden, work), hidden, *more)

    if work.form.mosaic:
        return run(work, hidden, *more)
    return map_tiles(functools.partial(run, Work(jnp.array([1]), work.form)), work, hidden, *more)


@dataclasses.dataclass(frozen=True)
class Memory:
    """The ring of some attention layers whose keys and values all come from one vector a token."""

    attention: Attention
    layers: int
    frequencies: tuple[float, ...]
    reach: int  # The ring holds at least this many positions.

    @property
    def window(self) -> int:
        return self.reach + -self.reach % GRID

    def shape(self, slots: int, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
        planes = self.layers * self.attention.planes
        return jax.ShapeDtypeStruct((slots, planes, self.window, self.attention.heads.size), dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def merge(self, layers: Sequence[Any]) -> Any:
        """From the layers' packed attention, one projection: all their keys, then all values."""
        heads = self.attention.heads
        edges = [heads.size * head for head in (heads.query, heads.query + heads.kv, heads.gate)]
        _, keys, values, _ = zip(*(jnp.split(layer["in"], edges) for layer in layers), strict=True)
        scales = [layer["scales"][heads.query :] for layer in layers]
        return {"in": jnp.concatenate(keys + values), "scales": jnp.concatenate(scales)}

    def angles(self, positions: jax.Array, work: Work) -> tuple[jax.Array, jax.Array]:
        still = self.attention.heads.size // 2 - len(self.frequencies)
        frequencies = np.pad(np.array(self.frequencies, np.float32), (0, still))
        return rotary.angles(positions.reshape(-1), jnp.asarray(frequencies), work)

    def write(self, merged: Any, held: jax.Array, x: jax.Array, stretches: Stretches) -> jax.Array:
        """x: [sequences * length, width]."""
        length = len(x) // len(stretches.slot)
        work = rows_of(stretches, length)
        cos, sin = self.angles(stretches.end[:, None] + jnp.arange(-length, 0), work)
        projected = matmul.project(x, merged["in"], work)
        eps = self.attention.norm_eps
        keys = rotary.rotate(projected, cos, sin, merged["scales"], _row_by_row(work), eps)
        new = jnp.concatenate([keys, projected[:, keys.shape[1] :]], axis=1)
        return ring.write(held, new.reshape(-1, length, new.shape[1]), blocks_of(stretches))
