"""The flags that choose a model and size its cache, shared by the subcommands.

A subcommand lists them in its help with `flags.adopt_module_key_flags(engine_flags)`, or one at a
time with `flags.declare_key_flag`.
"""

import dataclasses
import math
import tempfile
from pathlib import Path

from absl import flags

from kapitsa_jax.cli.scratch import make_scratch_folder
from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import (
    ACTIVATIONS,
    KV_CACHE_DTYPES,
    MAX_IMAGE_TOKENS,
    QUANTIZATIONS,
    ModelOptions,
    TierOptions,
    user_cache,
)
from kapitsa_jax.store.s3 import S3Bucket

_TIERS = TierOptions()

MODEL = flags.DEFINE_string("model", None, "A Hugging Face folder, a hub id or a preset.")
REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit of a hub id.")
DTYPE = flags.DEFINE_enum(
    "dtype",
    "auto",
    ["auto", "bfloat16", "float32"],
    "auto is bfloat16 on an accelerator, and float32 on a CPU.",
)
QUANTIZATION = flags.DEFINE_enum(
    "quantization",
    None,
    QUANTIZATIONS,
    "Quantises unquantised weights as they load; int4 and nvfp4 are for timing presets. "
    "A quantised checkpoint needs no flag.",
)
ACTIVATION_TYPE = flags.DEFINE_enum(
    "activations",
    "auto",
    ACTIVATIONS,
    "fp8 rounds the inputs of FP8 weights to FP8 in prefill; unquantised leaves them in --dtype. "
    "auto rounds them on Hopper, if the checkpoint asks for dynamic activations.",
)
KV_CACHE_DTYPE = flags.DEFINE_enum(
    "kv_cache_dtype",
    "auto",
    KV_CACHE_DTYPES,
    "auto is --dtype. fp8 keeps keys and values in a byte each, in every tier, at some cost in "
    "accuracy.",
)
DEVICE_CACHE_GIB = flags.DEFINE_float(
    "device_cache_gib",
    None,
    "Device memory for the cache. Default: what is free on a GPU, a quarter of it on a CPU.",
    lower_bound=0,
)
GPU_SHARE = flags.DEFINE_float(
    "gpu_memory_utilization",
    None,
    "Most of each GPU's memory to take, from 0 to 1. Default: what is free, less 1 GiB if it "
    "drives a screen.",
)
MAX_CONTEXT = flags.DEFINE_integer(
    "max_context",
    None,
    "Most tokens in a prompt and its reply together. Default: what fits.",
    lower_bound=2,
)
MAX_SEQUENCES = flags.DEFINE_integer(
    "max_sequences", None, "Most sequences that run at once; others wait.", lower_bound=1
)
STEP_TOKENS = flags.DEFINE_integer(
    "step_tokens", None, "Most prompt tokens in one prefill step.", lower_bound=64
)
KERNELS = flags.DEFINE_enum(
    "kernels",
    None,
    ["mosaic", "portable", "xla"],
    "mosaic is for Hopper GPUs, and portable for NVIDIA GPUs from Ampere on. "
    "Default: the first that the device runs, for each op whose shapes it takes.",
)
TENSOR_PARALLEL = flags.DEFINE_integer(
    "tensor_parallel", 1, "Devices that share the model's weights and state.", lower_bound=1
)
DRAFTER = flags.DEFINE_string(
    "drafter",
    None,
    "What guesses tokens ahead, which changes only the speed: none, ngram, mtp, or the folder or "
    "hub id of a DFlash drafter. Default: with GPU kernels mtp if the model has it, else ngram; "
    "with XLA none.",
)
MAX_IMAGE = flags.DEFINE_integer(
    "max_image_tokens",
    None,
    "Most tokens for one image; a larger one is scaled down. 0 leaves the vision tower out. "
    f"Default: {MAX_IMAGE_TOKENS}.",
)

