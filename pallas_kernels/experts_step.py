"""The experts of a decode step, in two kernels and with no sorting.

A thread block streams a tile of one expert's matrix for all rows, which costs no more than for one.
In a small step it is given one choice of one row, and leaves if an earlier row chose that expert
too. In a large step it is given an expert, and leaves if no row chose it.

An expert's takers are the rows that chose it. They are few of a large step's, so there `up` stores
theirs alone, one below the other, and `down` reads no more than those.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu, hopper, matmul_portable, operands, portable
from pallas_kernels.backend import Backend
from pallas_kernels.epilogues import GROUP, Epilogue, finish_rows
from pallas_kernels.gpu import WGMMA, Ref, block
from pallas_kernels.matmul_narrow import arrivals, exit_buffer, send, stream_product, suits_warps
from pallas_kernels.metadata import Metadata
from pallas_kernels.operands import Band, Operand
from pallas_kernels.router import Routes
from pallas_kernels.tiled import COLUMNS, Tiled

_NOBODY = 2**31 - 1
_FEW = 16  # Rows that `down` multiplies at a time.


class _Tiles(NamedTuple):
    height: int
    depth: int
    stages: int
    steps: int
    in_warps: bool


def _tiles(rows: int, height: int, stack: Operand, backend: Backend, share: int = 2) -> _Tiles:
    """On Hopper, `share` blocks fit on a core, or three that must unpack."""
    k = stack.shape[2]
    if not backend.hopper:
        depth, stages = matmul_portable.depth_and_stages(
            matmul_portable.PAIRED, stack, height, rows, portable.SHARED_BYTES
        )
        return _Tiles(height, depth, stages, pl.cdiv(k, depth), in_warps=True)
    if isinstance(stack, Tiled):
        share, depth = 3, COLUMNS
    else:
        depth = math.gcd(k, 128 * 128 // height if rows <= 32 else 64)
    stage = operands.tile_bytes(stack, height, depth) + 2 * depth * rows
    stages, steps = (hopper.SHARED_BYTES // share - 2 * rows * GROUP) // stage, pl.cdiv(k, depth)
    return _Tiles(height, depth, min(max(2, stages), steps, 8), steps, suits_warps(stack, rows))


def _routed_rows(experts: Ref, expert: jax.Array, live: jax.Array) -> jax.Array:
    """For each row, `row * per_token + choice` if it takes this expert, else `_NOBODY`."""
    (per_token, rows), layout = experts.shape, WGMMA.reduce(0)
    row = plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout)
    found = (
        jnp.where(
            plgpu.load(experts.at[choice], layout=layout, optimized=False) == expert,
            row * per_token + choice,
            _NOBODY,
        )
        for choice in range(per_token)
    )
    return jnp.where(row < live, functools.reduce(jnp.minimum, found), _NOBODY)


def _buffers(rows: int, stack: Operand, tiles: _Tiles, backend: Backend) -> tuple[Any, ...]:
    return (
        operands.buffer(stack, tiles.stages, tiles.height, tiles.depth),
        gpu.operand((tiles.stages, rows, tiles.depth)),
        arrivals(backend, tiles.stages),
    )


def _grid(routes: Routes, stack: Operand, tiles: _Tiles) -> dict[str, int]:
    (per_token, rows), (count, n, _) = routes.experts.shape, stack.shape
    who = {"expert": count} if rows * per_token >= 2 * count else {"row": rows, "choice": per_token}
    return who | {"tile": n // tiles.height}


def _unless_dead(grid: Mapping[str, int], live: jax.Array, look: Callable[[], None]) -> None:
    """Calls `look` if this block has to look at the routes. Some block always has."""
    if "row" in grid:
        pl.when(lax.axis_index("row") < jnp.maximum(live, 1))(look)
    else:
        look()


def _if_needed(
    grid: Mapping[str, int],
    live: jax.Array,
    experts: Ref,
    run: Callable[[jax.Array, jax.Array], None],
) -> None:
    """Calls `run(expert, takers)` in one block for each expert that was chosen."""
    if "expert" in grid:
        # The shared experts are numbered last. They have the most rows to store, so they go first.
        expert = grid["expert"] - 1 - lax.axis_index("expert")
        routed = _routed_rows(experts, expert, live)
        needed = routed.min() != _NOBODY
    else:
        row, choice = lax.axis_index("row"), lax.axis_index("choice")
        expert = experts[choice, row]
        routed = _routed_rows(experts, expert, live)
        needed = routed.min() == row * experts.shape[0] + choice
    pl.when(needed)(lambda: run(expert, routed))


def _takers(routed: jax.Array) -> jax.Array:
    return jnp.sum((routed != _NOBODY).astype(jnp.int32))


def _each_taker(
    routed: jax.Array, count: jax.Array, use: Callable[[jax.Array, jax.Array], None]
) -> jax.Array:
    """Calls `use(i, taker)` for the first `count` in the order of their rows. Gives the others."""

    def turn(i: jax.Array, left: jax.Array) -> jax.Array:
        use(i, taker := left.min())
        return jnp.where(left == taker, _NOBODY, left)

    return lax.fori_loop(0, count, turn, routed)


def _column(total: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(gpu.iota(total.shape, 1) == index, total, 0.0).sum(axis=1)


def up(
    x: jax.Array, routes: Routes, stack: Operand, meta: Metadata, epilogue: Epilogue
) -> jax.Array:
    """[rows, width] gives [experts, rows, inner], valid for each expert's takers."""
    rows, count, packed = len(x), stack.shape[0], len(x) > _FEW
    tiles = _tiles(rows, 2 * GROUP if epilogue is Epilogue.GATED else GROUP, stack, meta.backend)

    def experts_up(
        live: Ref, experts: Ref, x: Ref, stack: Ref, out: Ref, buffers: Any, staged: Ref
    ) -> None:
        # The router has used `live`, so dead blocks can make room without waiting for it to end.
        tile, alive = lax.axis_index("tile"), live[0]

        def run(expert: jax.Array, routed: jax.Array) -> None:
            band = Band(stack, tile, tiles.height, expert)
            total = stream_product(
                band, x, (0, tiles.steps), buffers, meta.backend, in_warps=tiles.in_warps
            )
            total = finish_rows(total, epilogue)
            if not packed:
                send(meta.backend, total, staged, lambda: out.at[expert, :, block(tile, GROUP)])
                return

            def store(i: jax.Array, taker: jax.Array) -> None:
                column = _column(total, gpu.div(taker, experts.shape[0])).astype(out.dtype)
                gpu.write_unaligned(out.at[expert, i, block(tile, GROUP)], column)

            _each_taker(routed, _takers(routed), store)

        def look() -> None:
            gpu.await_previous_kernel(meta.backend)
            _if_needed(grid, alive, experts, run)

        _unless_dead(grid, alive, look)

    grid = _grid(routes, stack, tiles)
    height = pl.cdiv(rows, _FEW) * _FEW if packed else rows
    out = jax.ShapeDtypeStruct((count, height, grid["tile"] * GROUP), x.dtype)
    scratch = {
        "buffers": _buffers(rows, stack, tiles, meta.backend),
        "staged": None if packed else exit_buffer(meta.backend, rows, x.dtype),
    }
    kernel = gpu.launch(
        experts_up, meta.backend, out, grid, scratch, auto_barriers=meta.backend.hopper
    )
    return kernel(meta.live, routes.experts, x, stack)


