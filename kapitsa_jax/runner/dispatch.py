"""Chooses which thread launches JAX's programs. That is fixed once JAX has started.

CUDA graphs and programs keep their order only if one thread launches both. Without graphs, a step
takes nearly as long to launch as to run, so a thread of XLA's does that.
"""

import contextlib
import os
from collections.abc import Iterator

from pallas_kernels.jax_internals import backends_are_initialized

VARIABLE = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"

_chose_asynchronous = False


@contextlib.contextmanager
def starting(inline: bool) -> Iterator[None]:
    """For the call that starts JAX. The user's own setting stands, and no child inherits ours."""
    global _chose_asynchronous
    if inline or VARIABLE in os.environ or backends_are_initialized():
        yield
        return
    os.environ[VARIABLE], _chose_asynchronous = "1", True
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def is_inline() -> bool:
    return not _chose_asynchronous and os.environ.get(VARIABLE) != "1"