CACHE_DIR = flags.DEFINE_string(
    "cache_dir", str(user_cache() / "kapitsa"), "The folder of the cache on disk."
)
DISK_CACHE_GIB = flags.DEFINE_float(
    "disk_cache_gib",
    None,
    "Most disk space for the cache; 0 keeps nothing on disk. Default: 32, or what the folder was "
    "last given if that is more.",
    lower_bound=0,
)
DISK_WRITE_GB = flags.DEFINE_float(
    "disk_write_gb_per_day",
    None,
    "Most that is written to the cache's folder in any 24 hours, apart from saving at shutdown. "
    "Default: what the folder was last given, or 300.",
    lower_bound=0,
)
HOST_CACHE_GIB = flags.DEFINE_float(
    "host_cache_gib",
    _TIERS.host_cache_gib,
    "Pinned host memory for the cache, beside an accelerator; 0 turns that tier off.",
    lower_bound=0,
)
CACHE_MAX_DAYS = flags.DEFINE_float(
    "cache_max_days",
    None,
    "Days after which an unused cache entry leaves the disk. Default: 14, or what the folder was "
    "last given if that is more.",
    lower_bound=0,
)
REMOTE_CACHE = flags.DEFINE_string(
    "remote_cache",
    None,
    "A cache that replicas share: s3://BUCKET/PREFIX or http(s)://HOST:PORT/BUCKET/PREFIX.",
)
CACHE_READING = flags.DEFINE_enum(
    "cache_reading",
    _TIERS.reading,
    ["measured", "always"],
    "Read a lower tier if that is measured to beat recomputing, or always, to spare the device.",
)
SHUTDOWN_SECONDS = flags.DEFINE_float(
    "shutdown_seconds",
    _TIERS.shutdown_seconds,
    "Most time spent saving the cache when stopping.",
    lower_bound=0,
)

_SIZES = (DEVICE_CACHE_GIB, DISK_CACHE_GIB, DISK_WRITE_GB, HOST_CACHE_GIB)
for _flag in (*_SIZES, CACHE_MAX_DAYS, SHUTDOWN_SECONDS):
    flags.register_validator(
        _flag, lambda value: value is None or math.isfinite(value), "It must be a finite number."
    )
flags.register_validator(
    GPU_SHARE, lambda share: share is None or 0 < share <= 1, "It must be above 0, and at most 1."
)
flags.register_validator(CACHE_DIR, bool, "Name a folder, or give --disk_cache_gib=0.")


def model_options(default_model: str | None = None) -> ModelOptions:
    model = MODEL.value or default_model
    if not model:
        raise StartupError("Give --model: a Hugging Face folder, a hub id or a preset.")
    return ModelOptions(
        model=model,
        revision=REVISION.value,
        dtype=None if DTYPE.value == "auto" else DTYPE.value,
        gpu_memory_utilization=GPU_SHARE.value,
        quantization=QUANTIZATION.value,
        activations=None if ACTIVATION_TYPE.value == "auto" else ACTIVATION_TYPE.value,
        kv_cache_dtype=None if KV_CACHE_DTYPE.value == "auto" else "fp8",
        device_cache_gib=DEVICE_CACHE_GIB.value,
        max_context=MAX_CONTEXT.value,
        max_sequences=MAX_SEQUENCES.value,
        step_tokens=STEP_TOKENS.value,
        kernels=KERNELS.value,
        tensor_parallel=TENSOR_PARALLEL.value,
        drafter=DRAFTER.value,
        max_image_tokens=MAX_IMAGE.value,
    )


def cache_dir() -> Path:
    return Path(CACHE_DIR.value).expanduser()


def tier_options() -> TierOptions:
    if REMOTE_CACHE.value:
        S3Bucket(REMOTE_CACHE.value)  # Finds a mistake before the model loads.
    return TierOptions(
        cache_dir=None if DISK_CACHE_GIB.value == 0 else cache_dir(),
        disk_cache_gib=DISK_CACHE_GIB.value,
        disk_write_gb_per_day=DISK_WRITE_GB.value,
        host_cache_gib=HOST_CACHE_GIB.value,
        cache_max_days=CACHE_MAX_DAYS.value,
        shutdown_seconds=SHUTDOWN_SECONDS.value,
        remote_cache=REMOTE_CACHE.value or None,
        reading="always" if CACHE_READING.value == "always" else "measured",
    )


def refuse_remote_cache(command: str) -> None:
    if REMOTE_CACHE.value:
        raise StartupError(
            f"kapitsa {command} needs an empty cache, so it takes no --remote_cache."
        )


def scratch_tiers() -> TierOptions:
    """Tiers in a folder that goes at exit: inside --cache_dir, if that flag is given."""
    tiers = dataclasses.replace(tier_options(), shutdown_seconds=0)
    given = tiers.cache_dir if CACHE_DIR.present else None
    folder = make_scratch_folder(given or Path(tempfile.gettempdir()))
    return dataclasses.replace(tiers, cache_dir=tiers.cache_dir and folder)
