"""Quantised weights in the order in which the tensor cores take their left operand.

A unit is 64 rows by 128 columns, stored as lines of 32 words: its codes, then its scales. One copy
brings both, and each thread finds the codes of its own registers in 16 consecutive bytes.

A register holds two neighbouring columns of a row, so each half of a word is laid out alike. A word
of scales serves the four threads that share two rows, with a half for each row.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from pallas_kernels.backend import Op
from pallas_kernels.quantised import Kind, Quantised, map_blocks, unpack_codes

ROWS, COLUMNS = 64, 128  # Of a unit.
_TALLEST = 4  # Units in the tallest tile of any kernel.
# Float codes unpack to the lowest exponents of bfloat16, and the scales make up for it.
FP8_SHIFT, FP4_SHIFT, FP4_SCALE_SHIFT = 120, 126, 119
# So do integers of 4 bits: a code counts bfloat16's least subnormal, or 16 of them in a thread's
# lower row. No scale could make up for all of that, so the sums take the rest.
_SUBNORMAL_SHIFT, _INT4_SUM_SHIFT = 133, 32


@dataclasses.dataclass(frozen=True)
class Layout:
    kind: Kind
    bits: int
    group: int  # Columns that share a scale, at most a unit's; 0 if there are no scales.
    zero: int | None  # None if each group has its own.
    offsets: bool

    @property
    def nvfp4(self) -> bool:
        """Its scales are bytes, so that a line holds those of two groups."""
        return (self.kind, self.bits) == (Kind.FLOAT, 4)

    @property
    def int4(self) -> bool:
        return (self.kind, self.bits) == (Kind.INT, 4)

    @property
    def gain(self) -> float:
        """A power of two that multiplies the sums."""
        return 2.0 ** (_INT4_SUM_SHIFT * self.int4)

    @property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For each code in half a word: where its top bit is, and where the others start."""
        if self.nvfp4:  # Two of the four reach their bfloat16 by one shift and one mask.
            return (15, 6), (12, 3), (14, 0), (13, 9)
        if self.kind is Kind.FLOAT:
            return (15, 8), (7, 0)
        return tuple((low + self.bits - 1, low) for low in range(0, 16, self.bits))

    @property
    def code_lines(self) -> int:
        return ROWS * COLUMNS * self.bits // (32 * 32)

    @property
    def scale_lines(self) -> int:
        """As many again follow for zeros, and for offsets."""
        return self.group and COLUMNS // (self.group * (1 + self.nvfp4))


class Tiled(struct.PyTreeNode):
    """A matrix or a stack, whose matrices follow one another along the arrays' first axis."""

    layout: Layout = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    words: Any  # uint32[rows / ROWS, k / COLUMNS, lines, 32]
    factors: Any = None  # f32[rows], which multiply the sums.
    order: Any = None  # int32[k]: the input's column that each column stands for.


def _group(weight: Quantised) -> int:
    """A group that is wider than a unit is repeated."""
    group = weight.scheme.group
    return COLUMNS if group >= weight.shape[-1] else group and math.gcd(group, COLUMNS)


def op(weight: Quantised) -> Op:
    scheme, (*stack, n, k), group = weight.scheme, weight.shape, _group(weight)
    if scheme.kind is Kind.INT:
        signed = weight.zeros is None and (scheme.bits < 8 or scheme.zero == 128)
        centred = scheme.zero.bit_count() == 1 and weight.offsets is None
        known = signed if scheme.bits > 4 else group > 0 and (centred or not scheme.zero)
    else:
        known = scheme.bits == 8 or (group == 16 and weight.scales.dtype == jnp.float8_e4m3fn)
    sortable = not scheme.shuffle or (not stack and weight.scales.shape[-1] * scheme.group == k)
    needs = {
        "FP8, NVFP4, or integers that have no zero points above 4 bits": known,
        "groups that are multiples of 16": group % 16 == 0,
        f"sizes that are multiples of {ROWS}": n % ROWS == 0 and k % ROWS == 0,
        f"at least {COLUMNS} columns": k >= COLUMNS,
        "a whole matrix, if its groups are scattered": sortable,
    }
    return Op.of("matmul", f"{n} x {k}, {scheme}", mosaic=needs, portable=needs)


