"""How blocks of keys and values reach an attention kernel: the part in which back ends differ.

A kernel takes one block a turn. It reads the keys and then the values, each as [GRID, size] of
bfloat16 in shared memory, however they were stored.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import GRID, arch, fp8_cache, gpu, portable
from pallas_kernels.backend import Backend
from pallas_kernels.fp8_widen import widen
from pallas_kernels.gpu import Ref

KEYS, VALUES = SIDES = 0, 1

type Reading = contextlib.AbstractContextManager[Ref]
# Calls the loader's `copy` for these sides of a turn. Past the last turn it does nothing.
type Load = Callable[[jax.Array, Sequence[int]], None]
# May store to the values, once they have arrived and before they are read.
type Clean = Callable[[Ref], None]


class Loader(Protocol):
    @property
    def stages(self) -> int:
        """A turn's stage is its remainder by this."""

    def keys(self, turn: jax.Array, stage: jax.Array) -> Reading:
        """Waits for them. They are valid until the context ends."""

    def values(self, turn: jax.Array, stage: jax.Array) -> Reading: ...


@dataclasses.dataclass(frozen=True)
class Consumer:
    """On Hopper, beside a warpgroup that loads. It fills a stage as soon as that is empty."""

    kv: Sequence[Ref]
    # For each side. A pair that the sides share is waited for once, and released once.
    full: Sequence[Ref | None]
    empty: Sequence[Ref | None]

    @property
    def stages(self) -> int:
        return self.kv[KEYS].shape[0]

    def keys(self, turn: jax.Array, stage: jax.Array) -> Reading:
        return self._reading(KEYS, stage)

    def values(self, turn: jax.Array, stage: jax.Array) -> Reading:
        return self._reading(VALUES, stage)

    @contextlib.contextmanager
    def _reading(self, side: int, stage: jax.Array) -> Iterator[Ref]:
        if (full := self.full[side]) is not None:
            plgpu.barrier_wait(full.at[stage])
        yield self.kv[side].at[stage]
        if (empty := self.empty[side]) is not None:
            plgpu.barrier_arrive(empty.at[stage])


@dataclasses.dataclass(frozen=True)
class TmaLoader:
    """On Hopper, for a warpgroup that loads for itself, as many turns ahead as it has stages."""

    backend: Backend
    load: Load
    kv: Sequence[Ref]  # [stages, GRID, size] for each side, as stored.
    widened: Ref | None  # For an FP8 cache: the keys and then the values.
    full: Ref

    @property
    def stages(self) -> int:
        return self.kv[KEYS].shape[0]

    def start(self) -> None:
        for turn in range(self.stages):
            self.load(jnp.int32(turn), SIDES)

    def copy(self, source: Ref, side: int, stage: Any) -> None:
        to = self.kv[side].at[stage, : source.shape[0]]
        plgpu.copy_gmem_to_smem(source, to, self.full.at[stage])

    @contextlib.contextmanager
    def keys(self, turn: jax.Array, stage: jax.Array, clean: Clean | None = None) -> Iterator[Ref]:
        plgpu.barrier_wait(self.full.at[stage])
        if self.widened is not None:
            yield _widened(self.backend, self.kv[KEYS].at[stage], self.widened)
            return
        if clean:
            clean(self.kv[VALUES].at[stage])
        yield self.kv[KEYS].at[stage]

    @contextlib.contextmanager
    def values(
        self, turn: jax.Array, stage: jax.Array, clean: Clean | None = None
    ) -> Iterator[Ref]:
        held = self.kv[VALUES].at[stage]
        yield held if self.widened is None else _widened(self.backend, held, self.widened, clean)
        self.load(turn + self.stages, SIDES)


@dataclasses.dataclass(frozen=True)
class PortableLoader:
    """While one side is read the other is on its way, so heads of 256 need only 64 KB.

    Each wait ends in a barrier, after which no warp still reads the side that is copied next.
    """

    backend: Backend
    load: Load
    kv: Sequence[Ref]  # [GRID, size] for each side, as stored.
    widened: Ref | None

    stages: ClassVar[int] = 1

    def start(self) -> None:
        self.load(jnp.int32(0), [KEYS])

    def copy(self, source: Ref, side: int, stage: Any) -> None:
        copy_in(self.backend, source, self.kv[side].at[: source.shape[0]], None)

    @contextlib.contextmanager
    def keys(self, turn: jax.Array, stage: jax.Array, clean: Clean | None = None) -> Iterator[Ref]:
        portable.await_copies(self.backend)
        self.load(turn, [VALUES])
        yield self._ready(KEYS)

    @contextlib.contextmanager
    def values(
        self, turn: jax.Array, stage: jax.Array, clean: Clean | None = None
    ) -> Iterator[Ref]:
        portable.await_copies(self.backend)
        self.load(turn + 1, [KEYS])
        yield self._ready(VALUES, clean)

    def _ready(self, side: int, clean: Clean | None = None) -> Ref:
        if self.widened is not None:
            return _widened(self.backend, self.kv[side], self.widened, clean)
        if clean:
            clean(self.kv[side])  # Its store ends in an automatic barrier.
        return self.kv[side]


def scratch(backend: Backend, size: int, stored: jnp.dtype, stages: int = 2) -> dict[str, Any]:
    """For `loader`. Only Hopper has `stages`."""
    shape = (stages, GRID, size) if backend.hopper else (GRID, size)
    return {
        "kv": (gpu.operand(shape, stored),) * 2,
        "widened": gpu.operand((GRID, size)) if stored == fp8_cache.DTYPE else None,
        "full": arch.copy_barrier(backend, num_arrivals=2, num_barriers=stages),
    }


def loader(
    backend: Backend, load: Load, kv: Sequence[Ref], widened: Ref | None, full: Ref | None
) -> TmaLoader | PortableLoader:
    """For a kernel of one warpgroup. Give `clean` to both `keys` and `values`; one will run it."""
    if backend.hopper:
        return TmaLoader(backend, load, kv, widened, full)
    return PortableLoader(backend, load, kv, widened)


def copy_in(backend: Backend, source: Ref, to: Ref, barrier: Ref | None) -> None:
    """As `arch.copy_in`, for any multiple of 8 rows."""
    if backend.hopper or to.shape[0] % 32 == 0:
        arch.copy_in(backend, source, to, barrier)
    else:
        to[...] = _load_rows(source)


def copy_out(backend: Backend, staged: Ref, to: Ref) -> None:
    """As `arch.copy_out`, for any multiple of 8 rows."""
    if backend.hopper:
        arch.copy_out(backend, staged, to)
    else:
        gpu.write_unaligned(to, _load_rows(staged))


def _load_rows(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=gpu.row_layout(lanes=16, vector=4), optimized=False)


def _widened(backend: Backend, codes: Ref, to: Ref, clean: Clean | None = None) -> Ref:
    widen(backend, codes, to)
    if clean:
        clean(to)
    arch.commit(backend)
    return to
