"""Every private name of JAX that the project uses. A new release of JAX may move any of them."""

import contextvars
import dataclasses
from typing import Any

from jax._src import compilation_cache
from jax._src.array import ArrayImpl
from jax._src.config import embedded_constants_max_bytes
from jax._src.pallas.mosaic_gpu import lowering
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental.mosaic.gpu import dialect_lowering, utils
from jax.experimental.pallas import mosaic_gpu as plgpu

__all__ = [
    "ArrayImpl",
    "Sm80Params",
    "backends_are_initialized",
    "compilation_cache",
    "embedded_constants_max_bytes",
]

# The most that a block gets on sm_86, sm_89 and sm_120, less a static word of Mosaic's own.
PORTABLE_SHARED_BYTES = 99 * 1024 - 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sm80Params(plgpu.CompilerParams):
    """Marks a kernel that is lowered as for sm_80, and then assembled for the card at hand.

    JAX has no such option: it asks the default device, when the outermost `jit` is lowered. So the
    mark travels with the kernel, and the two functions below act on it. Other kernels pass through.
    """


_as_sm80 = contextvars.ContextVar("as_sm80", default=False)
_jax_infer_arch, _jax_lower = utils._infer_arch, lowering.lower_unpipelined_jaxpr_to_module


def _infer_arch() -> tuple[int, int]:
    return (8, 0) if _as_sm80.get() else _jax_infer_arch()


def _lower(*args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(arg, Sm80Params) for arg in (*args, *kwargs.values())):
        return _jax_lower(*args, **kwargs)
    token = _as_sm80.set(True)
    try:
        lowered = _jax_lower(*args, **kwargs)
    finally:
        _as_sm80.reset(token)
    if (used := shared_bytes(lowered.module)) > PORTABLE_SHARED_BYTES:
        raise ValueError(
            f"A portable kernel takes {used} bytes of shared memory, of {PORTABLE_SHARED_BYTES}."
        )
    return lowered


def shared_bytes(module: Any) -> int:
    """The shared memory that a block of a lowered kernel takes."""
    launch: Any = dialect_lowering._gpu_launch_op(module)
    return launch.dynamicSharedMemorySize.owner.value.value


utils._infer_arch, lowering.lower_unpipelined_jaxpr_to_module = _infer_arch, _lower
