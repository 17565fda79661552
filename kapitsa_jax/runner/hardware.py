"""Finds the device, sets JAX up for it, and says what it offers."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kapitsa_jax import host_memory
from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import user_cache
from kapitsa_jax.runner import cuda
from pallas_kernels.backend import Op
from pallas_kernels.jax_internals import backends_are_initialized, compilation_cache

# Left to the driver, outside JAX's allocator: kernels, CUDA graphs and libraries' workspaces.
_DRIVER_RESERVE = 2 << 30
# Left for windows and browser tabs that open later. Those that are open have theirs already.
_SCREEN_RESERVE = 1 << 30
_PROGRAM_CACHE_BYTES = 2 << 30
_HOPPER = (9, 0)
_MEMORY_SETTINGS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

# Each op whose portable kernel was checked, and what was wrong with that, or "".
type Verdicts = tuple[tuple[Op, str], ...]


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    arithmetic: str  # All about it that can move a bit.
    cuda: bool = False
    hopper: bool = False
    capability: tuple[int, ...] = ()  # An NVIDIA GPU's compute capability, such as (8, 9).
    integrated: bool = False  # A GPU whose memory is the host's.
    cores: int = 0
    count: int = 1  # Of such devices that are used.
    screen_bytes: int = 0  # Free, but left to a screen. Only `peek_gpu` says.
    verdicts: Verdicts = ()

    @property
    def cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def shares_host_memory(self) -> bool:
        return self.cpu or self.integrated

    def free_bytes(self) -> int:
        """On each device."""
        if self.cpu:
            return host_memory.available_bytes() // self.count
        if not all(stats := [device.memory_stats() for device in jax.devices()[: self.count]]):
            raise StartupError(
                f"JAX does not say how much memory the {self.name} has: use its default allocator."
            )
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)


@functools.cache
def programs_folder() -> Path | None:
    # Programs are executed, so they stay out of the cache folder, which may be shared.
    folder = user_cache().expanduser() / "kapitsa-programs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"others can write to {folder}")
    except OSError as error:
        print(f"Compiled programs will not be cached: {error}", file=sys.stderr)
        return None
    return folder


def enable_jax_cache() -> None:
    """Turns on JAX's own cache, for the programs outside `compile_cache`, unless it is on."""
    if jax.config.jax_compilation_cache_dir is not None or (folder := programs_folder()) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _PROGRAM_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    read = compilation_cache.get_executable_and_time

    def read_or_remove(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        """JAX never replaces an entry, so it would warn of a damaged one at every start."""
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception:  # Decompressing and loading raise many kinds.
            (folder / f"{cache_key}-cache").unlink()
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove


def peek_gpu(count: int = 1, utilization: float | None = None) -> Hardware | None:
    """The NVIDIA GPU that JAX would use, as its driver describes it. It does not start JAX."""
    plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    if not plugin or _driver_version() is None:
        return None
    _check_count(count, cuda.count())
    card = cuda.card()
    hopper = card.capability == _HOPPER
    # Hopper drives no screen, and an integrated GPU leaves most of its memory to the host anyway.
    screen = card.has_screen and not (hopper or card.integrated or utilization)
    return Hardware(
        card.name,
        "gpu",
        "",
        cuda=True,
        hopper=hopper,
        capability=card.capability,
        integrated=card.integrated,
        cores=card.cores,
        count=count,
        screen_bytes=_SCREEN_RESERVE if screen else 0,
    )


def unclaimed_gpu_bytes(count: int = 1, utilization: float | None = None) -> int | None:
    """What JAX could take of each NVIDIA GPU. None without any, or if the user has decided.

    With the driver's part, that is at most the share `utilization` of a GPU's memory.
    """
    # A program that has used JAX before it loads a model has taken its share already.
    decided = any(name in os.environ for name in _MEMORY_SETTINGS) or backends_are_initialized()
    if decided or (gpu := peek_gpu(count, utilization)) is None:
        return None
    try:
        free, total = map(min, zip(*(cuda.driver(i).memory() for i in range(count)), strict=True))
        if gpu.integrated:  # The driver would count the page cache as taken.
            free = host_memory.available_bytes()
        usable = min(free - gpu.screen_bytes, int((utilization or 1) * total))
        return max(usable - _DRIVER_RESERVE, 0)
    except (MemoryError, RuntimeError) as error:
        raise StartupError(f"The GPU is full or cannot be used: {error}.") from error


def claim_gpu(size: int) -> None:
    """Call it before JAX touches a device."""
    os.environ[_MEMORY_SETTINGS[0]] = f"{size / cuda.driver(0).memory()[1]:.6f}"


def claimed_gpu_bytes() -> int | None:
    """What JAX will take of each GPU, by `claim_gpu` or the user's setting. None once it has."""
    share = next((os.environ[name] for name in _MEMORY_SETTINGS if name in os.environ), None)
    if share is None or backends_are_initialized():
        return None
    return int(float(share) * cuda.driver(0).memory()[1])


def unusable_device(reason: str) -> StartupError:
    return StartupError(
        f"JAX cannot use the device ({reason}): install the extra that fits the driver, "
        "cuda12 or cuda13, or set JAX_PLATFORMS=cpu."
    )


def find_hardware(count: int = 1, verdicts: Verdicts = ()) -> Hardware:
    if count > max(jax.config.jax_num_cpu_devices, 1):
        with contextlib.suppress(RuntimeError):  # JAX has started, and has what it has.
            jax.config.update("jax_num_cpu_devices", count)
    try:
        device: Any = jax.devices()[0]
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0] or "it finds none"
        raise unusable_device(reason) from error
    _check_count(count, jax.device_count())
    version = device.client.platform_version
    if device.platform == "cpu":
        if driver := _driver_version():
            extra = "cuda13" if driver >= (13, 0) else "cuda12"
            print(
                "This machine has an NVIDIA GPU, but JAX has no CUDA that works with it. The CPU "
                f"is used: try `uv run --extra {extra} kapitsa` or `pip install 'jax[{extra}]'`.",
                file=sys.stderr,
            )
        simd = np.show_config(mode="dicts")["SIMD Extensions"]
        # Libraries block a matmul by the caches of the processor and by its threads.
        details = (platform.machine(), simd.get("baseline"), simd.get("found"), _threads())
        return Hardware("CPU", "cpu", repr(details), count=count)
    is_cuda = device.platform == "gpu" and "cuda" in version.lower()
    capability = tuple(map(int, device.compute_capability.split("."))) if is_cuda else ()
    return Hardware(
        device.device_kind,
        device.platform,
        f"{device.device_kind} {version}",
        cuda=is_cuda,
        hopper=capability == _HOPPER,
        capability=capability,
        integrated=is_cuda and cuda.card().integrated,
        cores=getattr(device, "core_count", 0),
        count=count,
        verdicts=verdicts,
    )


def _check_count(wanted: int, found: int) -> None:
    if wanted > found:
        raise StartupError(f"--tensor_parallel={wanted} needs that many devices, not {found}.")


def _driver_version() -> tuple[int, int] | None:
    return None if jax.config.jax_platforms == "cpu" else cuda.version()


def _threads() -> int | None:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
