"""The experts of a decode step, in two kernels and with no sorting.

A block belongs to one pick of one row, and to a tile of that expert's matrix. The first row to
pick an expert streams it once for all rows, which costs no more than for one; later blocks leave.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import WGMMA, Ref, block
from pallas_kernels.matmul import GROUP, Finish, squared_relu
from pallas_kernels.router import Routes
from pallas_kernels.work import Work

_NOBODY = 2**31 - 1


class _Tiles(NamedTuple):
    height: int
    depth: int
    stages: int


def _tiles(rows: int, height: int, k: int) -> _Tiles:
    """Two blocks fit on a core."""
    depth = math.gcd(k, 128 * 128 // height if rows <= 32 else 64)
    stages = (hopper.SHARED_BYTES // 2 - 2 * rows * GROUP) // (2 * depth * (height + rows))
    return _Tiles(height, depth, min(stages, k // depth, 8))


def _takers(experts: Ref, expert: jax.Array, live: jax.Array) -> jax.Array:
    """For each row, `row * picks + pick` if it takes this expert, else `_NOBODY`."""
    (picks, rows), layout = experts.shape, WGMMA.reduce(0)
    row = plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout)
    found = (
        jnp.where(
            plgpu.load(experts.at[pick], layout=layout, optimized=False) == expert,
            row * picks + pick,
            _NOBODY,
        )
        for pick in range(picks)
    )
    return jnp.where(row < live, functools.reduce(jnp.minimum, found), _NOBODY)


def _stream(matrix: Ref, x: Ref, ring: Any, meanwhile: Callable[[], None]) -> jax.Array:
    """`matrix @ x.T`. `x` is not read until `meanwhile` has returned."""
    ws, xs, full = ring
    stages, height, depth = ws.shape
    steps = x.shape[1] // depth

    def load(source: Ref, to: Ref, step: Any, stage: Any) -> None:
        plgpu.copy_gmem_to_smem(source.at[:, block(step, depth)], to.at[stage], full.at[stage])

    def multiply(accumulator: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage = hopper.rem(step, stages)
            plgpu.barrier_wait(full.at[stage])
            plgpu.wgmma(accumulator, ws.at[stage], xs.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)

            @pl.when(step + stages < steps)
            def _() -> None:
                load(matrix, ws, step + stages, stage)
                load(x, xs, step + stages, stage)

        return accumulator[...]

    for stage in range(stages):
        load(matrix, ws, stage, stage)
    meanwhile()
    for stage in range(stages):
        load(x, xs, stage, stage)
    return pl.run_scoped(multiply, plgpu.ACC((height, x.shape[0]), jnp.float32))


def _ring(rows: int, tiles: _Tiles) -> tuple[Any, ...]:
    return (
        hopper.operand((tiles.stages, tiles.height, tiles.depth)),
        hopper.operand((tiles.stages, rows, tiles.depth)),
        plgpu.Barrier(num_arrivals=2, num_barriers=tiles.stages),
    )


def _if_first(live: jax.Array, experts: Ref, run: Callable[[jax.Array, jax.Array], None]) -> None:
    """Calls `run(expert, takers)` if no earlier row picked this block's expert."""
    row, pick = lax.axis_index("row"), lax.axis_index("pick")
    expert = experts[pick, row]
    takers = _takers(experts, expert, live)
    pl.when(takers.min() == row * experts.shape[0] + pick)(lambda: run(expert, takers))


def up(x: jax.Array, routes: Routes, stack: jax.Array, work: Work, finish: Finish) -> jax.Array:
    """[rows, width] gives [experts, rows, inner], valid for the experts that some row took."""
    (rows, k), (count, n, _) = x.shape, stack.shape
    tiles = _tiles(rows, 2 * GROUP if finish is Finish.GATED else GROUP, k)

    def experts_up(
        live: Ref, experts: Ref, x: Ref, stack: Ref, out: Ref, ring: Any, staged: Ref
    ) -> None:
        # The router has used `live`, so dead blocks can make room without waiting for it to end.
        tile, alive = lax.axis_index("tile"), live[0]

        def run(expert: jax.Array, _: jax.Array) -> None:
            total = _stream(stack.at[expert, block(tile, tiles.height)], x, ring, lambda: None)
            if finish is Finish.GATED:
                total = hopper.silu(total[:GROUP]) * total[GROUP:]
            else:
                total = squared_relu(total)
            hopper.write_transposed(staged, total)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[expert, :, block(tile, GROUP)])
            plgpu.wait_smem_to_gmem(0)

        @pl.when(lax.axis_index("row") < jnp.maximum(alive, 1))
        def _() -> None:
            hopper.follow(work.form)
            _if_first(alive, experts, run)

    grid = {"row": rows, "pick": len(routes.experts), "tile": n // tiles.height}
    out = jax.ShapeDtypeStruct((count, rows, grid["tile"] * GROUP), x.dtype)
    scratch = {"ring": _ring(rows, tiles), "staged": hopper.operand((rows, GROUP))}
    kernel = hopper.launch(experts_up, work.form, out, grid, scratch)
    return kernel(work.live, routes.experts, x, stack)


def down(inner: jax.Array, routes: Routes, stack: jax.Array, work: Work) -> jax.Array:
    """What `up` gave becomes the weighted [rows, picks, width] of the live rows."""
    (picks, rows), (_, width, k) = routes.experts.shape, stack.shape
    tiles = _tiles(rows, math.gcd(width, 256 if rows <= 32 else 128), k)

    def experts_down(
        live: Ref, experts: Ref, weights: Ref, inner: Ref, stack: Ref, out: Ref, ring: Any
    ) -> None:
        # `up` has used the routes, so the first weights can load while it runs.
        mine, alive = block(lax.axis_index("tile"), tiles.height), live[0]

        def run(expert: jax.Array, takers: jax.Array) -> None:
            follow = functools.partial(hopper.follow, work.form)
            total = _stream(stack.at[expert, mine], inner.at[expert], ring, follow)

            @pl.loop(0, jnp.sum((takers != _NOBODY).astype(jnp.int32)), init_carry=takers)
            def _(_: jax.Array, left: jax.Array) -> jax.Array:
                taker = left.min()
                row, pick = hopper.div(taker, picks), hopper.rem(taker, picks)
                column = jnp.where(hopper.iota(total.shape, 1) == row, total, 0.0).sum(axis=1)
                column *= weights[pick, row]
                hopper.write_sparsely(out.at[row, pick, mine], column.astype(out.dtype))
                return jnp.where(left == taker, _NOBODY, left)

        # A kernel must not end before the one that it follows.
        pl.when(alive == 0)(lambda: hopper.follow(work.form))
        pl.when(lax.axis_index("row") < alive)(lambda: _if_first(alive, experts, run))

    grid = {"row": rows, "pick": picks, "tile": width // tiles.height}
    out = jax.ShapeDtypeStruct((rows, picks, width), inner.dtype)
    kernel = hopper.launch(experts_down, work.form, out, grid, {"ring": _ring(rows, tiles)})
    return kernel(work.live, *routes, inner, stack)
