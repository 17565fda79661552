"""The few calls to NVIDIA's driver that JAX does not offer."""

import contextlib
import ctypes
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

_OUT_OF_MEMORY = 2
# Attributes of a device.
_CORES, _WATCHDOG, _INTEGRATED, _MAJOR, _MINOR = 16, 17, 18, 75, 76
_NON_BLOCKING = 1
_PORTABLE = 1  # Pinned for every GPU.
_RELAXED = 2  # A capture that forbids no call, such as the loading of a kernel.


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    cores: int
    integrated: bool  # Its memory is the host's, as in a DGX Spark.
    has_screen: bool  # The driver limits a kernel's time on a GPU that also draws.


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Launches that were captured, and the stream that they were meant for."""

    handle: c_void_p
    stream: c_void_p


class Driver:
    """One of the visible GPUs, through the context that JAX uses too."""

    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self._library, self._ordinal = library, ordinal
        self._context = c_void_p()
        self._thread = threading.local()  # Each has a stream for its copies.
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), c_int(ordinal))

    def close(self) -> None:
        self._call("cuDevicePrimaryCtxRelease_v2", c_int(self._ordinal))

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        with self._current():
            self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def pin(self, address: int, size: int) -> None:
        """Locks host memory. No launch can be made during the call."""
        with self._current():
            self._call("cuMemHostRegister_v2", c_uint64(address), c_size_t(size), _PORTABLE)

    def unpin(self, address: int) -> None:
        with self._current():
            self._call("cuMemHostUnregister", c_uint64(address))

    def copy(self, pairs: Iterable[tuple[int, int]], size: int) -> None:
        """Copies `size` bytes for each (to, from), beside the compute stream, and waits."""
        with self._current():
            if not (stream := vars(self._thread).setdefault("stream", c_void_p())):
                self._call("cuStreamCreate", byref(stream), _NON_BLOCKING)
            for to, source in pairs:
                self._call("cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(size), stream)
            self._call("cuStreamSynchronize", stream)

    def begin_capture(self, stream: int) -> None:
        with self._current():
            self._call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)

    def end_capture(self, stream: int) -> Graph:
        captured, graph = c_void_p(), Graph(c_void_p(), c_void_p(stream))
        with self._current():
            self._call("cuStreamEndCapture", graph.stream, byref(captured))
            self._call("cuGraphInstantiateWithFlags", byref(graph.handle), captured, c_uint64(0))
            self._call("cuGraphDestroy", captured)
        weakref.finalize(graph, self._library.cuGraphExecDestroy, graph.handle).atexit = False
        return graph

    def write(self, stream: c_void_p, arrays: Iterable[tuple[int, np.ndarray]]) -> None:
        """Copies each array to its address, in the stream's order. They are free on return."""
        with self._current():
            for to, given in arrays:
                source, size = c_void_p(given.ctypes.data), c_size_t(given.nbytes)
                self._call("cuMemcpyHtoDAsync_v2", c_uint64(to), source, size, stream)

    def launch(self, graph: Graph) -> None:
        with self._current():
            self._call("cuGraphLaunch", graph.handle, graph.stream)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        _call(self._library, name, *arguments)


def _call(library: ctypes.CDLL | None, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed with CUDA error {status}")


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if library.cuInit(0) else library


def version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs; None without a usable GPU."""
    if (library := _library()) is None:
        return None
    number = c_int()
    library.cuDriverGetVersion(byref(number))
    return number.value // 1000, number.value % 1000 // 10


def driver_release() -> str | None:
    """Such as 580.65.06. Only the management library knows, which a container may lack."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    text = ctypes.create_string_buffer(96)
    if not library.nvmlInit_v2():
        library.nvmlSystemGetDriverVersion(text, len(text))
        library.nvmlShutdown()
    return text.value.decode() or None


def card() -> Card:
    """The first visible GPU. Asking takes none of its memory."""

    def attribute(number: int) -> int:
        _call(_library(), "cuDeviceGetAttribute", byref(value := c_int()), number, 0)
        return value.value

    _call(_library(), "cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), 0)
    return Card(
        name.value.decode(),
        (attribute(_MAJOR), attribute(_MINOR)),
        attribute(_CORES),
        bool(attribute(_INTEGRATED)),
        bool(attribute(_WATCHDOG)),
    )


def count() -> int:
    """The visible GPUs."""
    number = c_int()
    if library := _library():
        library.cuDeviceGetCount(byref(number))
    return number.value


@functools.cache
def driver(ordinal: int) -> Driver:
    library = _library()
    assert library is not None
    return Driver(library, ordinal)


def release(count: int) -> None:
    """Gives up the contexts of the first GPUs, which JAX must not have begun to use."""
    for ordinal in range(count):
        driver(ordinal).close()
    driver.cache_clear()
