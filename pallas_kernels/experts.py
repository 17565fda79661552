"""Runs each row through the experts that it chose, and reads no others.

A row's product with an expert walks K from first to last, alone in its row of a tile, and the
row's experts are added in the order of its picks. So its bits depend on no other row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import matmul
from pallas_kernels.matmul import Finish
from pallas_kernels.router import Routes
from pallas_kernels.tiles import map_tiles, scan_tiles
from pallas_kernels.work import Work


class Weights(NamedTuple):
    """Gated experts are `silu(gate) * up`, with `up` interleaved; the others are `relu(up)**2`."""

    up: jax.Array  # [experts, inner or 2 * inner, width]
    down: jax.Array  # [experts, width, inner]

    @property
    def finish(self) -> Finish:
        return Finish.SQUARED if self.up.shape[1] == self.down.shape[2] else Finish.GATED


class Sorted(NamedTuple):
    """The live rows' picks in the order of their experts, each of which starts a new tile."""

    place: jax.Array  # int32[picks, rows]: the sorted row of each pick; out of range if dead.
    owner: jax.Array  # int32[tiles]: the expert of each tile.
    live: jax.Array  # int32[1]: sorted rows in use, in whole tiles.


def mix(x: jax.Array, routes: Routes, weights: Weights, work: Work) -> jax.Array:
    """[rows, width] gives the [rows, parts, width] partial sums that `add_norm` takes."""
    return _mix_xla(x, routes, weights, work)[:, None]


def most_tiles(picks: int, experts: int, tile: int) -> int:
    """Tiles that hold this many picks however they are routed, so that none is ever dropped."""
    return min(picks, (picks + experts * (tile - 1)) // tile)


def _sort(routes: Routes, work: Work, experts: int, tile: int) -> Sorted:
    picks, rows = routes.experts.shape
    tiles, alive = most_tiles(picks * rows, experts, tile), jnp.arange(rows) < work.live
    hit = (routes.experts[..., None] == jnp.arange(experts)) & alive[:, None]
    seen = jnp.cumsum(hit.any(axis=0), axis=0, dtype=jnp.int32)
    counts = (seen[-1] + tile - 1) // tile
    ends = jnp.cumsum(counts)
    places = (ends - counts) * tile + seen - 1
    place = jnp.take_along_axis(places, routes.experts.T, axis=1, mode="clip").T
    owner = jnp.sum(ends[:-1] <= jnp.arange(tiles)[:, None], axis=1, dtype=jnp.int32)
    return Sorted(jnp.where(alive, place, tiles * tile), owner, ends[-1:] * tile)


def _mix_xla(x: jax.Array, routes: Routes, weights: Weights, work: Work) -> jax.Array:
    # An expert gets few of a step's rows, so its tiles are lower than a dense layer's.
    height = work.tile // 4 if work.prefill else work.tile
    order = _sort(routes, work, len(weights.up), height)
    rows = jnp.broadcast_to(jnp.arange(len(x)), order.place.shape)
    source = jnp.zeros(len(order.owner) * height, jnp.int32).at[order.place].set(rows, mode="drop")

    def expert(_: None, tile: jax.Array, source: jax.Array) -> tuple[None, jax.Array]:
        owner = order.owner[tile]
        rows = lax.optimization_barrier(x[source])
        inner = matmul.project_tile(rows, weights.up[owner], weights.finish).astype(x.dtype)
        inner = lax.optimization_barrier(inner)
        return None, matmul.project_tile(inner, weights.down[owner], Finish.PLAIN)

    _, results = scan_tiles(expert, None, order.live, height, source)

    def add(place: jax.Array, weight: jax.Array) -> jax.Array:
        terms = lax.optimization_barrier(results.at[place].get(mode="clip") * weight[..., None])
        first, *others = jnp.unstack(terms, axis=1)
        return sum(others, first).astype(x.dtype)

    return map_tiles(add, work, order.place.T, routes.weights.T)
