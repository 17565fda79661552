"""The causal convolution before a recurrence, with SiLU, over packed chunks.

Channels come in tiles. With `keys`, a tile is a head of Gated DeltaNet: the first `keys` are its
queries and as many again its keys, and both are normed. Taps are added to any bias, oldest
first; a tile's squares are added in an order that depends on its size alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import GRID, gpu
from pallas_kernels.backend import Op
from pallas_kernels.gpu import Ref, block
from pallas_kernels.metadata import PrefillMetadata
from pallas_kernels.recurrent import TAPS
from pallas_kernels.tiles import rounded, scan_tiles

L2_EPS = 1e-6
# Up to so many rows, the height of a piece. Whole chunks would leave cores idle.
_HEIGHTS = {256: 8, 1024: 16}


def op(tiles: int, size: int, keys: int = 0) -> Op:
    needs = {
        "channels in multiples of 512": size == gpu.LANES and tiles % 4 == 0,
        "key heads of 128, in multiples of 4": not keys or (size == gpu.LANES and keys % 4 == 0),
    }
    shapes = f"{tiles * size} channels" + (f", {keys} key heads of {size}" if keys else "")
    return Op.of("convolution", shapes, mosaic=needs, portable=needs)


def exact_taps(taps: jax.Array, dtype: Any) -> jax.Array:
    """Float32 taps as the kernels need them. Those that were stored in 16 bits stay as they are.

    A compiler fuses products with their sum differently for each height of a piece. That moves no
    bit if they are exact, so beside the 8 bits of a bfloat16 input a tap keeps 16.
    """
    return lax.reduce_precision(taps, 8, 15) if dtype == jnp.bfloat16 else taps


def mix(window: list[jax.Array], taps: jax.Array, keys: int = 0) -> jax.Array:
    """Convolves TAPS inputs [..., tiles, size], oldest first, in float32.

    taps: f32[TAPS, tiles, size], or with one more row, which is the bias.
    """
    first, *others = [
        w.astype(jnp.float32) * tap for w, tap in zip(window, taps[:TAPS], strict=True)
    ]
    x = jax.nn.silu(sum([*taps[TAPS:], *others], rounded(first)))
    if not keys:
        return x
    tile = jnp.arange(x.shape[-2])[:, None]
    factor = lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPS)
    factor *= jnp.where(tile < keys, x.shape[-1] ** -0.5, 1.0)
    return jnp.where(tile < 2 * keys, x * factor, x)


def convolve(
    projected: jax.Array, taps: jax.Array, conv: jax.Array, meta: PrefillMetadata, keys: int = 0
) -> tuple[jax.Array, jax.Array]:
    """Convolves the first columns of `projected`. Returns [rows, tiles, size] and `conv`."""
    chunks, channels, shape = len(meta.slot), taps[0].size, taps.shape[1:]

    def inputs_at(offsets: jax.Array) -> jax.Array:
        rows = jnp.maximum(jnp.arange(chunks)[:, None] * GRID + offsets, 0)
        return projected[rows, :channels].reshape(chunks, TAPS, *shape)

    # A chunk starts on the grid, where the ring's order is the order of time.
    ages = jnp.arange(TAPS)
    saved = jnp.where((meta.position > 0)[:, None, None, None], conv[meta.slot], 0)
    before = jnp.where((meta.first > 0)[:, None, None, None], saved, inputs_at(ages - TAPS))
    newest = meta.length[:, None] - 1 - (meta.length[:, None] - 1 - ages) % TAPS
    after = jnp.where((newest >= 0)[..., None, None], inputs_at(newest), before)
    save_slot = jnp.where(meta.save_slot >= 0, meta.save_slot, len(conv))
    # The barrier makes every read of the old state come before the write, which is then in place.
    before, after, conv = lax.optimization_barrier((before, after, conv))
    conv = conv.at[save_slot].set(after, mode="drop", unique_indices=True)
    if meta.backend.has_kernel(op(shape[0], shape[1], keys)):
        return _kernel(projected, before, taps, meta, keys), conv

    def chunk(_: None, i: jax.Array, projected: jax.Array) -> tuple[None, jax.Array]:
        x = projected[:, :channels].reshape(GRID, *shape)
        x = jnp.concatenate([before[i], x])
        window = [x[tap + 1 : tap + 1 + GRID] for tap in range(TAPS)]
        return None, mix(window, taps, keys).astype(projected.dtype)

    return scan_tiles(chunk, None, meta.live, GRID, projected)[1], conv


def _kernel(
    projected: jax.Array, before: jax.Array, taps: jax.Array, meta: PrefillMetadata, keys: int
) -> jax.Array:
    """Each warp walks one tile through a piece of a chunk, with the window in registers."""
    rows, burst, layout = len(projected), 8, gpu.row_layout()
    tiles, size = taps.shape[1:]
    height = next((height for most, height in _HEIGHTS.items() if rows <= most), GRID)

    def convolution(live: Ref, projected: Ref, before: Ref, taps: Ref, out: Ref) -> None:
        first, team = lax.axis_index("piece") * height, lax.axis_index("team")
        chunk, mine = gpu.div(first, GRID), block(team, 4)
        weights = [gpu.read(taps.at[tap, mine], layout) for tap in range(taps.shape[0])]
        gpu.await_previous_kernel(meta.backend)
        scale = jnp.where(team * 4 < keys, size**-0.5, 1.0)

        def walk(normed: bool) -> None:
            def turn(index: jax.Array, window: Any) -> Any:
                top = first + index * burst
                window += [gpu.read(projected.at[top + i, mine], layout) for i in range(burst)]
                for i in range(burst):
                    x = sum(weights[TAPS:], window[i] * weights[0])
                    for tap in range(1, TAPS):
                        x += window[i + tap] * weights[tap]
                    x = gpu.silu(x)
                    if normed:
                        factor = lax.rsqrt(jnp.sum(x * x, axis=1) + L2_EPS) * scale
                        x *= gpu.per_row(factor, x)
                    out[top + i, mine] = x.astype(out.dtype)
                return window[burst:]

            def inputs(source: Ref, top: Any) -> list[jax.Array]:
                return [gpu.read(source.at[top + tap, mine], layout) for tap in range(1, TAPS)]

            start = lax.cond(
                first == chunk * GRID,
                lambda: inputs(before.at[chunk], 0),
                lambda: inputs(projected, first - TAPS),
            )
            lax.fori_loop(0, height // burst, turn, start)

        @pl.when(chunk * GRID < live[0])
        def _() -> None:
            if keys:
                lax.cond(team * 4 < 2 * keys, lambda: walk(True), lambda: walk(False))
            else:
                walk(False)

    out = jax.ShapeDtypeStruct((rows, tiles, size), projected.dtype)
    grid = {"piece": rows // height, "team": tiles // 4}
    return gpu.launch(convolution, meta.backend, out, grid)(
        meta.live, projected.reshape(rows, -1, size), before, taps
    )
