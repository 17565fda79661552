"""Chooses each row's experts, and their weights.

Experts are taken best first, a tie going to the lowest id, and their weights are added in that
order. Scores are compared as integers, so even a row of NaN gets distinct experts that exist.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu, matmul
from pallas_kernels.backend import Op
from pallas_kernels.epilogues import Epilogue
from pallas_kernels.gpu import Ref, block, per_row
from pallas_kernels.matmul_narrow import NarrowTiles, narrow_kernel
from pallas_kernels.metadata import Metadata
from pallas_kernels.tiles import map_tiles

_NEVER = -(2**31)  # Below the rank of any float.


@dataclasses.dataclass(frozen=True)
class Routing:
    """Shared experts, which every row takes, are numbered after the routed ones."""

    experts: int
    top_k: int
    sigmoid: bool = False  # Scores are sigmoids, and a bias steers the choice. Else a softmax.
    # Only experts of the groups whose best two score highest may be chosen.
    groups: int = 1
    top_groups: int = 1
    normalise: bool = True  # Whether the chosen sigmoids add up to 1. A softmax's always do.
    scale: float = 1.0
    shared: int = 0
    shared_gate: bool = False  # The sigmoid of one more logit weighs the shared experts.

    @property
    def per_token(self) -> int:
        """How many experts a row takes."""
        return self.top_k + self.shared

    @property
    def total(self) -> int:
        return self.experts + self.shared

    @property
    def columns(self) -> int:
        """Logits of a row, padded to whole tiles."""
        return pl.cdiv(self.experts + self.shared_gate, gpu.LANES) * gpu.LANES


class Routes(NamedTuple):
    """Each is [per_token, rows]. A dead row's may hold anything."""

    experts: jax.Array  # int32
    weights: jax.Array  # float32


def op(width: int) -> Op:
    needs = {"a width that is a multiple of 128": width % 128 == 0}
    return Op.of("router", f"width {width}", mosaic=needs, portable=needs)


def route(
    x: jax.Array, weight: jax.Array, bias: jax.Array, meta: Metadata, routing: Routing
) -> Routes:
    """x: [rows, width]. weight: [columns, width]. bias: f32[columns]."""
    if meta.backend.has_kernel(op(x.shape[1])):
        return _kernel(_logit_parts(x, weight, meta), bias, meta, routing)

    def tile(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        experts, weights = _choose(logits, bias, column, routing)
        return jnp.stack(experts, axis=1), jnp.stack(weights, axis=1)

    experts, weights = map_tiles(tile, meta, matmul.project(x, weight, meta, jnp.float32))
    return Routes(experts.T, weights.T)


def _logit_parts(x: jax.Array, weight: jax.Array, meta: Metadata) -> jax.Array:
    """f32[rows, parts, columns]. So few weight rows need K split to keep several cores busy."""
    if meta.prefill:
        return matmul.project(x, weight, meta, jnp.float32)[:, None]
    parts = next(parts for parts in (4, 3, 2, 1) if x.shape[1] % (128 * parts) == 0)
    tiles = NarrowTiles(128, 4, x.shape[1] // (128 * parts), parts)
    out = narrow_kernel(x, [(weight, tiles)], meta, jnp.float32, Epilogue.PLAIN)
    return out.reshape(len(x), parts, -1)


def _best(rank: jax.Array, column: jax.Array) -> jax.Array:
    """The first column of each row's highest rank."""
    return jnp.where(rank == per_row(rank.max(axis=1), rank), column, 2**31 - 1).min(axis=1)


def _at(values: jax.Array, column: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(column == per_row(index, values), values, 0.0).sum(axis=1)


def _top(rank: jax.Array, column: jax.Array, count: int) -> list[jax.Array]:
    found = []
    for _ in range(count):
        found.append(_best(rank, column))
        rank = jnp.where(column == per_row(found[-1], rank), _NEVER, rank)
    return found


def _within_best_groups(score: jax.Array, column: jax.Array, routing: Routing) -> jax.Array:
    """The ranks of `score`, but never outside the top groups."""
    size = routing.experts // routing.groups
    rank, group = gpu.rank(score), gpu.div(column, size)
    standing = jnp.where(group < routing.groups, rank, _NEVER)
    for g in range(routing.groups):
        first, second = _top(jnp.where(group == g, rank, _NEVER), column, 2)
        total = gpu.rank(_at(score, column, first) + _at(score, column, second))
        standing = jnp.where(group == g, per_row(total, rank), standing)
    for _ in range(routing.top_groups):
        best_group = gpu.div(_best(standing, column), size)
        standing = jnp.where(group == per_row(best_group, rank), _NEVER, standing)
    return jnp.where(standing == _NEVER, rank, _NEVER)


def _choose(
    logits: jax.Array, bias: jax.Array, column: jax.Array, routing: Routing
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The arithmetic of both back ends: for each choice, every row's expert and weight."""
    # Not `gpu.sigmoid`, whose rsqrt a CPU only approximates.
    values = 1.0 / (1.0 + jnp.exp(-logits)) if routing.sigmoid else logits
    score = values + gpu.per_column(bias, values) if routing.sigmoid else values
    if routing.top_groups < routing.groups:
        rank = _within_best_groups(score, column, routing)
    else:
        rank = gpu.rank(score)
    experts = _top(jnp.where(column < routing.experts, rank, _NEVER), column, routing.top_k)
    weights = [_at(values, column, expert) for expert in experts]
    if not routing.sigmoid:
        weights = [jnp.exp(logit - weights[0]) for logit in weights]
    factor: jax.Array | float = routing.scale
    if routing.normalise or not routing.sigmoid:
        factor = routing.scale / (functools.reduce(operator.add, weights) + 1e-20)
    after, gate = jnp.full_like(experts[0], routing.experts), jnp.ones_like(weights[0])
    if routing.shared_gate:
        gate /= 1.0 + jnp.exp(-_at(logits, column, after))
    return (
        experts + [after + i for i in range(routing.shared)],
        [weight * factor for weight in weights] + [gate] * routing.shared,
    )


def _kernel(parts: jax.Array, bias: jax.Array, meta: Metadata, routing: Routing) -> Routes:
    """A warp takes a row."""
    rows, height, layout = len(parts), 4, gpu.row_layout()

    def route(live: Ref, parts: Ref, bias: Ref, experts: Ref, weights: Ref) -> None:
        tile = lax.axis_index("tile")
        steer = gpu.read(bias, layout.reduce(0))
        gpu.await_previous_kernel(meta.backend)

        def compute() -> None:
            mine = block(tile, height)
            logits = gpu.read(parts.at[mine, 0], layout)
            for part in range(1, parts.shape[1]):
                logits += gpu.read(parts.at[mine, part], layout)
            column = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=layout)
            chosen = zip(*_choose(logits, steer, column, routing), strict=True)
            for choice, values in enumerate(chosen):
                for out, value in zip((experts, weights), values, strict=True):
                    value = plgpu.layout_cast(value, layout.reduce(1))
                    gpu.write_unaligned(out.at[choice, mine], value)

        if meta.prefill:
            pl.when(tile * height < live[0])(compute)
        else:
            compute()

    out = tuple(
        jax.ShapeDtypeStruct((routing.per_token, rows), t) for t in (jnp.int32, jnp.float32)
    )
    kernel = gpu.launch(route, meta.backend, out, {"tile": rows // height})
    return Routes(*kernel(meta.live, parts, bias))
