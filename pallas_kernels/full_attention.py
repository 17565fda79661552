"""Attention in which every query sees the first `count` keys, as an image's patches do.

Keys are walked from first to last, in blocks whose size depends on the form alone. The rest of the
last block must be finite, and adds exactly nothing. Later blocks are not read.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import WGMMA, Ref, block
from pallas_kernels.tiles import EXACT
from pallas_kernels.work import Form

_TEAM = 4  # Warpgroups that share a block's keys. Each has 64 queries.
_KEYS = 64


def head_columns(size: int, form: Form) -> int:
    """What a head must be padded to, with zeros."""
    return pl.cdiv(size, 32) * 32 if form.mosaic else size


def attend(q: jax.Array, kv: jax.Array, count: jax.Array, scale: float, form: Form) -> jax.Array:
    """Gives an array like `q`: [rows, heads, size].

    kv: [a multiple of rows, 2 * heads, size], keys and then values, in the form's storage type.
    count: int32[1], at least 1.
    """
    if form.mosaic:
        return _kernel(q, kv, count, scale, form)
    rows, heads, _ = q.shape
    span = math.gcd(rows, 512)

    def dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(spec, a, b, precision=EXACT, preferred_element_type=jnp.float32)

    def walk(turn: jax.Array, carry: Any) -> Any:
        top, mass, total = carry
        held = lax.bitcast_convert_type(lax.dynamic_slice_in_dim(kv, turn * span, span), q.dtype)
        score = dot("qhd,khd->hqk", q, held[:, :heads]) * scale
        score = jnp.where(turn * span + jnp.arange(span) < count, score, -jnp.inf)
        new_top = jnp.maximum(top, score.max(-1, keepdims=True))
        fade, weight = jnp.exp(top - new_top), jnp.exp(score - new_top)
        mixed = dot("hqk,khd->hqd", weight.astype(q.dtype), held[:, heads:])
        return new_top, mass * fade + weight.sum(-1, keepdims=True), total * fade + mixed

    zeros = jnp.zeros((heads, rows, 1), jnp.float32)
    start = (zeros - jnp.inf, zeros, jnp.zeros((heads, rows, q.shape[2]), jnp.float32))
    _, mass, total = lax.fori_loop(0, (count[0] + span - 1) // span, walk, start)
    return (total / mass).swapaxes(0, 1).astype(q.dtype)


def _kernel(q: jax.Array, kv: jax.Array, count: jax.Array, scale: float, form: Form) -> jax.Array:
    """One warpgroup loads. While one of the others exponentiates, another multiplies."""
    (rows, heads, size), stages, team, span = q.shape, 3, _TEAM, _KEYS
    log2_scale = scale * math.log2(math.e)

    def full_attention(
        count: Ref,
        q: Ref,
        kv: Ref,
        out: Ref,
        qs: Ref,
        held: tuple[Ref, Ref],
        own: Ref,
        full: Ref,
        empty: Ref,
    ) -> None:
        hopper.follow(form)
        head, warpgroup = lax.axis_index("head"), lax.axis_index("warpgroup")
        keys = count[0]
        last = hopper.div(keys - 1, span)

        def load(turn: jax.Array) -> None:
            stage = hopper.await_room(empty, turn, stages)
            for side in (0, 1):
                source = kv.at[block(turn, span), block(side * heads + head, size)]
                plgpu.copy_gmem_to_smem(source, held[side].at[stage], full.at[stage])

        def walk(turn: jax.Array, carry: Any, masked: bool = False) -> Any:
            top, mass, total = carry
            stage = hopper.rem(turn, stages)
            plgpu.barrier_wait(full.at[stage])
            score = hopper.product(qs.at[warpgroup], held[0].at[stage].transpose((1, 0)))
            if masked:
                score = jnp.where(hopper.iota(score.shape, 1) < keys - turn * span, score, -jnp.inf)
            new_top = jnp.maximum(top, score.max(axis=1) * log2_scale)
            fade = jnp.exp2(top - new_top)
            weight = jnp.exp2(score * log2_scale - hopper.per_row(new_top, score))
            mass = mass * fade + weight.sum(axis=1)
            total *= hopper.per_row(fade, total)
            total = hopper.accumulate(total, weight.astype(qs.dtype), held[1].at[stage])
            plgpu.barrier_arrive(empty.at[stage])
            return new_top, mass, total

        @pl.when(warpgroup == team)
        def _() -> None:
            plgpu.set_max_registers(32, action="decrease")
            pl.loop(0, last + 1)(load)
            hopper.drain(empty, last + 1, stages)

        @pl.when(warpgroup < team)
        def _() -> None:
            plgpu.set_max_registers(112, action="increase")
            here = (block(lax.axis_index("tile") * team + warpgroup, 64), block(head, size))
            mine = qs.at[warpgroup]
            plgpu.copy_gmem_to_smem(q.at[here], mine, own.at[warpgroup])
            plgpu.barrier_wait(own.at[warpgroup])
            start = (
                hopper.filled((64,), -math.inf, WGMMA.reduce(1)),
                hopper.filled((64,), 0, WGMMA.reduce(1)),
                hopper.filled((64, size), 0, WGMMA),
            )
            _, mass, total = walk(last, lax.fori_loop(0, last, walk, start), masked=True)
            mine[...] = (total * hopper.per_row(1.0 / mass, total)).astype(out.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(mine, out.at[here])
            plgpu.wait_smem_to_gmem(0)

    scratch = {
        "qs": hopper.operand((team, 64, size)),
        "held": (hopper.operand((stages, span, size)),) * 2,
        "own": plgpu.Barrier(num_barriers=team),
        "full": plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        "empty": plgpu.Barrier(num_arrivals=team, num_barriers=stages),
    }
    out = jax.ShapeDtypeStruct((rows, heads * size), q.dtype)
    grid = {"head": heads, "tile": rows // (64 * team)}
    kernel = hopper.launch(full_attention, form, out, grid, scratch, warpgroups=team + 1)
    return kernel(count, q.reshape(rows, -1), kv.reshape(len(kv), -1)).reshape(q.shape)
