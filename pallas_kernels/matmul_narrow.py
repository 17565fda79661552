"""The matmul kernel for few rows: each block streams a band of the weight as the left operand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu, hopper, matmul_portable, operands
from pallas_kernels.backend import Backend
from pallas_kernels.epilogues import GROUP, Epilogue, finish_rows
from pallas_kernels.gpu import Ref, block
from pallas_kernels.metadata import Metadata
from pallas_kernels.operands import Band, Operand, Split
from pallas_kernels.tiled import COLUMNS, Tiled

NARROW_ROWS = 128  # The most, since a thread holds a part of each row's sums in registers.
_DEPTH = 256  # Of the deepest tile. K is split at its multiples.
_CORES = 132  # An H100's. The split of K must not follow the device at hand.
_DENSE_ROOM = 72 * 1024  # Of a portable block: three fit on an H100's core, and two on an A100's.


@dataclasses.dataclass(frozen=True)
class NarrowTiles:
    depth: int
    stages: int
    steps: int  # Of each part.
    parts: int = 1
    in_warps: bool = False  # See `stream_product`.


def split_of(weight: Operand) -> Split:
    """Enough parts to give every core a band of the weight."""
    (n, k), parts = weight.shape, 1
    if isinstance(weight, Tiled):  # Two or three blocks a core; more slow `add_norm`.
        parts = min(8, max(1, 5 * _CORES * GROUP // (2 * n)))
    else:
        while parts * n // GROUP < 128:
            parts *= 2
    length = min(k, pl.cdiv(k, parts * _DEPTH) * _DEPTH)
    return Split(pl.cdiv(k, length), length)


def narrow_tiles(
    rows: int, weight: Operand, n: int, backend: Backend, *, gated: bool, split: bool
) -> NarrowTiles:
    """Tiles that keep enough of the weight in flight to fill the memory bus.

    `n` counts the rows of all the weights that share the kernel.
    """
    k, height = weight.shape[1], 2 * GROUP if gated else GROUP
    parts, length = split_of(weight) if split else (1, k)
    if not backend.hopper:  # Unpacking needs several blocks on a core, and a dense weight does not.
        room = matmul_portable.PAIRED if isinstance(weight, Tiled) else _DENSE_ROOM
        depth, stages = matmul_portable.depth_and_stages(room, weight, height, rows)
        return NarrowTiles(depth, stages, pl.cdiv(length, depth), parts)
    blocks = parts * n // height
    if isinstance(weight, Tiled):
        share, most = min(4, max(2, pl.cdiv(blocks, _CORES))), 3
        depth = _DEPTH if k >= _DEPTH else COLUMNS
        if _stages(rows, weight, height, depth, share) < 3:
            depth = COLUMNS
    else:
        # Two blocks must fit on a core, or three if a few would otherwise wait for a second wave.
        share, most = 3 if 256 < blocks <= 384 else 2, 4
        depth = min(k, _DEPTH // 2 if gated or rows > 32 or share == 3 else _DEPTH)
    stages = min(most, max(2, _stages(rows, weight, height, depth, share)))
    return NarrowTiles(depth, stages, pl.cdiv(length, depth), parts, suits_warps(weight, rows))


def halved_tiles(rows: int, weight: Operand, backend: Backend) -> NarrowTiles | None:
    """For a short prompt in two pieces, if each block then has a core to itself.

    The wide kernel's few blocks would each read all the rows, and be bound by that.
    """
    (n, k), dense = weight.shape, backend.hopper and not isinstance(weight, Tiled)
    if not (dense and rows == NARROW_ROWS and 2 * n // GROUP <= backend.cores):
        return None
    depth = _DEPTH if k >= _DEPTH else GROUP
    return NarrowTiles(depth, _stages(rows // 2, weight, GROUP, depth, 1), pl.cdiv(k, depth))


def suits_warps(weight: Operand, rows: int) -> bool:
    """On an H200, `mma` is faster than `wgmma` at 8 rows, and slower at 32."""
    return isinstance(weight, Tiled) and rows <= 16


def _stages(rows: int, weight: Operand, height: int, depth: int, share: int) -> int:
    """How many fit if `share` blocks are on a core."""
    stage = operands.tile_bytes(weight, height, depth) + 2 * depth * rows
    return (hopper.SHARED_BYTES // share - 4 * rows * GROUP) // stage


def arrivals(backend: Backend, stages: int) -> Any:
    """The barriers of `stream_product`."""
    return plgpu.Barrier(num_arrivals=2, num_barriers=stages) if backend.hopper else None


def exit_buffer(backend: Backend, rows: int, dtype: Any) -> Any:
    """For `send`."""
    return gpu.operand((rows, GROUP), dtype) if backend.hopper else None


def send(backend: Backend, value: jax.Array, staged: Ref, place: Callable[[], Ref]) -> None:
    """In a kernel, stores the transpose of [GROUP, rows] in global memory."""
    if not backend.hopper:
        matmul_portable.write_transposed(place(), value)
        return
    gpu.write_transposed(staged, value)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, place())
    plgpu.wait_smem_to_gmem(0)


def stream_product(
    band: Band,
    x: Ref,
    steps: tuple[Any, int],
    buffers: tuple[Ref, Ref, Ref],
    backend: Backend,
    before_x: Callable[[], None] = lambda: None,
    in_warps: bool = False,
) -> jax.Array:
    """In a kernel, `band @ x.T` over some tiles of K in order: `steps` is the first and how many.

    `buffers` are the stages of both operands and their barriers. The first weights are on their
    way before `before_x` is called, and no `x` is read until it has returned.
    `in_warps` multiplies by `mma`, which the interpreter lacks.
    """
    (ws, xs, full), (first, count) = buffers, steps
    if not backend.hopper:
        return matmul_portable.product(band, x, 0, steps, ws, xs, backend)
    stages, rows, depth = xs.shape

    def load_weight(step: Any, stage: Any) -> None:
        plgpu.copy_gmem_to_smem(band.tile(first + step, depth), ws.at[stage], full.at[stage])

    def load_x(step: Any, stage: Any) -> None:
        plgpu.copy_gmem_to_smem(x.at[:, block(first + step, depth)], xs.at[stage], full.at[stage])

    def walk(use: Callable[[Any, Ref, Ref], Any], carry: Any) -> Any:
        def turn(step: jax.Array, carry: Any) -> Any:
            stage = gpu.rem(step, stages)
            plgpu.barrier_wait(full.at[stage])
            carry = use(carry, ws.at[stage], xs.at[stage])

            @pl.when(step + stages < count)
            def _() -> None:
                load_weight(step + stages, stage)
                load_x(step + stages, stage)

            return carry

        return lax.fori_loop(0, count, turn, carry)

    def multiply(accumulator: Ref) -> jax.Array:
        walk(lambda _, staged, x: band.multiply(accumulator, staged, x, backend), None)
        return accumulator[...]

    for stage in range(stages):
        load_weight(stage, stage)
    factors = band.factors()
    before_x()
    for stage in range(stages):
        load_x(stage, stage)
    if in_warps and not backend.interpret:
        add = functools.partial(band.multiply_in_warps, backend=backend)
        zeros = gpu.filled((band.height, rows), 0.0, plgpu.Layout.MMA_ACC(x.dtype))
        total = plgpu.layout_cast(walk(add, zeros), gpu.WGMMA)
    else:
        total = pl.run_scoped(multiply, plgpu.ACC((band.height, rows), jnp.float32))
    return operands.scaled(total, factors)


def _fitted(
    tiles: NarrowTiles, weight: Operand, height: int, rows: int, backend: Backend
) -> NarrowTiles:
    most = tiles.steps
    if not backend.hopper:  # It refills a stage only after the next has arrived.
        room = matmul_portable.ALONE
        most = min(most + 1, matmul_portable.stages_within(room, weight, height, rows, tiles.depth))
    return dataclasses.replace(tiles, stages=min(tiles.stages, most))


def narrow_kernel(
    x: jax.Array,
    weights: Sequence[tuple[Operand, NarrowTiles]],
    meta: Metadata,
    dtype: Any,
    epilogue: Epilogue,
    pieces: int = 1,
) -> jax.Array:
    """`x` times weights that lie one above the other. Each part of K gets columns of its own.

    A block takes one of so many `pieces` of the rows.
    """
    rows, k, parts = len(x) // pieces, x.shape[1], weights[0][1].parts
    height = 2 * GROUP if epilogue is Epilogue.GATED else GROUP
    counts = [weight.shape[0] // height for weight, _ in weights]
    plans = [_fitted(tiles, weight, height, rows, meta.backend) for weight, tiles in weights]
    buffers = [
        (
            gpu.operand((tiles.stages, rows, tiles.depth)),
            operands.buffer(weight, tiles.stages, height, tiles.depth),
        )
        for (weight, _), tiles in zip(weights, plans, strict=True)
    ]

    def matmul(given: Any, out: Ref, own: Any, staged: Ref, full: Any) -> None:
        tile, part = lax.axis_index("tile"), lax.axis_index("part")
        mine = block(lax.axis_index("piece"), rows) if pieces > 1 else slice(None)

        def place() -> Ref:
            return out.at[mine, block(part * sum(counts) + tile, GROUP)]

        def run(i: int, xs: Ref, ws: Ref) -> None:
            (x, weight), steps = given[i], plans[i].steps
            total = stream_product(
                Band(weight, tile - sum(counts[:i]), height),
                x.at[mine],
                (part * steps, steps),
                (ws, xs, full[i]),
                meta.backend,
                before_x=lambda: gpu.await_previous_kernel(meta.backend),
                in_warps=plans[i].in_warps,
            )
            send(meta.backend, finish_rows(total, epilogue), staged, place)

        if own:
            run(0, *own)
            return
        for i, shapes in enumerate(buffers):  # Scoped, so that the branches share their memory.
            scoped = functools.partial(
                pl.run_scoped, functools.partial(run, i), *shapes, collective_axes="warpgroup"
            )
            pl.when((tile >= sum(counts[:i])) & (tile < sum(counts[: i + 1])))(scoped)

    scratch = {
        "own": buffers[0] if len(buffers) == 1 else (),
        "staged": exit_buffer(meta.backend, rows, dtype),
        "full": [arrivals(meta.backend, tiles.stages) for tiles in plans],
    }
    out = jax.ShapeDtypeStruct((len(x), parts * sum(counts) * GROUP), dtype)
    grid, name = {"tile": sum(counts), "part": parts}, f"narrow_{sum(counts) * height}x{k}"
    grid |= {"piece": pieces} if pieces > 1 else {}
    synced = meta.backend.hopper
    kernel = gpu.launch(matmul, meta.backend, out, grid, scratch, name=name, auto_barriers=synced)
    return kernel([(operands.in_order(x, weight), weight) for weight, _ in weights])
