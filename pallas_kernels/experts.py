"""Runs each row through the experts that it chose, and reads no others.

A row's product with an expert walks K from first to last, alone in its row of a tile, and the
row's experts are added in the order of its picks. So its bits depend on no other row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import experts_step, hopper, matmul
from pallas_kernels.hopper import Ref
from pallas_kernels.matmul import Finish
from pallas_kernels.router import Routes
from pallas_kernels.tiles import map_tiles, scan_tiles
from pallas_kernels.work import Work

TILE = 128  # Sorted rows of one expert that the prefill kernels multiply at a time.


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
    if not work.form.mosaic:
        return _mix_xla(x, routes, weights, work)[:, None]
    if work.prefill:
        return _mix_wide(x, routes, weights, work)[:, None]
    inner = experts_step.up(x, routes, weights.up, work, weights.finish)
    return experts_step.down(inner, routes, weights.down, work)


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


def _mix_wide(x: jax.Array, routes: Routes, weights: Weights, work: Work) -> jax.Array:
    order = _sort(routes, work, len(weights.up), TILE)
    x, tiled = _spread_kernel(x, order, work), Work(order.live, work.form)
    for stack, finish in ((weights.up, weights.finish), (weights.down, Finish.PLAIN)):
        tiles = matmul.WideTiles(TILE, min(256, stack.shape[1]), band=TILE)
        x = matmul.wide_kernel(x, stack, tiled, x.dtype, finish, tiles, order.owner)
    return _add_kernel(x, order.place, routes.weights, work)


def _spread_kernel(x: jax.Array, order: Sorted, work: Work) -> jax.Array:
    """Copies each row to its places. The rest of a tile stays as it was, and is never read back."""
    (picks, rows), width = order.place.shape, x.shape[1]

    def spread(live: Ref, place: Ref, x: Ref, out: Ref) -> None:
        hopper.follow(work.form)
        row = lax.axis_index("row")

        @pl.when(row < live[0])
        def _() -> None:
            places = [place[pick, row] for pick in range(picks)]
            for piece, layout in _pieces(width):
                value = hopper.read(x.at[row, piece], layout).astype(x.dtype)
                for to in places:
                    out[to, piece] = value

    out = jax.ShapeDtypeStruct((len(order.owner) * TILE, width), x.dtype)
    return hopper.launch(spread, work.form, out, {"row": rows})(work.live, order.place, x)


def _add_kernel(results: jax.Array, place: jax.Array, weights: jax.Array, work: Work) -> jax.Array:
    (picks, rows), width = place.shape, results.shape[1]

    def add_experts(live: Ref, place: Ref, weights: Ref, results: Ref, out: Ref) -> None:
        hopper.follow(work.form)
        row = lax.axis_index("row")

        @pl.when(row < live[0])
        def _() -> None:
            terms = [(place[pick, row], weights[pick, row]) for pick in range(picks)]
            for piece, layout in _pieces(width):
                first, *others = (
                    hopper.read(results.at[source, piece], layout) * weight
                    for source, weight in terms
                )
                out[row, piece] = sum(others, first).astype(out.dtype)

    out = jax.ShapeDtypeStruct((rows, width), results.dtype)
    kernel = hopper.launch(add_experts, work.form, out, {"row": rows})
    return kernel(work.live, place, weights, results)


def _pieces(width: int) -> list[tuple[Any, Any]]:
    """Cuts a row into slices, each with the widest vectors that fill it."""
    pieces, start = [], 0
    for vector in (8, 4, 2, 1):
        if size := (width - start) // (hopper.LANES * vector) * (hopper.LANES * vector):
            pieces.append((pl.ds(start, size), plgpu.Layout.WG_STRIDED((size,), vec_size=vector)))
            start += size
    return pieces
