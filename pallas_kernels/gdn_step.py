"""Gated DeltaNet token by token: convolution, recurrence and gated norm.

Every sum runs within one head of one row, in an order that depends on the head's size alone. A
plain step and a run of drafts go through the same code, so a token gets the same bits in either.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import convolution, gdn, gpu, recurrent
from pallas_kernels.gdn import Heads, Weights
from pallas_kernels.gpu import Ref, block
from pallas_kernels.metadata import (
    DecodeMetadata,
    ForcedMetadata,
    PendingState,
    VerifyMetadata,
    run_lengths,
)
from pallas_kernels.norm import rms
from pallas_kernels.recurrent import TAPS, RecurrentState, add_outer, apply_decay
from pallas_kernels.tiles import rounded


def step(
    projected: jax.Array,
    weights: Weights,
    state: RecurrentState,
    meta: DecodeMetadata,
    heads: Heads,
    eps: float,
) -> tuple[jax.Array, Any]:
    """projected: [rows, any]. Gives [rows, value * size] and the state, `PendingState` in a run."""
    if meta.backend.has_kernel(gdn.op(heads)):
        out, state, *updates = _step_kernel(projected, weights, state, meta, heads, eps)
    else:
        token, updates = functools.partial(_token, weights, heads, eps), []
        out, state = recurrent.step_rows(token, projected, state, meta)
    return out, PendingState(state, (projected, *updates)) if isinstance(
        meta, VerifyMetadata
    ) else state


def commit(
    pending: Any,
    weights: Weights,
    state: RecurrentState,
    meta: VerifyMetadata,
    heads: Heads,
    eps: float,
) -> RecurrentState:
    """Takes the accepted drafts into the state."""
    if meta.backend.has_kernel(gdn.op(heads)):
        return _commit_kernel(pending[0], pending[1:], state, meta, heads)
    token = functools.partial(_token, weights, heads, eps)
    return recurrent.commit_rows(token, pending[0], state, meta)


def _token(
    weights: Weights,
    heads: Heads,
    eps: float,
    rec: jax.Array,
    window: list[jax.Array],
    projected: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    z = projected[: heads.b].reshape(-1, heads.size)[heads.mixed :]
    q, k, v = gdn.split(convolution.mix(window, weights.taps, heads.key), heads)
    beta, log_decay = gdn.gates(projected[heads.b :][: 2 * heads.value], weights)
    rec = rounded(rec * jnp.exp(log_decay)[:, None, None])
    delta = (v - jnp.sum(rec * k[:, None], axis=-1)) * beta[:, None]
    rec = lax.optimization_barrier(rec + delta[..., None] * k[:, None])
    out = rms(jnp.sum(rec * q[:, None], axis=-1), weights.scale, eps)
    return rec, (out * jax.nn.silu(z.astype(jnp.float32))).astype(projected.dtype)


def _sources(head: jax.Array, heads: Heads) -> tuple[jax.Array, ...]:
    """Where a value head's q, k and v are among the heads that are convolved."""
    key = gpu.div(head, heads.group)
    return key, heads.key + key, 2 * heads.key + head


def _store_conv_inputs(ring: Ref, inputs: list[jax.Array], head: jax.Array, heads: Heads) -> None:
    """Stores a token's q, k and v. The first head of a group stores those that it shares."""
    sources = _sources(head, heads)
    ring[sources[2]] = inputs[2].astype(ring.dtype)

    @pl.when(head == sources[0] * heads.group)
    def _() -> None:
        for i in (0, 1):
            ring[sources[i]] = inputs[i].astype(ring.dtype)


