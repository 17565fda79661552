"""The settings of an engine. `None` leaves a choice to start-up."""

import dataclasses
import os
from pathlib import Path

from kapitsa_jax.cache.index import Reading
from kapitsa_jax.store.folder_limits import FolderLimits
from kapitsa_jax.store.write_budget import DAY

MAX_IMAGE_TOKENS = 16384
MOST_SEQUENCES = 256
QUANTIZATIONS = ("fp8", "int4", "nvfp4")
ACTIVATIONS = ("auto", "fp8", "unquantised")
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")  # The last two are the same.


def user_cache() -> Path:
    """The user's cache folder, which may start with `~`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str  # A folder, a hub id or a preset.
    revision: str | None = None
    dtype: str | None = None
    quantization: str | None = None  # Of weights that come unquantised, as they load.
    activations: str | None = None  # Of FP8 weights, in prefill. None: as the checkpoint asks.
    kv_cache_dtype: str | None = None  # "fp8", or else that of `dtype`.
    device_cache_gib: float | None = None
    gpu_memory_utilization: float | None = None  # Most of each GPU's memory to take, as a share.
    max_context: int | None = None
    max_sequences: int | None = None
    step_tokens: int | None = None
    kernels: str | None = None  # "mosaic", "portable" or "xla".
    tensor_parallel: int = 1  # Devices that share the model.
    drafter: str | None = None  # "none", "ngram", "mtp", a folder, a hub id or a preset.
    max_image_tokens: int | None = None  # Of one image. 0 leaves the vision tower out.

    @property
    def image_tokens(self) -> int:
        """What a larger image is scaled down to. It moves bits, so start-up never chooses it."""
        return MAX_IMAGE_TOKENS if self.max_image_tokens is None else self.max_image_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class TierOptions:
    cache_dir: Path | None = None  # None keeps nothing on disk.
    host_cache_gib: float | None = None
    # For these three, None means what the folder was last given, or the default.
    disk_cache_gib: float | None = None
    cache_max_days: float | None = None
    disk_write_gb_per_day: float | None = None
    shutdown_seconds: float = 20.0
    remote_cache: str | None = None  # The shared tier's URL.
    reading: Reading = "measured"

    @property
    def folder(self) -> str | None:
        """Of the disk tier, unless that is off."""
        if self.cache_dir is None or self.disk_cache_gib == 0:
            return None
        return str(self.cache_dir.expanduser().absolute())

    @property
    def limits(self) -> FolderLimits:
        given = (
            (self.disk_cache_gib, 1 << 30),
            (self.cache_max_days, DAY),
            (self.disk_write_gb_per_day, 1e9),
        )
        return FolderLimits(*(None if value is None else value * unit for value, unit in given))
