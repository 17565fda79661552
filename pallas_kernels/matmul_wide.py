"""The matmul kernel for many rows, which is bound by the tensor cores."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu, hopper, operands
from pallas_kernels.activations import Rounded
from pallas_kernels.epilogues import GROUP, Epilogue, finish_rows, squared_relu
from pallas_kernels.gpu import Ref, block
from pallas_kernels.metadata import Metadata
from pallas_kernels.operands import Band, Operand, Split
from pallas_kernels.tiled import COLUMNS, ROWS, Tiled


@dataclasses.dataclass(frozen=True)
class WideTiles:
    """Of a block. Its two computing warpgroups halve the rows, or a `Tiled` weight's columns."""

    rows: int
    columns: int
    band: int = 2048  # Rows that go through all columns together, so that they stay in L2.


# The tiles on offer, each with its rate on an H200 relative to the best; the last four are guesses.
_WIDE = {
    WideTiles(128, 256): 1.0,
    WideTiles(256, 160): 1.0,
    WideTiles(256, 128): 0.99,
    WideTiles(128, 160): 0.93,
    WideTiles(128, 128): 0.88,
    WideTiles(128, 224): 0.97,
    WideTiles(128, 96): 0.7,
    WideTiles(128, 64): 0.55,
    WideTiles(128, 32): 0.3,
}
_WIDE_TILED = {WideTiles(128, 256): 1.0, WideTiles(128, 128): 0.85}
_GRAIN = 32  # Rows that are copied at a time, of a tile that may be partly filled.


