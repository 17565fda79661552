"""Gated DeltaNet's causal convolution over packed chunks, with SiLU and the norm of q and k.

Taps are added oldest first, and a head's squares in an order that depends on its size alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import GRID, gdn, hopper
from pallas_kernels.gdn import TAPS, Heads
from pallas_kernels.hopper import Ref, block
from pallas_kernels.tiles import scan_tiles
from pallas_kernels.work import Chunks


def convolve(
    projected: jax.Array, taps: jax.Array, conv: jax.Array, work: Chunks, heads: Heads
) -> tuple[jax.Array, jax.Array]:
    """projected: [rows, any]. Returns q, k and v as [rows, mixed, size], and the new `conv`."""
    chunks, channels = len(work.slot), heads.mixed * heads.size

    def inputs_at(offsets: jax.Array) -> jax.Array:
        rows = jnp.maximum(jnp.arange(chunks)[:, None] * GRID + offsets, 0)
        return projected[rows, :channels].reshape(chunks, TAPS, heads.mixed, heads.size)

    # A chunk starts on the grid, where the ring's order is the order of time.
    ages = jnp.arange(TAPS)
    saved = jnp.where((work.position > 0)[:, None, None, None], conv[work.slot], 0)
    before = jnp.where((work.first > 0)[:, None, None, None], saved, inputs_at(ages - TAPS))
    newest = work.length[:, None] - 1 - (work.length[:, None] - 1 - ages) % TAPS
    after = jnp.where((newest >= 0)[..., None, None], inputs_at(newest), before)
    sink = jnp.where(work.sink >= 0, work.sink, len(conv))
    # The barrier makes every read of the old state come before the write, which is then in place.
    before, after, conv = lax.optimization_barrier((before, after, conv))
    conv = conv.at[sink].set(after, mode="drop", unique_indices=True)
    if work.form.mosaic:
        return _kernel(projected, before, taps, work, heads), conv

    def chunk(_: None, i: jax.Array, projected: jax.Array) -> tuple[None, jax.Array]:
        x = projected[:, :channels].reshape(GRID, heads.mixed, heads.size)
        x = jnp.concatenate([before[i], x])
        window = [x[tap + 1 : tap + 1 + GRID] for tap in range(TAPS)]
        return None, gdn.mix(window, taps, heads).astype(projected.dtype)

    return scan_tiles(chunk, None, work.live, GRID, projected)[1], conv


def _kernel(
    projected: jax.Array, before: jax.Array, taps: jax.Array, work: Chunks, heads: Heads
) -> jax.Array:
    """Each warp walks one head through a chunk, with the window in registers."""
    rows, burst, layout = len(projected), 8, hopper.row_layout()

    def gdn_conv(live: Ref, projected: Ref, before: Ref, taps: Ref, out: Ref) -> None:
        chunk, team = lax.axis_index("chunk"), lax.axis_index("team")
        mine = block(team, 4)
        weights = [hopper.read(taps.at[tap, mine], layout) for tap in range(TAPS)]
        hopper.follow(work.form)
        scale = jnp.where(team * 4 < heads.key, heads.size**-0.5, 1.0)

        def walk(normed: bool) -> None:
            def turn(index: jax.Array, window: Any) -> Any:
                top = chunk * GRID + index * burst
                window += [hopper.read(projected.at[top + i, mine], layout) for i in range(burst)]
                for i in range(burst):
                    x = window[i] * weights[0]
                    for tap in range(1, TAPS):
                        x += window[i + tap] * weights[tap]
                    x = hopper.silu(x)
                    if normed:
                        factor = lax.rsqrt(jnp.sum(x * x, axis=1) + gdn.L2_EPS) * scale
                        x *= hopper.per_row(factor, x)
                    out[top + i, mine] = x.astype(out.dtype)
                return window[burst:]

            start = [hopper.read(before.at[chunk, tap, mine], layout) for tap in range(1, TAPS)]
            lax.fori_loop(0, GRID // burst, turn, start)

        @pl.when(chunk * GRID < live[0])
        def _() -> None:
            lax.cond(team * 4 < 2 * heads.key, lambda: walk(True), lambda: walk(False))

    out = jax.ShapeDtypeStruct((rows, heads.mixed, heads.size), projected.dtype)
    grid = {"chunk": rows // GRID, "team": heads.mixed // 4}
    return hopper.launch(gdn_conv, work.form, out, grid)(
        work.live, projected.reshape(rows, -1, heads.size), before, taps
    )
