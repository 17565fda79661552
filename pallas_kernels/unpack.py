"""Unpacks a `Tiled` weight in registers, by shifts, masks and multiplications of bfloat16 pairs.

A code becomes its exact value, and is then rounded once, with its scale. So a weight has the same
value in every tile of every kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.gpu import Ref
from pallas_kernels.quantised import Kind
from pallas_kernels.tiled import COLUMNS, FP8_SHIFT, ROWS, Layout

DEPTH = 64  # Columns that are unpacked at a time.
_REGISTERS = ROWS * DEPTH // (2 * 128)
# Four words for each thread, and one word for each four threads.
_WORDS = plgpu.Layout.TILED(plgpu.Tiling(((16, 32), (4, 32), (4,))), (-5,), (-3, -2), -1)
_QUADS = plgpu.Layout.TILED(plgpu.Tiling(((32,), (8,), (1,))), (-3,), (-2, plgpu.Replicated(4)), -1)


def _twice(half: int) -> int:
    return half * 0x10001


def _pair(value: float) -> int:
    return _twice(int(np.array(value, jnp.bfloat16).view(np.uint16)))


class _Ptx:
    """Instructions on 32-bit registers. An operand may be a Python integer."""

    @staticmethod
    def _emit(text: str, *operands: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        values = [mgpu.c(v, i32) if isinstance(v, int) else v for v in operands]
        return llvm.inline_asm(i32, values, text, "=r" + ",r" * len(values))

    def shift(self, a: Any, left: int) -> Any:
        return self._emit(f"{'shl' if left > 0 else 'shr'}.b32 $0, $1, {abs(left)};", a)

    def and_or(self, a: Any, mask: int, b: Any) -> Any:
        return self._emit("lop3.b32 $0, $1, $2, $3, 0xea;", a, mask, b)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self._emit("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)

    def splat(self, a: Any, half: int) -> Any:
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{half}, h{half}}}; }}"
        return self._emit(text, a)

    def pick_bytes(self, a: Any, b: Any, selector: int) -> Any:
        return self._emit("prmt.b32 $0, $1, $2, $3;", a, b, selector)


class _Emulated:
    """The same in NumPy, over all threads at once, for the interpreter."""

    def shift(self, a: Any, left: int) -> Any:
        return a << left if left > 0 else a >> -left

    def and_or(self, a: Any, mask: int, b: Any) -> Any:
        return a & mask | b

    def fma(self, *operands: Any) -> Any:
        a, b, c = (
            np.full(128, v, np.uint32).view(jnp.bfloat16).astype(np.float64) for v in operands
        )
        return (a * b + c).astype(jnp.bfloat16).view(np.uint32)

    def splat(self, a: Any, half: int) -> Any:
        return _twice(a >> 16 * half & 0xFFFF)

    def pick_bytes(self, a: Any, b: Any, selector: int) -> Any:
        choices = [word >> 8 * i & 0xFF for word in (a, b) for i in range(4)]
        return sum(choices[selector >> 4 * i & 7] << 8 * i for i in range(4))


def _register(
    ops: _Ptx | _Emulated, layout: Layout, index: int, word: Any, scales: Sequence[Any]
) -> Any:
    """Register `index` of a thread, from its word of codes and its group's words of scales."""
    top, bottom = layout.places[index % len(layout.places)]

    def field(source: Any, left: int, mask: int, rest: Any = 0) -> Any:
        return ops.and_or(ops.shift(source, left) if left else source, _twice(mask), rest)

    if layout.nvfp4:
        scales = [field(scales[0], -4 if index // 4 % 2 else 4, 0x0FF0, _twice(0x7000))]
    own = [ops.splat(pair, index % 2) for pair in scales]
    if layout.int4:  # A subnormal's bits count its least unit, on into the two lowest exponents.
        value = field(word, -(bottom & 8), 0xF << (bottom & 4))
        if layout.zero is None:
            value = ops.fma(value, _pair(1), own[1])
        elif layout.zero:  # A power of two, so its product with each row's scale is exact.
            less = _pair(-0.0) | layout.zero | 16 * layout.zero << 16
            offset = ops.fma(scales[0], less, _pair(-0.0))
            return ops.fma(value, own[0], ops.splat(offset, index % 2))
    elif layout.kind is Kind.FLOAT:
        at, mask = (6, 0x01C0) if layout.nvfp4 else (4, 0x07F0)
        if 15 - top == at - bottom:
            value = field(word, 15 - top, 0x8000 | mask)
        else:
            value = field(word, 15 - top, 0x8000, field(word, at - bottom, mask))
    else:  # The low bits as the mantissa of 128, less 128 or, if negative, 256.
        low, sign = field(word, -bottom, 0x7F, _pair(128)), field(word, -bottom, 0x80, _pair(-128))
        value = ops.fma(low, _pair(1), sign)
    scale = own[0] if own else _pair(2.0 ** (FP8_SHIFT * (layout.kind is Kind.FLOAT)))
    return ops.fma(value, scale, own[-1] if layout.offsets else _pair(-0.0))


def load(
    layout: Layout, units: Sequence[Ref], start: int, interpret: bool
) -> Callable[[Any], jax.Array]:
    """Reads `DEPTH` columns of units that lie one above the other.

    The result unpacks them, given the layout of the left operand of `wgmma` or of `mma`. Both list
    a thread's registers in the same order.
    """
    count = layout.code_lines * DEPTH // COLUMNS
    codes = pl.ds(start // DEPTH * count, count)

    def lines_of(index: int) -> range:
        """Where a register's scale is, then its zero and its offset."""
        line = (start + index // 2 * 8) * layout.scale_lines // COLUMNS
        return range(layout.code_lines + line, units[0].shape[0], layout.scale_lines or 1)

    lines = sorted({line for index in range(_REGISTERS) for line in lines_of(index)})
    loaded = [
        (
            plgpu.load(unit.at[codes], layout=_WORDS, optimized=False),
            {line: plgpu.load(unit.at[line], layout=_QUADS, optimized=False) for line in lines},
        )
        for unit in units
    ]

    def registers(ops: Any, loaded: Any, own: Callable[[Any], list[Any]]) -> list[Any]:
        """`own` lists a thread's words of an array."""
        found = []
        for words, quads in loaded:
            words, quads = own(words), {line: own(quad)[0] for line, quad in quads.items()}
            for i in range(_REGISTERS):
                scales = [quads[line] for line in lines_of(i)]
                found.append(_register(ops, layout, i, words[i // len(layout.places)], scales))
        return found

    out = jax.ShapeDtypeStruct((ROWS * len(units), DEPTH), jnp.bfloat16)
    if interpret:
        return lambda _: _emulate(registers, loaded, out)
    return lambda operand: _inline(registers, loaded, out, operand)


def load_fp8(layout: Layout, unit: Ref, interpret: bool) -> jax.Array:
    """An FP8 unit's own codes as the left operand of `wgmma`, in `activations.ORDER`."""
    loaded = plgpu.load(unit.at[: layout.code_lines], layout=_WORDS, optimized=False)

    def registers(ops: Any, loaded: Any, own: Callable[[Any], list[Any]]) -> list[Any]:
        words = own(loaded)  # The odd bytes of each are of the upper row.
        pairs = zip(words[::2], words[1::2], strict=True)
        return [ops.pick_bytes(*pair, row) for pair in pairs for row in (0x7531, 0x6420)]

    out = jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.float8_e4m3fn)
    if interpret:
        return _emulate(registers, loaded, out)
    return _inline(registers, loaded, out, plgpu.Layout.WGMMA_8BIT)


def load_fp8_scales(layout: Layout, unit: Ref, interpret: bool) -> jax.Array | None:
    """f32[ROWS]: the scales of an FP8 unit that is one group, if it has any."""
    if not layout.group:
        return None
    loaded = plgpu.load(unit.at[layout.code_lines], layout=_QUADS, optimized=False)

    def registers(ops: Any, loaded: Any, own: Callable[[Any], list[Any]]) -> list[Any]:
        return [ops.pick_bytes(own(loaded)[0], 0, row) for row in (0x1044, 0x3244)]

    out = jax.ShapeDtypeStruct((ROWS,), jnp.float32)
    if interpret:
        return _emulate(registers, loaded, out) * 2.0**-FP8_SHIFT
    return _inline(registers, loaded, out, plgpu.Layout.WGMMA.reduce(1)) * 2.0**-FP8_SHIFT


def _inline(
    registers: Callable[..., list[Any]], loaded: Any, out: jax.ShapeDtypeStruct, operand: Any
) -> jax.Array:
    leaves, tree = jax.tree.flatten(loaded)

    def own(array: Any) -> list[Any]:
        length = array.layout.vector_length
        return [vector.extract(v, [], [i]) for v in array.registers.flat for i in range(length)]

    @plgpu.inline_mgpu(
        arg_types=tuple(_WORDS if leaf.ndim == 2 else _QUADS for leaf in leaves),
        return_type=plgpu.ShapeDtypeStruct(out.shape, out.dtype, layout=operand),
    )
    def convert(_: Any, *leaves: Any) -> Any:
        layout, element = operand.to_mgpu(), mgpu.utils.dtype_to_ir_type(out.dtype)
        kind = ir.VectorType.get((layout.vector_length,), element)
        held = np.empty(layout.registers_shape(out.shape), object)
        for i, value in enumerate(registers(_Ptx(), jax.tree.unflatten(tree, leaves), own)):
            held.flat[i] = mgpu.utils.bitcast(value, kind)
        return mgpu.FragmentedArray(_registers=held, _layout=layout, _is_signed=None)

    return convert(*leaves)


def _emulate(
    registers: Callable[..., list[Any]], loaded: Any, out: jax.ShapeDtypeStruct
) -> jax.Array:
    def own(array: Any) -> list[Any]:
        if array.ndim == 1:
            return [np.repeat(np.asarray(array), 4)]
        return list(np.asarray(array).reshape(-1, 128, 4).transpose(0, 2, 1).reshape(-1, 128))

    def convert(loaded: Any) -> np.ndarray:
        held = np.stack(registers(_Emulated(), loaded, own)).view(out.dtype)
        # By unit, stretch of columns, row of a thread, warp, quad, and column of the quad.
        held = held.reshape(out.shape[0] // ROWS, -1, 2, 4, 8, 16 // out.dtype.itemsize)
        rows = held.transpose(0, 3, 2, 4, 1, 5).reshape(out.shape[0], -1)
        return rows if out.ndim == 2 else rows[:, 0]

    return jax.pure_callback(convert, out, loaded)