def down(inner: jax.Array, routes: Routes, stack: Operand, meta: Metadata) -> jax.Array:
    """What `up` gave becomes the weighted [rows, per_token, width] of the live rows."""
    (per_token, rows), width = routes.experts.shape, stack.shape[1]
    few = min(rows, _FEW)
    tiles = _tiles(few, math.gcd(width, 128), stack, meta.backend, 3 if rows > few else 2)

    def experts_down(
        live: Ref, experts: Ref, weights: Ref, inner: Ref, stack: Ref, out: Ref, buffers: Any
    ) -> None:
        # `up` has used the routes, so the first weights can load while it runs.
        tile, alive = lax.axis_index("tile"), live[0]
        mine = block(tile, tiles.height)

        def multiply(expert: jax.Array, first: Any, left: jax.Array) -> jax.Array:
            """For the takers that are `left`, as far as `few` rows from `first` on hold them."""
            total = stream_product(
                Band(stack, tile, tiles.height, expert),
                inner.at[expert, pl.ds(first, few)],
                (0, tiles.steps),
                buffers,
                meta.backend,
                functools.partial(gpu.await_previous_kernel, meta.backend),
                tiles.in_warps,
            )

            def store(i: jax.Array, taker: jax.Array) -> None:
                row, choice = gpu.div(taker, per_token), gpu.rem(taker, per_token)
                column = _column(total, row if rows == few else i) * weights[choice, row]
                gpu.write_unaligned(out.at[row, choice, mine], column.astype(out.dtype))

            if rows > few and not meta.backend.hopper:
                portable.barrier(meta.backend)  # Frees the stages for another pass.
            return _each_taker(left, jnp.minimum(_takers(left), few), store)

        def run(expert: jax.Array, routed: jax.Array) -> None:
            if rows == few:
                multiply(expert, 0, routed)
                return
            passes = gpu.div(_takers(routed) + (few - 1), few)
            lax.fori_loop(0, passes, lambda i, left: multiply(expert, i * few, left), routed)

        # A kernel must not end before the one that it follows.
        pl.when(alive == 0)(lambda: gpu.await_previous_kernel(meta.backend))
        _unless_dead(grid, alive, lambda: _if_needed(grid, alive, experts, run))

    grid = _grid(routes, stack, tiles)
    out = jax.ShapeDtypeStruct((rows, per_token, width), inner.dtype)
    scratch = {"buffers": _buffers(few, stack, tiles, meta.backend)}
    kernel = gpu.launch(
        experts_down, meta.backend, out, grid, scratch, auto_barriers=meta.backend.hopper
    )
    return kernel(meta.live, *routes, inner, stack)
