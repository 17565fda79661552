"""What a checkpoint's configs say of its quantisation, where its tensors cannot.

Their lists of modules are never read: real ones overlap, and name modules that do not exist.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.loading.folder import read_json

WHOLE = 0  # As a group's size: all of a row, or of a column.
_USUAL = frozenset({WHOLE, 16, 32, 64, 128})
_SIZES = ("group_size", "q_group_size", "block_structure", "weight_block_size")
# Where tools keep their settings if config.json has none.
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
_BITS = (2, 4, 8)
_GPTQ_FORMATS = ("gptq", "gptq_v2")
# For each method, the values that we can read of its fields, at whatever depth.
_KNOWN: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {"fmt": ("e4m3",)},
    "compressed-tensors": {
        "format": (
            "dense",
            "mixed-precision",
            "float-quantized",
            "naive-quantized",
            "pack-quantized",
            "nvfp4-pack-quantized",
        ),
        "num_bits": _BITS,
        "transform_config": (),
    },
    "modelopt": {
        "quant_algo": (
            "mixed_precision",
            "fp8",
            "fp8_per_channel_per_token",
            "fp8_pb_wo",
            "nvfp4",
            "w4a16_nvfp4",
        )
    },
    "gptq": {"bits": _BITS, "checkpoint_format": _GPTQ_FORMATS, "format": _GPTQ_FORMATS},
    "awq": {"bits": (4,), "version": ("gemm",)},
    "auto-round": {
        "bits": (*_BITS, 16, 32),
        "packing_format": (
            "auto_round",
            "auto_round:auto_gptq",
            "auto_round:auto_awq",
            "auto_round:gptqmodel",
        ),
    },
}


@dataclasses.dataclass(frozen=True)
class QuantSettings:
    method: str = ""  # Empty if none is declared.
    groups: frozenset[int] = _USUAL  # The sizes that a group or a block may have.
    zeros_less_one: bool = True  # GPTQ v1 stores each zero point minus 1.
    asymmetric: bool = False  # Every integer weight has zero points.
    reordered: bool = False  # Every integer weight names each column's group.
    dynamic_activations: bool = False  # Every FP8 weight asks for FP8 inputs, scaled as they come.


def read_settings(config: Mapping[str, Any], folder: Path | None) -> QuantSettings:
    """Refuses a method or a variant that we cannot read."""
    if not (declared := _declared(config, folder)):
        return QuantSettings()
    where, given = declared
    method = given.get("quant_method") if isinstance(given, dict) else None
    if not isinstance(method, str) or (method := method.lower()) not in _KNOWN:
        raise StartupError(
            f"{where} has quant_method {method!r}; supported are {', '.join(_KNOWN)}."
        )
    fields = list(_fields(given))
    for name, value in fields:
        known = _KNOWN[method].get(name)
        if value and known is not None and _lower(value) not in known:
            shown = name if isinstance(value, dict) else f"{name} {value!r}"
            others = f"; supported are {', '.join(map(str, known))}" if known else ""
            raise StartupError(f"{where} has {shown}, which is not supported{others}.")

    def values(*names: str) -> list[Any]:
        return [_lower(value) for name, value in fields if name in names]

    def always(name: str, *wanted: Any) -> bool:
        return bool(values(name)) and all(value in wanted for value in values(name))

    sizes = [size for v in values(*_SIZES) for size in (v if isinstance(v, list) else [v])]
    groups = {max(size, WHOLE) for size in sizes if isinstance(size, int)}
    if any(strategy in ("channel", "tensor") for strategy in values("strategy")):
        groups.add(WHOLE)
    exact_zeros = ("gptq_v2", "auto_round", "auto_round:gptqmodel")
    packings = values("checkpoint_format", "format", "packing_format")
    return QuantSettings(
        method,
        frozenset(groups) if groups and method != "modelopt" else _USUAL,
        zeros_less_one=not any(packing in exact_zeros for packing in packings),
        asymmetric=always("symmetric", False),
        reordered=always("desc_act", True) or always("actorder", "group"),
        dynamic_activations=always("activation_scheme", "dynamic")
        or always("quant_algo", "fp8_per_channel_per_token")
        or _groups_are_dynamic(given.get("config_groups")),
    )


def _groups_are_dynamic(groups: Any) -> bool:
    def is_fp8(settings: Any) -> bool:
        known = settings if isinstance(settings, dict) else {}
        return (known.get("num_bits"), _lower(known.get("type"))) == (8, "float")

    inputs: list[Any] = [
        group.get("input_activations")
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and is_fp8(group.get("weights"))
    ]
    return bool(inputs) and all(is_fp8(own) and own.get("dynamic") is True for own in inputs)


def _declared(config: Mapping[str, Any], folder: Path | None) -> tuple[str, Any] | None:
    """The file that declares a quantisation, and its settings."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    if any(part.get("quantization") for part in parts):
        raise StartupError("config.json has MLX's quantization, which is not supported.")
    for part in parts:
        if given := part.get("quantization_config"):
            early_modelopt = isinstance(given, dict) and "quant_algo" in given
            return "config.json", {"quant_method": "modelopt"} | given if early_modelopt else given
    for name, method in _FILES.items():
        if folder and (folder / name).exists():
            return name, {"quant_method": method} | read_json(folder / name)
    return None


def _fields(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """At every depth, but for those of activations and the cache."""
    for name, value in given.items():
        if name.endswith("_activations") or name in ("kv_cache_scheme", "meta", "producer"):
            continue
        yield name, value
        if isinstance(value, dict):
            yield from _fields(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
