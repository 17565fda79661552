"""`--activations`: whether prefill rounds the inputs of FP8 weights to FP8."""

import dataclasses

from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ACTIVATIONS
from kapitsa_jax.models.step import Params
from pallas_kernels import activations
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.matrices import quantised_parts
from pallas_kernels.tiled import Tiled


def with_activations(backend: Backend, asked: str | None, params: Params, dynamic: bool) -> Backend:
    """`asked` is the flag. `dynamic` is whether the checkpoint asks for dynamic activations."""
    if (asked := asked or "auto") not in ACTIVATIONS:
        raise StartupError(f"--activations must be one of {', '.join(ACTIVATIONS)}.")
    if asked == "fp8" and (obstacle := _obstacle(backend, params)):
        raise StartupError(f"--activations=fp8 {obstacle}.")
    by_default = asked == "auto" and dynamic and backend.hopper and not _obstacle(backend, params)
    return dataclasses.replace(backend, fp8_activations=asked == "fp8" or by_default)


def _obstacle(backend: Backend, params: Params) -> str | None:
    if backend.gpu_kernels and not backend.hopper:
        return "needs a Hopper GPU's own kernels, or --kernels=xla"
    if not any(map(activations.is_fp8, quantised_parts(params.mixers))):
        return "needs FP8 weights: an FP8 checkpoint, or --quantization=fp8"
    for weight in filter(activations.is_fp8, quantised_parts((params.mixers, params.drafter))):
        if isinstance(weight, Tiled) and not backend.has_kernel(op := activations.op(weight)):
            lacking = op.lacks(Kernels.MOSAIC)
            return f"does not take this model: {op} needs {lacking}, on each device"
    return None