def wide_tiles(rows: int, weight: Operand, gated: bool, cores: int, parts: int = 1) -> WideTiles:
    """The tiles that finish soonest, counting the cores that idle in the last wave."""
    n, tiled = weight.shape[0], isinstance(weight, Tiled)
    rates = _WIDE_TILED if tiled else _WIDE

    def time(tiles: WideTiles) -> float:
        waves = pl.cdiv(parts * (rows // tiles.rows) * pl.cdiv(n, tiles.columns), cores)
        return waves * tiles.rows * tiles.columns / rates[tiles]

    def fits(tiles: WideTiles) -> bool:
        whole_pairs = not gated or tiles.columns % (2 * GROUP * (1 + tiled)) == 0
        return rows % tiles.rows == 0 and (tiled or tiles.columns <= n) and whole_pairs

    return min(filter(fits, rates), key=time)


def wide_kernel(
    x: jax.Array | Rounded,
    weight: Operand,
    meta: Metadata,
    dtype: Any,
    epilogue: Epilogue,
    tiles: WideTiles,
    owner: jax.Array | None = None,
    split: Split | None = None,
    gains: jax.Array | None = None,
    filled: jax.Array | None = None,
) -> jax.Array:
    """For many rows: persistent blocks, each one warpgroup that loads and two that compute.

    With `owner`, the weight is a stack, and tile `i` of rows is multiplied by `weight[owner[i]]`.
    With `filled`, only that tile's first `filled[i]` rows matter, which saves work on the others.
    With `split`, the result is [rows, parts, n]. `gains`, f32[rows], multiply each row's sums.
    Only the left operand can come from registers, so a `Tiled` weight's product is transposed.
    A `Rounded` input takes an FP8 weight as it is, and scales the sum of each unit's columns.
    """
    rounded = isinstance(x, Rounded)
    values = x.codes if isinstance(x, Rounded) else operands.in_order(x, weight)
    (rows, k), n = values.shape, weight.shape[-2]
    gated, tiled = epilogue is Epilogue.GATED, isinstance(weight, Tiled)
    depth, half = (COLUMNS, tiles.columns // 2) if tiled else (64, tiles.rows // 2)
    (parts, length), bands = split or (1, k), pl.cdiv(n, tiles.columns)
    steps, across, cores = pl.cdiv(length, depth), parts * bands, meta.backend.cores
    piece = math.gcd(tiles.columns, 64)  # Columns that are stored at a time.
    out_columns = tiles.columns // 2 if gated else tiles.columns
    exits = 1 if tiled else 2  # Stores that a warpgroup may have in flight.
    staging = 2 * exits * 64 * piece * jnp.dtype(dtype).itemsize
    stage_bytes = values.itemsize * depth * tiles.rows + operands.tile_bytes(
        weight, tiles.columns, depth
    )
    stages = min(10, (hopper.SHARED_BYTES - staging) // stage_bytes)
    band = tiles.band // tiles.rows
    grain = tiles.rows if filled is None else _GRAIN
    # Then a warpgroup skips all its stores of a tile or none, and `send` counts on that.
    assert filled is None or tiles.rows == 128

    def matmul(
        given: tuple[Ref, ...], out: Ref, xs: Ref, ws: Ref, outs: Ref, full: Ref, empty: Ref
    ) -> None:
        live, inputs, weight, owners, row_gains, fills = given
        x: Ref = inputs.codes if rounded else inputs
        gpu.await_previous_kernel(meta.backend)
        core, warpgroup = lax.axis_index("core"), lax.axis_index("warpgroup")
        down = gpu.div(live[0] + (tiles.rows - 1), tiles.rows)
        turns = gpu.div(down * across + (cores - 1) - core, cores)

        def place(turn: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
            """The tile of rows, that of columns, and the part of K."""
            index = turn * cores + core
            top = gpu.div(index, band * across) * band
            height, within = jnp.minimum(down - top, band), gpu.rem(index, band * across)
            i, j = top + gpu.rem(within, height), gpu.div(within, height)
            return (i, gpu.rem(j, bands), gpu.div(j, bands)) if split else (i, j, 0)

        def load(turn: jax.Array) -> None:
            i, j, part = place(turn)
            columns = Band(weight, j, tiles.columns, None if owner is None else owners[i])

            # A barrier counts its copies, so the last rows in use stand in for the others.
            last = 0 if filled is None else gpu.div(fills[i] - 1, grain)
            first = i * (tiles.rows // grain)
            sources = [
                first,
                *(first + jnp.minimum(g, last) for g in range(1, tiles.rows // grain)),
            ]

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = hopper.await_stage(empty, turn * steps + step, stages)
                step = part * steps + step if split else step
                for g, source in enumerate(sources):
                    some = x.at[block(source, grain), block(step, depth)]
                    plgpu.copy_gmem_to_smem(some, xs.at[stage, block(g, grain)], full.at[stage])
                plgpu.copy_gmem_to_smem(columns.tile(step, depth), ws.at[stage], full.at[stage])

        def product(turn: jax.Array, own: Band | None) -> jax.Array:
            """`own` is the warpgroup's half of a `Tiled` weight."""

            def release(step: Any) -> None:
                plgpu.barrier_arrive(empty.at[gpu.rem(turn * steps + step, stages)])

            def multiply(accumulator: Ref) -> jax.Array:
                @pl.loop(0, steps)
                def _(step: jax.Array) -> None:
                    stage = gpu.rem(turn * steps + step, stages)
                    plgpu.barrier_wait(full.at[stage])
                    if own:
                        units = ws.at[stage, block(warpgroup, half // ROWS)]
                        own.multiply(accumulator, units, xs.at[stage], meta.backend)
                        release(step)
                    else:
                        left = xs.at[stage, block(warpgroup, half)]
                        plgpu.wgmma(accumulator, left, ws.at[stage].transpose((1, 0)))
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: release(step - 1))

                total = accumulator[...]
                if not own:
                    release(steps - 1)
                return total

            shape = half, tiles.rows if own else tiles.columns
            return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

        def product_fp8(turn: jax.Array, own: Band) -> jax.Array:
            def add(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                stage = gpu.rem(turn * steps + step, stages)
                plgpu.barrier_wait(full.at[stage])
                units = ws.at[stage, block(warpgroup, half // ROWS)]
                totals = own.multiply_fp8(totals, units, xs.at[stage], meta.backend.interpret)
                plgpu.barrier_arrive(empty.at[stage])
                return totals

            zeros = [gpu.filled((ROWS, tiles.rows), 0.0, gpu.WGMMA)] * (half // ROWS)
            total = jnp.concatenate(lax.fori_loop(0, steps, add, zeros))
            mine = inputs.scales.at[block(place(turn)[0], tiles.rows)]
            return operands.scaled_columns(total, mine)

        def send(
            count: int, value: jax.Array, top: jax.Array, part: Any, left: jax.Array, end: Any
        ) -> None:
            """Stores 64 rows from `top` on, as far as they lie before `end`, if that is given."""
            staged = outs.at[warpgroup, count % exits]
            plgpu.wait_smem_to_gmem(min(count, exits - 1), wait_read_only=True)
            if tiled:
                gpu.write_transposed(staged, value)
            else:
                staged[...] = value.astype(dtype)
            plgpu.commit_smem()
            here = (part, pl.ds(left, piece)) if split else (pl.ds(left, piece),)
            if end is None:
                plgpu.copy_smem_to_gmem(staged, out.at[pl.ds(top, 64), *here])
                return
            for r in range(0, 64, grain):
                some = staged.at[pl.ds(r, grain)], out.at[pl.ds(top + r, grain), *here]
                pl.when(top + r < end)(functools.partial(plgpu.copy_smem_to_gmem, *some))

        def end_of(i: jax.Array) -> Any:
            return None if filled is None else i * tiles.rows + fills[i]

        def compute_dense(turn: jax.Array) -> None:
            i, j, part = place(turn)
            factors, end = None, end_of(i)
            if gains is not None:
                mine = row_gains.at[block(2 * i + warpgroup, half)]
                factors = gpu.read(mine, gpu.WGMMA.reduce(1))
            total = operands.scaled(product(turn, None), factors)
            pieces = [(r, c) for r in range(0, half, 64) for c in range(0, out_columns, piece)]
            for count, (r, c) in enumerate(pieces):
                if gated:
                    gate = total[r : r + 64, 2 * c : 2 * c + GROUP]
                    value = gpu.silu(gate) * total[r : r + 64, 2 * c + GROUP : 2 * (c + GROUP)]
                else:
                    value = total[r : r + 64, c : c + piece]
                if epilogue is Epilogue.SQUARED:
                    value = squared_relu(value)
                top = i * tiles.rows + warpgroup * half + r
                send(count, value, top, part, j * out_columns + c, end)

        def compute_if_filled(turn: jax.Array) -> None:
            """Multiplying padding would take no time, but it takes power and so slows the clock."""

            def release(step: jax.Array) -> None:
                stage = gpu.rem(turn * steps + step, stages)
                plgpu.barrier_wait(full.at[stage])
                plgpu.barrier_arrive(empty.at[stage])

            mine = fills[place(turn)[0]] > warpgroup * half
            lax.cond(mine, lambda: compute_dense(turn), lambda: pl.loop(0, steps)(release))

        def compute_tiled(turn: jax.Array) -> None:
            i, j, part = place(turn)
            own = Band(weight, 2 * j + warpgroup, half, None if owner is None else owners[i])
            factors, end = own.factors(), end_of(i)
            total = product_fp8(turn, own) if rounded else product(turn, own)
            total = operands.scaled(total, factors)
            if gains is not None:
                total = operands.scaled_columns(total, row_gains.at[block(i, tiles.rows)])
            total = finish_rows(total, epilogue)
            for c in range(0, len(total), piece):
                for r in range(0, tiles.rows, 64):
                    value = total[c : c + piece, r : r + 64]
                    send(0, value, i * tiles.rows + r, part, own.index * len(total) + c, end)

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, turns)(load)
            hopper.drain(empty, turns * steps, stages)

        @pl.when(warpgroup < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            dense = compute_dense if filled is None else compute_if_filled
            pl.loop(0, turns)(compute_tiled if tiled else dense)
            plgpu.wait_smem_to_gmem(0)

    scratch = {
        "xs": gpu.operand((stages, tiles.rows, depth), values.dtype),
        "ws": operands.buffer(weight, stages, tiles.columns, depth),
        "outs": gpu.operand((2, exits, 64, piece), dtype),
        "full": plgpu.Barrier(num_arrivals=1 + tiles.rows // grain, num_barriers=stages),
        "empty": plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    }
    out = jax.ShapeDtypeStruct((rows, parts, n) if split else (rows, n // 2 if gated else n), dtype)
    kernel = gpu.launch(matmul, meta.backend, out, {"core": cores}, scratch, 3, f"wide_{n}x{k}")
    return kernel((meta.live, x if rounded else values, weight, owner, gains, filled))