def tile(weight: Quantised) -> Tiled:
    """Codes widen to 4 or 8 bits. Scales and offsets round to bfloat16, as the weights will."""
    scheme, shape = weight.scheme, weight.shape
    zero = scheme.zero if weight.zeros is None else None
    bits = 4 if scheme.bits <= 4 else 8
    layout = Layout(scheme.kind, bits, _group(weight), zero, weight.offsets is not None)
    order = jnp.argsort(weight.group_index[0]) if scheme.shuffle else None
    weight = weight.map_rows(lambda rows: rows.reshape(-1, rows.shape[-1]))
    words = map_blocks(lambda block: _words(block, layout, order), weight, ROWS)
    words = jnp.pad(words, [(0, max(0, _TALLEST - len(words)))] + [(0, 0)] * 3)
    factors = weight.factors
    if layout.nvfp4:
        factors = jnp.ones((weight.shape[0], 1)) if factors is None else factors
        factors *= 2.0 ** (FP4_SHIFT - FP4_SCALE_SHIFT)
    if factors is not None:  # Threads read these themselves, also where a tile hangs over the edge.
        factors = jnp.pad(factors[:, 0] * layout.gain, (0, _TALLEST * ROWS))
    return Tiled(layout, shape, words, factors, order)


def _words(weight: Quantised, layout: Layout, order: jax.Array | None) -> jax.Array:
    (n, k), codes = weight.shape, jnp.asarray(unpack_codes(weight))
    units = -(-k // COLUMNS)
    codes = codes if order is None else codes[:, order]
    codes = jnp.pad(codes, ((0, 0), (0, units * COLUMNS - k)))
    if layout.kind is Kind.INT and layout.bits == 8:
        codes = (codes - weight.scheme.zero) & 0xFF  # Two's complement.
    planes = []
    if layout.group:
        starts = np.minimum(np.arange(0, units * COLUMNS, layout.group), k - 1)
        each = weight.map_groups(lambda a: a.astype(jnp.float32)[:, starts // weight.scheme.group])
        step = np.where(np.arange(n)[:, None] // 8 % 2, np.float32(16), np.float32(1))
        if layout.nvfp4:
            codes, scales = _nvfp4(codes, each.scales)
        elif layout.int4:
            scales = _bits(each.scales * (2.0 ** (_SUBNORMAL_SHIFT - _INT4_SUM_SHIFT) / step))
        else:
            scales = _bits(each.scales * 2.0 ** (FP8_SHIFT * (layout.kind is Kind.FLOAT)))
        planes.append(scales)
        if each.zeros is not None:  # Negated, in the units of the codes.
            planes.append((each.zeros * step).astype(jnp.uint32) | 0x8000)
        if each.offsets is not None:
            planes.append(_bits(each.offsets / layout.gain))
    lines = [_code_lines(codes, layout), *map(_scale_lines, planes)]
    return jnp.concatenate([part.reshape(n // ROWS, units, -1, 32) for part in lines], axis=2)


def _bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)


def _nvfp4(codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A scale becomes the middle byte of a positive bfloat16. Its sign, or 0, goes to the codes."""
    each = jnp.repeat(scales, 16, axis=1)
    codes = jnp.where(each == 0, 0, jnp.where(each < 0, codes ^ 8, codes))
    middle = _bits(jnp.abs(scales) * 2.0**FP4_SCALE_SHIFT) >> 4 & 0xFF
    return codes, middle[:, ::2] | middle[:, 1::2] << 8


def _code_lines(codes: jax.Array, layout: Layout) -> jax.Array:
    (n, k), low = codes.shape, layout.bits - 1
    # A row is 16 * warp + 8 * (register % 2) + lane // 4,
    # and a column 8 * (register // 2) + 2 * (lane % 4) + half.
    codes = codes.reshape(n // ROWS, 4, 2, 8, k // 8, 4, 2).transpose(0, 4, 2, 1, 3, 5, 6)
    codes = codes.reshape(n // ROWS, -1, 4, len(layout.places), 128, 2)
    halves: Any = sum(
        (codes[:, :, :, i] >> low << top) | (codes[:, :, :, i] % 2**low << bottom)
        for i, (top, bottom) in enumerate(layout.places)
    )
    return (halves[..., 0] | halves[..., 1] << 16).transpose(0, 1, 3, 2)


def _scale_lines(halves: jax.Array) -> jax.Array:
    upper, lower = halves.reshape(len(halves) // ROWS, 4, 2, 8, -1).transpose(2, 0, 4, 1, 3)
    return upper | lower << 16