def _step_kernel(
    projected: jax.Array,
    weights: Weights,
    state: RecurrentState,
    meta: DecodeMetadata,
    heads: Heads,
    eps: float,
) -> tuple[Any, ...]:
    """A thread block takes one head's matrix, in registers, through the run that starts at its row.

    A run of drafts also gives each token's k, delta and decay, as f32[value, rows, 3 * size]. A
    forced run stores its last matrix instead, which leaves only the convolution to the commit.
    """
    rows, size, forced = len(projected), heads.size, isinstance(meta, ForcedMetadata)
    flat, matrix = gpu.flat_layout(size), gpu.row_layout(lanes=8)

    def gdn_step(
        counts: Ref,
        slots: Ref,
        positions: Ref,
        projected: Ref,
        weights: Any,
        conv: Ref,
        rec: Ref,
        out: Ref,
        *updates: Ref,
        vectors: Ref,
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        sources = _sources(head, heads)
        taps = [[gpu.read(weights.taps.at[t, s], flat) for t in range(TAPS)] for s in sources]
        rate, bias = weights.rate[head], weights.bias[head]
        scale = gpu.read(weights.scale, flat)
        gpu.await_previous_kernel(meta.backend)
        count, slot, position = counts[row], slots[row], positions[row]

        def inverse_length(x: jax.Array) -> jax.Array:
            return lax.rsqrt(jnp.sum(x * x) + convolution.L2_EPS)

        def fetch(t: Any) -> list[jax.Array]:
            """A token's q, k, v, z, b and a, as stored: widening would wait for the load."""
            mine = projected.at[row + jnp.minimum(t, count - 1)]
            columns = [block(source, size) for source in (*sources, heads.mixed + head)]
            wide = [plgpu.load(mine.at[c], layout=flat, optimized=False) for c in columns]
            return [*wide, mine[heads.b + head], mine[heads.b + heads.value + head]]

        def token(t: jax.Array, carry: Any) -> Any:
            held, windows, fetched = carry
            *newest, z, b, a = (value.astype(jnp.float32) for value in fetched)
            fetched, a = fetch(t + 1), a + bias
            windows = [[*window, x] for window, x in zip(windows, newest, strict=True)]
            for i, (window, tap) in enumerate(zip(windows, taps, strict=True)):
                total = window[-1] * tap[-1]
                for older in range(TAPS - 1):
                    total += window[older] * tap[older]
                vectors[i] = gpu.silu(total)

            q, k = (gpu.read(vectors.at[i], matrix.reduce(0)) for i in (0, 1))
            shrink = inverse_length(k)
            q, k = q * inverse_length(q) * size**-0.5, k * shrink
            v = gpu.read(vectors.at[2], matrix.reduce(1))
            decay = jnp.exp(rate * (jnp.maximum(a, 0.0) + jnp.log(1.0 + jnp.exp(-jnp.abs(a)))))
            held = apply_decay(held, decay)
            delta = (v - jnp.sum(held * gpu.per_column(k, held), axis=1)) * gpu.sigmoid(b)
            held = add_outer(held, delta, k)
            vectors[3] = jnp.sum(held * gpu.per_column(q, held), axis=1)

            @pl.when(t == 0)
            def _() -> None:
                if not forced:
                    rec[slot, head] = held
                _store_conv_inputs(conv.at[slot, gpu.rem(position, TAPS)], newest, head, heads)

            o = gpu.read(vectors.at[3], flat)
            o *= lax.rsqrt(jnp.sum(o * o) * (1 / size) + eps) * scale
            out[row + t, block(head, size)] = (o * gpu.silu(z)).astype(out.dtype)
            for ref in updates:
                vectors[2] = delta
                operands = (
                    gpu.read(vectors.at[1], flat) * shrink,
                    gpu.read(vectors.at[2], flat),
                )
                for i, value in enumerate((*operands, gpu.filled((size,), 1, flat) * decay)):
                    ref[head, row + t, block(i, size)] = value
            return held, [window[1:] for window in windows], fetched

        @pl.when(count > 0)
        def _() -> None:
            held = gpu.read(rec.at[slot, head], matrix)
            ages = [gpu.rem(position + age, TAPS) for age in range(1, TAPS)]
            windows = [[gpu.read(conv.at[slot, age, s], flat) for age in ages] for s in sources]
            held, *_ = lax.fori_loop(0, count, token, (held, windows, fetch(0)))
            if forced:
                rec[slot, head] = held

    conv, rec = jax.new_ref(state.conv), jax.new_ref(state.rec)
    shapes = [jax.ShapeDtypeStruct((rows, heads.value * size), projected.dtype)]
    if isinstance(meta, VerifyMetadata) and not forced:
        shapes.append(jax.ShapeDtypeStruct((heads.value, rows, 3 * size), jnp.float32))
    out, *updates = gpu.launch(
        gdn_step,
        meta.backend,
        shapes,
        {"row": rows, "head": heads.value},
        {"vectors": gpu.plain((4, size))},
    )(run_lengths(meta), meta.slot, meta.position, projected, weights, conv, rec)
    return out, RecurrentState(jax.freeze(conv), jax.freeze(rec)), *updates


def _commit_kernel(
    projected: jax.Array,
    updates: tuple[jax.Array, ...],
    state: RecurrentState,
    meta: VerifyMetadata,
    heads: Heads,
) -> RecurrentState:
    """Repeats the step's two operations on the matrix, with the operands that the step had."""
    rows, size = len(projected), heads.size
    flat, matrix = gpu.flat_layout(size), gpu.row_layout(lanes=8)

    def gdn_commit(
        counts: Ref,
        slots: Ref,
        positions: Ref,
        projected: Ref,
        updates: tuple[Ref, ...],
        conv: Ref,
        rec: Ref,
    ) -> None:
        gpu.await_previous_kernel(meta.backend)
        row, head = lax.axis_index("row"), lax.axis_index("head")
        count, slot, position = counts[row], slots[row], positions[row]

        def fetch(t: Any) -> list[jax.Array]:
            mine = updates[0].at[head, row + jnp.minimum(t, count - 1)]
            vectors = [gpu.read(mine.at[block(i, size)], matrix.reduce(i)) for i in (0, 1)]
            return [*vectors, mine[2 * size]]

        def token(t: jax.Array, carry: Any) -> Any:
            held, (k, delta, decay) = carry
            fetched = fetch(t + 1)
            return add_outer(apply_decay(held, decay), delta, k), fetched

        @pl.when(count > 1)
        def _() -> None:
            held = gpu.read(rec.at[slot, head], matrix) if updates else None
            newest = [jnp.maximum(count - age, 0) for age in range(1, TAPS + 1)]
            inputs = [
                [
                    gpu.read(projected.at[row + t, block(source, size)], flat)
                    for source in _sources(head, heads)
                ]
                for t in newest
            ]
            if updates:
                rec[slot, head] = lax.fori_loop(1, count, token, (held, fetch(1)))[0]
            for t, values in zip(newest, inputs, strict=True):
                _store_conv_inputs(conv.at[slot, gpu.rem(position + t, TAPS)], values, head, heads)

    conv, rec = jax.new_ref(state.conv), jax.new_ref(state.rec)
    gpu.launch(
        gdn_commit,
        meta.backend,
        (),
        {"row": rows, "head": heads.value},
    )(meta.count, meta.slot, meta.position, projected, updates, conv, rec)
    return RecurrentState(jax.freeze(conv), jax.freeze(rec))
