"""Brings a step's small results to the host, and tells when the step has ended.

Steps that are replayed from CUDA graphs are unknown to JAX, so their stream does both.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from kapitsa_jax.interface.device import Result
from kapitsa_jax.runner import cuda, streams

_BUFFERS = 32  # More than the steps that are ever in flight; scoring a long prompt waits for one.


class Pending(Protocol):
    """An array that the device may still be computing."""

    def ready(self) -> bool: ...

    def wait(self) -> Any:
        """Gives it as a NumPy array, if it was fetched."""


@dataclasses.dataclass(frozen=True)
class Launched:
    """A step, whose results can be read once `awaited` is there."""

    awaited: Pending
    read: Callable[[], Sequence[Result]]

    def ready(self) -> bool:
        return self.awaited.ready()

    def results(self) -> Sequence[Result]:
        self.awaited.wait()
        return self.read()


class InJax:
    """The result of a program that JAX has launched."""

    def __init__(self, array: Any, fetch: bool = True) -> None:
        self._array, self._fetch = array, fetch
        if fetch:
            array.copy_to_host_async()

    def ready(self) -> bool:
        return self._array.is_ready()

    def wait(self) -> Any:
        self._array.block_until_ready()
        return np.asarray(self._array) if self._fetch else None


class _OnStream:
    def __init__(self, event: streams.Event, view: np.ndarray) -> None:
        self._event: streams.Event | None = event  # Both are borrowed, until the first `wait`.
        self._value = view

    def ready(self) -> bool:
        return self._event is None or self._event.is_done()

    def wait(self) -> Any:
        if self._event:
            self._event.wait()
            self._event, self._value = None, self._value.copy()
        return self._value


class StreamReadback:
    """Through buffers of `size` bytes, which are used in turn.

    The steps' stream only sets a result aside on the device. A copy to the host may queue behind
    those of the cache, and would hold up the next step.
    """

    def __init__(self, stream: streams.Stream, size: int) -> None:
        self._stream = stream
        self._on_host = cuda.driver(0).allocate_pinned(_BUFFERS * size).reshape(_BUFFERS, size)
        self._on_device = jax.device_put(np.zeros_like(self._on_host)).block_until_ready()
        self._events = [streams.Event() for _ in range(_BUFFERS)]
        self._users: list[Pending | None] = [None] * _BUFFERS
        self._turns = itertools.cycle(range(_BUFFERS))

    def start(self, array: jax.Array, fetch: bool = True) -> Pending:
        """Call it right after the launch that writes the array."""
        turn = next(self._turns)
        if last := self._users[turn]:
            last.wait()
        event, view = self._events[turn], self._on_host[turn, : array.nbytes * fetch]
        if fetch:
            view, aside = view.view(array.dtype).reshape(array.shape), streams.aside()
            held = self._on_device.unsafe_buffer_pointer() + turn * self._on_host.shape[1]
            self._stream.copy(held, array.unsafe_buffer_pointer(), view.nbytes)
            self._stream.record(event)
            aside.follow(event)
            aside.copy(view.ctypes.data, held, view.nbytes)
            aside.record(event)
        else:
            self._stream.record(event)
        self._users[turn] = pending = _OnStream(event, view)
        return pending
