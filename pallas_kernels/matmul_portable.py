"""The product in every portable matmul: a band of the weight times a tile of rows, by `mma`.

The weight is the left operand, in prefill and decode alike. K is added in order, by 16.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies, gpu, operands, portable
from pallas_kernels.backend import Backend
from pallas_kernels.epilogues import GROUP, Epilogue, finish_rows
from pallas_kernels.gpu import Ref, block
from pallas_kernels.jax_internals import PORTABLE_SHARED_BYTES
from pallas_kernels.metadata import Metadata
from pallas_kernels.operands import Band, Operand, Split
from pallas_kernels.tiled import COLUMNS, Tiled

# Room for a block's stages.
ALONE = PORTABLE_SHARED_BYTES // 1024 * 1024  # In a kernel that holds nothing else.
PAIRED = 47 * 1024  # With the scratch of reductions, two such blocks fit on a core of any card.
_BAND = 8  # Most tiles of rows that go through all columns together, so that they stay in L2.


def stages_within(room: int, weight: Operand, height: int, rows: int, depth: int) -> int:
    return room // (operands.tile_bytes(weight, height, depth) + 2 * depth * rows)


def depth_and_stages(
    room: int, weight: Operand, height: int, rows: int, most: int = ALONE
) -> tuple[int, int]:
    """The deepest tiles of which three fit in `room`, or else the shallowest, within `most`."""
    depths = (2 * COLUMNS, COLUMNS) if isinstance(weight, Tiled) else (128, 64)
    for depth in depths:
        if (stages := stages_within(room, weight, height, rows, depth)) >= 3:
            return depth, min(stages, 4)
    return depth, min(stages_within(most, weight, height, rows, depth), 3)


def product(
    band: Band, x: Ref, top: Any, steps: tuple[Any, int], ws: Ref, xs: Ref, backend: Backend
) -> jax.Array:
    """In a kernel, `band @ x[top:].T` over some tiles of K: `steps` is the first and how many."""
    (first, count), (stages, rows, depth) = steps, xs.shape

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        band.start_copy(first + step, depth, ws.at[stage], backend)
        copies.start(backend, x, top, (first + step) * depth, xs.at[stage])

    def use(stage: jax.Array, total: jax.Array) -> jax.Array:
        return band.multiply_in_warps(total, ws.at[stage], xs.at[stage], backend)

    zeros = gpu.filled((band.height, rows), 0.0, portable.layouts(band.height)[2])
    total = copies.pipeline(backend, count, stages, fetch, use, zeros)
    return operands.scaled(plgpu.layout_cast(total, gpu.WGMMA), band.factors())


def write_transposed(out: Ref, value: jax.Array) -> None:
    """From registers to global memory. No bounds are checked."""
    value = plgpu.layout_cast(value.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    gpu.write_unaligned(out.transpose((1, 0)), value)


def wide_kernel(
    x: jax.Array,
    weight: Operand,
    meta: Metadata,
    dtype: Any,
    epilogue: Epilogue,
    owner: jax.Array | None = None,
    split: Split | None = None,
    gains: jax.Array | None = None,
) -> jax.Array:
    """For many rows, with a block for each tile. Otherwise as `matmul_wide.wide_kernel`."""
    (rows, k), n, backend = x.shape, weight.shape[-2], meta.backend
    parts, length = split or (1, k)
    columns = n // 2 if epilogue is Epilogue.GATED else n
    height = min(n, 2 * GROUP)
    across, tile_rows = pl.cdiv(n, height), 128
    plan = functools.partial(depth_and_stages, ALONE, weight, height)
    cramped = plan(tile_rows)[1] < 2
    if cramped or parts * across * rows // tile_rows < backend.cores:
        tile_rows //= 2
    depth, stages = plan(tile_rows)
    per_owner = rows if owner is None else rows // len(owner)
    band = next(count for count in range(_BAND, 0, -1) if per_owner // tile_rows % count == 0)

    def matmul(given: tuple[Ref, ...], out: Ref, xs: Ref, ws: Ref) -> None:
        live, x, weight, owners, row_gains = given
        i, j = lax.axis_index("band") * band + lax.axis_index("down"), lax.axis_index("across")

        @pl.when(i * tile_rows < live[0])
        def _() -> None:
            matrix = None if owner is None else owners[gpu.div(i * tile_rows, per_owner)]
            part, count = lax.axis_index("part") if split else 0, pl.cdiv(length, depth)
            own, steps = Band(weight, j, height, matrix), (part * count, count)
            total = product(own, x, i * tile_rows, steps, ws, xs, backend)
            if gains is not None:
                total = operands.scaled_columns(total, row_gains.at[block(i, tile_rows)])
            total = finish_rows(total, epilogue)
            for top in range(0, len(total), GROUP):

                @pl.when(j * len(total) + top < columns)
                def _(top: int = top) -> None:
                    left = part * columns + j * len(total) + top
                    place = out.at[block(i, tile_rows), pl.ds(left, GROUP)]
                    write_transposed(place, total[top : top + GROUP])

    scratch = {
        "xs": gpu.operand((stages, tile_rows, depth)),
        "ws": operands.buffer(weight, stages, height, depth),
    }
    out = jax.ShapeDtypeStruct((rows, parts * columns), dtype)
    grid = {"band": rows // (band * tile_rows), "across": across, "down": band}
    grid = {"part": parts} | grid if split else grid
    name = f"wide_{n}x{k}"
    kernel = gpu.launch(matmul, backend, out, grid, scratch, name=name, auto_barriers=False)
    result = kernel((meta.live, operands.in_order(x, weight), weight, owner, gains))
    return result.reshape(rows, parts, n) if split else result
