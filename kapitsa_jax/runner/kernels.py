"""Chooses the kernel back end at start-up, and says what each op gets from it."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.step import head_of
from kapitsa_jax.runner.hardware import Hardware
from pallas_kernels import tiled
from pallas_kernels.backend import Backend, Kernels, Op
from pallas_kernels.matrices import quantised_parts
from pallas_kernels.quantised import Quantised

_NAMES = {Kernels.MOSAIC: "Mosaic", Kernels.PORTABLE: "portable", Kernels.XLA: "XLA"}
# Without `--kernels`: the first that the device and dtype allow.
_DEFAULTS = (Kernels.MOSAIC, Kernels.PORTABLE, Kernels.XLA)
XLA_ON_GPU = Backend(prefill_tile=128, decode_tile=8, key_pages=32)


def _lacking(kernels: Kernels, dtype: jnp.dtype, hardware: Hardware) -> list[str]:
    if kernels is Kernels.XLA:
        return []
    needs = {"a Hopper GPU": hardware.hopper}
    if kernels is Kernels.PORTABLE:
        needs = {"an NVIDIA GPU of compute capability 8.0 or more": hardware.capability >= (8, 0)}
    needs["--dtype=bfloat16"] = dtype == jnp.bfloat16
    return [need for need, met in needs.items() if not met]


def choose_kernels(dtype: jnp.dtype, asked: str | None, hardware: Hardware) -> Kernels:
    """`asked` is `--kernels`."""
    if asked is None:
        return next(kernels for kernels in _DEFAULTS if not _lacking(kernels, dtype, hardware))
    if asked not in Kernels:
        raise StartupError(f"--kernels must be one of {', '.join(Kernels)}.")
    if lacking := _lacking(Kernels(asked), dtype, hardware):
        raise StartupError(f"--kernels={asked} needs {' and '.join(lacking)}.")
    return Kernels(asked)


def choose_backend(
    config: Config, dtype: jnp.dtype, asked: str | None, hardware: Hardware
) -> Backend:
    """`config` is one device's part. Only `--kernels=mosaic` allows no fallback."""
    kernels = choose_kernels(dtype, asked, hardware)
    if asked == Kernels.MOSAIC:
        unmet = {op: op.lacks(Kernels.MOSAIC) for op in config.ops()}
        if refused := [f"{op} needs {need}" for op, need in unmet.items() if need]:
            raise StartupError(
                f"--kernels=mosaic does not take this model: {'; '.join(refused)}. "
                "Without the flag, XLA runs those ops."
            )
    if kernels is Kernels.MOSAIC:
        backend = Backend.mosaic(hardware.cores)
    elif kernels is Kernels.PORTABLE:
        rejected = tuple(op for op, failure in hardware.verdicts if failure)
        backend = dataclasses.replace(Backend.portable(hardware.cores), rejected=rejected)
    else:
        backend = Backend() if hardware.cpu else XLA_ON_GPU
    return dataclasses.replace(backend, shards=config.shards)


def refuse_fallback(params: Any, backend: Backend) -> None:
    """For `--kernels=mosaic`, once it is known how each weight is stored."""
    for op in _left_to_xla(params, backend):
        need = op.lacks(Kernels.MOSAIC) or "a kernel for the rest of its experts"
        raise StartupError(
            f"--kernels=mosaic does not take this model: {op} needs {need}. "
            "Without the flag, XLA runs that op."
        )


def _left_to_xla(params: Any, backend: Backend) -> list[Op]:
    """The quantised weights that were laid out for no GPU kernel."""
    if not (params and backend.gpu_kernels):
        return []
    parts = quantised_parts(params.replace(embedding=None, head=head_of(params)))
    return list(dict.fromkeys(tiled.op(part) for part in parts if isinstance(part, Quantised)))


def describe_weights(params: Any, dtype: jnp.dtype) -> str:
    """For the start-up line: their kinds of number."""
    schemes = (p.scheme if isinstance(p, Quantised) else p.layout for p in quantised_parts(params))
    kinds = ", ".join(sorted({f"{scheme.kind}{scheme.bits}" for scheme in schemes}))
    return f"{kinds} and {dtype.name}" if kinds else dtype.name


def kernel_choices(config: Config, backend: Backend, params: Any = None) -> dict[str, str]:
    """Each op with its shapes, and the family of kernels that runs it."""
    choices = {str(op): backend.select(op).value for op in (*config.ops(), *backend.rejected)}
    return choices | {str(op): Kernels.XLA.value for op in _left_to_xla(params, backend)}


def describe_kernels(config: Config, backend: Backend, params: Any = None) -> str:
    """For the start-up line: the preferred kernels, then each op that gets others."""
    best, *others = (*backend.kernels, Kernels.XLA)
    choices, exceptions = kernel_choices(config, backend, params), []
    for kernels in others:
        if ops := [op for op, chosen in choices.items() if chosen == kernels]:
            exceptions.append(f"{_NAMES[kernels]} for {' and '.join(ops)}")
    name = f"{_NAMES[best]} kernels" + " with FP8 activations in prefill" * backend.fp8_activations
    return name + (f" but {', '.join(exceptions)}" if exceptions else "")
