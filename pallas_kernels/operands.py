"""How a matmul kernel loads and multiplies a tile of a weight, whether it is dense or `Tiled`.

A weight is a matrix or a stack. Inside a kernel its arrays are references.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies, gpu, hopper, portable, unpack
from pallas_kernels.backend import Backend
from pallas_kernels.gpu import Ref, block
from pallas_kernels.tiled import COLUMNS, ROWS, Tiled

type Operand = jax.Array | Tiled

_PIECE = 64  # Rows of an input that `mma` takes at a time.


class Split(NamedTuple):
    """K in parts that are summed apart. The last may hang over the edge."""

    parts: int
    length: int


def tile_bytes(weight: Operand, height: int, depth: int) -> int:
    if isinstance(weight, Tiled):
        return (height // ROWS) * (depth // COLUMNS) * weight.words.shape[2] * 128
    return 2 * height * depth


def buffer(weight: Operand, stages: int, height: int, depth: int) -> Any:
    """Shared memory for so many tiles."""
    if isinstance(weight, Tiled):
        shape = stages, height // ROWS, depth // COLUMNS, *weight.words.shape[2:]
        return gpu.plain(shape, jnp.uint32)
    return gpu.operand((stages, height, depth))


def in_order(x: jax.Array, weight: Operand) -> jax.Array:
    """The input's columns in the order of the weight's."""
    shuffled = isinstance(weight, Tiled) and weight.order is not None
    return jnp.take(x, weight.order, axis=1, mode="clip") if shuffled else x  # type: ignore[union-attr]


@dataclasses.dataclass(frozen=True)
class Band:
    """In a kernel, `height` rows of a weight from row `index * height`."""

    weight: Any
    index: Any
    height: int
    matrix: Any = None  # Of a stack.

    @property
    def _first_unit(self) -> Any:
        above = 0 if self.matrix is None else self.matrix * (self.weight.shape[-2] // ROWS)
        return above + self.index * (self.height // ROWS)

    def tile(self, step: Any, depth: int) -> Ref:
        """What to copy into a stage of `buffer`."""
        if isinstance(self.weight, Tiled):
            units = pl.ds(self._first_unit, self.height // ROWS)
            return self.weight.words.at[units, block(step, depth // COLUMNS)]
        matrix = self.weight if self.matrix is None else self.weight.at[self.matrix]
        return matrix.at[block(self.index, self.height), block(step, depth)]

    def start_copy(self, step: Any, depth: int, to: Ref, backend: Backend) -> None:
        """Of that `tile`, in a portable kernel."""
        if isinstance(self.weight, Tiled):
            source, top, left = self.weight.words, self._first_unit, step * (depth // COLUMNS)
        else:
            source = self.weight if self.matrix is None else self.weight.at[self.matrix]
            top, left = self.index * self.height, step * depth
        copies.start(backend, source, top, left, to)

    def multiply(self, accumulator: Ref, staged: Ref, x: Ref, backend: Backend) -> None:
        """Adds `staged @ x.T`, from the first column to the last, and waits for it."""
        if not isinstance(self.weight, Tiled):
            plgpu.wgmma(accumulator, staged, x.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            return
        for left, columns in self._unpacked(staged, x.shape[1], gpu.WGMMA, backend.interpret):
            plgpu.wgmma(accumulator, left, x.at[:, columns].transpose((1, 0)))
            plgpu.wgmma_wait(1)
        if backend.interpret:  # It cannot tell that what was read from `staged` has been used.
            plgpu.commit_smem()
        plgpu.wgmma_wait(0)

    def multiply_in_warps(
        self, total: jax.Array, staged: Ref, x: Ref, backend: Backend
    ) -> jax.Array:
        """`total + staged @ x.T` by `mma`, which gives the bits of `multiply`."""
        if not isinstance(self.weight, Tiled):
            left, right = portable.left(staged), portable.right(x.transpose((1, 0)))
            return portable.mma(backend, total, left, right)
        layout = portable.layouts(self.height)[0]
        for left, columns in self._unpacked(staged, x.shape[1], layout, backend.interpret):
            total = _multiply_in_pieces(total, left, x.at[:, columns], backend)
        return total

    def multiply_fp8(
        self, totals: list[jax.Array], staged: Ref, x: Ref, interpret: bool
    ) -> list[jax.Array]:
        """Adds one unit's depth of `staged @ x.T`, both in FP8, to a total for each unit.

        The tensor cores keep too few bits of an FP8 sum to carry it further than that.
        """
        layout, added = self.weight.layout, []
        for i, total in enumerate(totals):
            codes = unpack.load_fp8(layout, staged.at[i, 0], interpret)
            scales = unpack.load_fp8_scales(layout, staged.at[i, 0], interpret)
            product = hopper.product(codes, x.transpose((1, 0)))
            total += scaled(product, scales)
            added.append(lax.optimization_barrier(total))  # Or two products are held at once.
        if interpret:
            plgpu.commit_smem()
        return added

    def _unpacked(
        self, staged: Ref, depth: int, operand: Any, interpret: bool
    ) -> Iterator[tuple[jax.Array, slice]]:
        """Stretches of columns in order. Each is read while the one before is unpacked."""

        def load(start: int) -> Callable[[Any], jax.Array]:
            units = [staged.at[i, start // COLUMNS] for i in range(self.height // ROWS)]
            return unpack.load(self.weight.layout, units, start % COLUMNS, interpret)

        following = load(0)
        for start in range(0, depth, unpack.DEPTH):
            current, end = following, start + unpack.DEPTH
            if end < depth:
                following = load(end)
            yield current(operand), slice(start, end)

    def factors(self) -> jax.Array | None:
        """For `scaled`. Reading them before the product hides the wait."""
        if not isinstance(self.weight, Tiled):
            return None
        gain, layout = self.weight.layout.gain, gpu.WGMMA.reduce(1)
        if self.weight.factors is None:
            return None if gain == 1 else gpu.filled((self.height,), gain, layout)
        rows = pl.ds(self._first_unit * ROWS, self.height)
        return gpu.read(self.weight.factors.at[rows], layout)


def _multiply_in_pieces(total: jax.Array, left: jax.Array, x: Ref, backend: Backend) -> jax.Array:
    """`total + left @ x.T`. Unless it is stopped, the assembler reads `x` ahead until it spills."""
    if x.shape[0] <= _PIECE:
        return portable.mma(backend, total, left, portable.right(x.transpose((1, 0))))
    pieces = []
    for rows in (slice(0, _PIECE), slice(_PIECE, x.shape[0])):
        pieces.append(_multiply_in_pieces(total[:, rows], left, x.at[rows], backend))
        if not backend.interpret:
            plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()
    return jnp.concatenate(pieces, axis=1)


def scaled(total: jax.Array, factors: jax.Array | None) -> jax.Array:
    return total if factors is None else total * gpu.per_row(factors, total)


def scaled_columns(total: jax.Array, factors: Ref) -> jax.Array:
    return total * gpu.per_column(gpu.read(factors, gpu.WGMMA.reduce(0)), total)
