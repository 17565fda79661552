"""One token of Gated DeltaNet for each row: convolution, recurrence and gated norm.

Every sum runs within one head of one row, in an order that depends on the head's size alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import gdn, hopper
from pallas_kernels.gdn import TAPS, Heads, State, Weights
from pallas_kernels.hopper import Ref, block
from pallas_kernels.norm import rms
from pallas_kernels.tiles import scan_tiles
from pallas_kernels.work import Rows


def step(
    projected: jax.Array, weights: Weights, state: State, work: Rows, heads: Heads, eps: float
) -> tuple[jax.Array, State]:
    """projected: [rows, any]. Returns [rows, value * size] and the state."""
    if work.form.mosaic:
        return _kernel(projected, weights, state, work, heads, eps)

    def row(state: State, i: jax.Array, projected: jax.Array) -> tuple[State, jax.Array]:
        slot, position = work.slot[i], work.position[i]
        x, z = jnp.split(projected[0, : heads.b].reshape(-1, heads.size), [heads.mixed])
        # Read out first, or XLA would copy every slot's state to update this one.
        ring, rec, x = lax.optimization_barrier((state.conv[slot], state.rec[slot], x))
        window = [ring[(position + age) % TAPS] for age in range(1, TAPS)] + [x]
        q, k, v = gdn.split(gdn.mix(window, weights.taps, heads), heads)
        beta, log_decay = gdn.gates(projected[0, heads.b :][: 2 * heads.value], weights)
        rec *= jnp.exp(log_decay)[:, None, None]
        delta = (v - jnp.sum(rec * k[:, None], axis=-1)) * beta[:, None]
        rec = lax.optimization_barrier(rec + delta[..., None] * k[:, None])
        out = rms(jnp.sum(rec * q[:, None], axis=-1), weights.scale, eps)
        out *= jax.nn.silu(z.astype(jnp.float32))
        ring = jnp.where((jnp.arange(TAPS) == position % TAPS)[:, None, None], x, ring)
        state = State(state.conv.at[slot].set(ring), state.rec.at[slot].set(rec))
        return state, out.reshape(1, -1).astype(projected.dtype)

    state, out = scan_tiles(row, state, work.live, 1, projected)
    return out, state


def _kernel(
    projected: jax.Array, weights: Weights, state: State, work: Rows, heads: Heads, eps: float
) -> tuple[jax.Array, State]:
    """A block holds one head's matrix in registers."""
    size = heads.size
    flat, matrix = hopper.flat_layout(size), hopper.row_layout(lanes=8)

    def gdn_step(
        live: Ref,
        slots: Ref,
        positions: Ref,
        projected: Ref,
        weights: Any,
        conv: Ref,
        rec: Ref,
        out: Ref,
        vectors: Ref,
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        key = hopper.div(head, heads.group)
        sources = (key, heads.key + key, 2 * heads.key + head)
        taps = [[hopper.read(weights.taps.at[t, s], flat) for t in range(TAPS)] for s in sources]
        rate, bias = weights.rate[head], weights.bias[head]
        scale = hopper.read(weights.scale, flat)
        hopper.follow(work.form)
        slot, position = slots[row], positions[row]

        def unit(x: jax.Array) -> jax.Array:
            return x * lax.rsqrt(jnp.sum(x * x) + gdn.L2_EPS)

        @pl.when(row < live[0])
        def _() -> None:
            held = hopper.read(rec.at[slot, head], matrix)
            b = projected[row, heads.b + head].astype(jnp.float32)
            a = projected[row, heads.b + heads.value + head].astype(jnp.float32) + bias
            z = hopper.read(projected.at[row, block(heads.mixed + head, size)], flat)
            inputs = [hopper.read(projected.at[row, block(s, size)], flat) for s in sources]
            mixed = []
            for source, x, tap in zip(sources, inputs, taps, strict=True):
                total = x * tap[-1]
                for t in range(TAPS - 1):
                    older = conv.at[slot, hopper.rem(position + t + 1, TAPS), source]
                    total += hopper.read(older, flat) * tap[t]
                mixed.append(hopper.silu(total))
            for i, value in enumerate(mixed):
                vectors[i] = value

            q = unit(hopper.read(vectors.at[0], matrix.reduce(0))) * size**-0.5
            k = unit(hopper.read(vectors.at[1], matrix.reduce(0)))
            v = hopper.read(vectors.at[2], matrix.reduce(1))
            held *= jnp.exp(rate * (jnp.maximum(a, 0.0) + jnp.log(1.0 + jnp.exp(-jnp.abs(a)))))
            delta = (v - jnp.sum(held * hopper.per_column(k, held), axis=1)) * hopper.sigmoid(b)
            held += hopper.per_row(delta, held) * hopper.per_column(k, held)
            vectors[3] = jnp.sum(held * hopper.per_column(q, held), axis=1)
            rec[slot, head] = held

            o = hopper.read(vectors.at[3], flat)
            o *= lax.rsqrt(jnp.sum(o * o) * (1 / size) + eps) * scale
            out[row, block(head, size)] = (o * hopper.silu(z)).astype(out.dtype)

            def remember(i: int) -> None:
                conv[slot, hopper.rem(position, TAPS), sources[i]] = inputs[i].astype(conv.dtype)

            remember(2)

            @pl.when(head == key * heads.group)
            def _() -> None:
                remember(0)
                remember(1)

    conv, rec = jax.new_ref(state.conv), jax.new_ref(state.rec)
    rows = len(projected)
    out = hopper.launch(
        gdn_step,
        work.form,
        jax.ShapeDtypeStruct((rows, heads.value * size), projected.dtype),
        {"row": rows, "head": heads.value},
        {"vectors": hopper.plain((4, size))},
    )(work.live, work.slot, work.position, projected, weights, conv, rec)
    return out, State(jax.freeze(conv), jax.freeze(rec))
