"""What the GPU kernels of both back ends share: launching, layouts and a few idioms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Backend
from pallas_kernels.jax_internals import Sm80Params

type Ref = Any

WGMMA = plgpu.Layout.WGMMA  # An accumulator of 64 rows or more, of `mma` too.
LANES = 128  # Threads in a warpgroup.


def needs_head_size(size: int) -> dict[str, bool]:
    """What the attention and rotary kernels need, for `Op.of`."""
    return {"heads of 64, 128 or 256": size in (64, 128, 256)}


def launch(
    body: Callable[..., None],
    backend: Backend,
    out: Any,
    grid: Mapping[str, int],
    scratch: Mapping[str, Any] | None = None,
    warpgroups: int = 1,
    name: str | None = None,
    auto_barriers: bool = True,
) -> Callable[..., Any]:
    """A kernel over `grid`, last axis fastest. `body` must call `await_previous_kernel`.

    With `auto_barriers`, a warpgroup meets before each copy, and before and after each store.
    """
    params = plgpu.CompilerParams if backend.hopper else Sm80Params
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch or {},
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=params(
            approx_math=True,
            # Threads that share no memory need no barrier around their stores.
            unsafe_no_auto_barriers=not (scratch and auto_barriers),
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend.interpret else None,
    )


def await_previous_kernel(backend: Backend) -> None:
    """Programmatic dependent launch: waits for the kernel before, and lets the next one start.

    Kernels overlap, so until this call one may read weights and must touch nothing else,
    unless its caller has made sure that it is older than the kernel before (`gdn_step.look_ahead`).
    Portable kernels do not overlap.
    """
    if backend.hopper and not backend.interpret:
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def operand(shape: Sequence[int], dtype: Any = jnp.bfloat16) -> Any:
    """Shared memory laid out for the tensor cores."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * size * 8)
    # mypy takes these two classes for abstract ones.
    tile: Any = plgpu.TilingTransform
    permute: Any = plgpu.SwizzleTransform
    return plgpu.SMEM(shape, dtype, transforms=(tile((8, swizzle // size)), permute(swizzle)))


def plain(shape: Sequence[int], dtype: Any = jnp.float32) -> Any:
    """Shared memory in row-major order."""
    return plgpu.SMEM(shape, dtype)


def row_layout(lanes: int = 32, vector: int = 4) -> Any:
    """A layout that gives each row to `lanes` threads of a warp, `vector` columns at a time."""
    rows, columns = 32 // lanes, lanes * vector
    if rows == 1:
        tiling, warp, lane = ((4, columns), (vector,)), (-3,), (-2,)
        return plgpu.Layout.TILED(
            plgpu.Tiling(tiling), warp_dims=warp, lane_dims=lane, vector_dim=-1
        )
    return plgpu.Layout.TILED(
        plgpu.Tiling(((4 * rows, columns), (rows, columns), (vector,))),
        warp_dims=(-5,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )


def flat_layout(size: int) -> Any:
    """A layout that spreads a vector over the whole warpgroup."""
    vector = next(v for v in (4, 2, 1) if size % (LANES * v) == 0)
    return plgpu.Layout.WG_STRIDED((size,), vec_size=vector)


def read(ref: Ref, layout: Any) -> jax.Array:
    """Loads into float32 registers."""
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def write_unaligned(ref: Ref, value: jax.Array) -> None:
    """Stores too few values to fill a sector of global memory, for which JAX 0.12 needs a flag."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)


def filled(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def per_column(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [1])


def zero_unless(condition: jax.Array, value: jax.Array) -> jax.Array:
    """`value` if the scalar `condition` holds, else zeros, even where `value` is NaN."""
    return jnp.where(jnp.broadcast_to(condition, value.shape), value, 0.0)


def sigmoid(x: jax.Array) -> jax.Array:
    # Squaring a reciprocal square root avoids a division, which takes ten instructions.
    root = lax.rsqrt(1.0 + jnp.exp(-x))
    return root * root


def silu(x: jax.Array) -> jax.Array:
    return x * sigmoid(x)


def softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0.0) + jnp.log(1.0 + jnp.exp(-jnp.abs(x)))


def rank(value: jax.Array) -> jax.Array:
    """Integers in the order of the floats, with one zero. A warp reduces those in one step."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    return jnp.where(bits < 0, -(2**31) - bits, bits)


def write_transposed(ref: Ref, value: jax.Array) -> None:
    """Stores an accumulator's transpose."""
    ref.transpose((1, 0))[...] = plgpu.layout_cast(
        value.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED
    )


def read_transposed(ref: Ref) -> jax.Array:
    """Loads the transpose of `ref` as an accumulator."""
    return plgpu.layout_cast(read(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def block(index: Any, size: int) -> Any:
    """The slice of `size` elements at `index * size`."""
    return pl.ds(index * size, size)


def div(a: jax.Array, b: Any) -> jax.Array:
    """Division of what is never negative, without Python's correction for the sign."""
    return lax.div(a, jnp.int32(b))


def rem(a: jax.Array, b: Any) -> jax.Array:
    return lax.rem(a, jnp.int32(b))
