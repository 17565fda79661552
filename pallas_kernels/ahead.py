"""Keeps the memory bus busy between the matmuls of a small decode step.

A kernel that moves few bytes, or has issued its last load, asks for part of a later weight to be
brought into L2. This moves no bit of any result.
"""

from typing import Any

import jax
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref, block

_BOX = (64, 256)
_BOXES_PER_MIB = 32
# With more rows, their own state fills the bus and would push the weight out of L2 again.
_MOST_ROWS = 8
# What the bus moves, in MiB, between two kernels, during a norm and during a recurrent step.
GAP, NORM, STEP = 3, 5, 12


class Ahead(struct.PyTreeNode):
    """The MiB from `start` to `stop` of a bfloat16 weight, in an order of this module's own."""

    weight: Any
    start: float = struct.field(pytree_node=False)
    stop: float = struct.field(pytree_node=False)


def after_matmul(weight: jax.Array) -> Ahead:
    return Ahead(weight, 0, GAP)


def during_norm(weight: jax.Array) -> Ahead:
    return Ahead(weight, GAP, GAP + NORM)


def during_step(weight: jax.Array) -> Ahead:
    return Ahead(weight, GAP, GAP + STEP)


def pays(rows: int) -> bool:
    return rows <= _MOST_ROWS


def worthwhile(ahead: Ahead | None, rows: int) -> Ahead | None:
    fits = ahead and ahead.weight.shape[1] >= _BOX[1] and ahead.stop > ahead.start
    return ahead if fits and pays(rows) else None


def fetch(ahead: Ahead | None, index: jax.Array, blocks: int) -> None:
    """Inside a kernel: asks for the share of block `index`, one of `blocks`."""
    if ahead is None:
        return
    weight: Ref = ahead.weight
    down, across = (size // box for size, box in zip(weight.shape, _BOX, strict=True))
    start, stop = (min(int(m * _BOXES_PER_MIB), down * across) for m in (ahead.start, ahead.stop))

    def ask(turn: jax.Array, _: None) -> None:
        box = start + turn * blocks + index
        # Diagonals: the matmul's blocks then hit L2 at different times, and the bus never idles.
        row = hopper.rem(box, down)
        column = hopper.rem(row + hopper.div(box, down), across)

        @pl.when(box < stop)
        def _() -> None:
            plgpu.async_prefetch(weight.at[block(row, _BOX[0]), block(column, _BOX[1])])

    lax.fori_loop(0, pl.cdiv(stop - start, blocks), ask, None)
