"""Lists the portable kernels in the programs of every preset, for `build_kernels.py`."""

import dataclasses
import enum
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from kapitsa_jax.interface.options import MOST_SEQUENCES, ModelOptions
from kapitsa_jax.models import families
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.drafters.loading import MTP, find_drafter, has_mtp
from kapitsa_jax.models.loading import packing
from kapitsa_jax.models.loading.source import PRESETS, find_source, preset_names
from kapitsa_jax.runner import plan, programs
from kapitsa_jax.runner.hardware import Hardware
from pallas_kernels import attention, gdn, gpu, mamba, router
from pallas_kernels.quantised import Quantised
from pallas_kernels.tiled import Tiled
from tests.kernels import weights

MODELS = [name for name in preset_names() if not name.startswith("tiny")]
DENSE, FP8_CACHE = "bfloat16", "fp8_cache"
FORMATS = [DENSE, FP8_CACHE, *weights.FOR_KERNELS]
_CARD = Hardware("", "gpu", "", cuda=True, capability=(8, 0), cores=128)
# The presets leave the vision tower out. Its width and heads, by the language model's width.
_TOWERS, _LARGEST_TOWER = {1024: (768, 12), 2560: (1024, 16)}, (1152, 16)
_SETTINGS = (bool, enum.Enum, attention.Heads, gdn.Heads, mamba.Heads, router.Routing)


@dataclasses.dataclass(frozen=True)
class Kernel:
    origin: str  # The first model and format that has it.
    body: Callable[..., None]
    call: Callable[..., Any]
    out: Any
    grid: Mapping[str, int]
    scratch: Sequence[Any]
    arguments: Any  # Abstract values.

    @property
    def function(self) -> str:
        module, name = self.body.__module__, self.body.__name__
        return f"{module.rpartition('.')[2]}.{name}"

    @property
    def scratch_bytes(self) -> int:
        return sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in self.scratch)

    def constants(self, *kinds: type) -> list[tuple[str, Any]]:
        held = inspect.getclosurevars(self.body).nonlocals
        return sorted((name, value) for name, value in held.items() if isinstance(value, kinds))

    def traits(self) -> set[Hashable]:
        """The model's shape that it runs at, and whatever else changes its code."""
        given = jax.tree.leaves(self.arguments, is_leaf=lambda node: isinstance(node, Tiled))
        layouts = tuple(
            (weight.layout, weight.order is None) for weight in given if isinstance(weight, Tiled)
        )
        types = tuple(array.dtype for array in jax.tree.leaves((self.arguments, self.out)))
        # The buffer of a packed weight follows from its layout and from the other operand's.
        tiles = tuple(buffer.shape for buffer in self.scratch if buffer.dtype != jnp.uint32)
        own: list[Hashable] = [tiles, *self.constants(*_SETTINGS), *(layouts or [types])]
        if layouts and not self.scratch:  # Joined weights, whose tiles are scoped.
            own.append(self.out.shape[0])
        elif not self.scratch:  # It holds whole rows in registers.
            own += [array.shape[-1] for array in jax.tree.leaves(self.out)]
            own += [(name, value > 1) for name, value in self.constants(int)]
        if "matmul" in self.function or "experts_step" in self.function:
            shape = tuple(next(array for array in reversed(given) if len(array.shape) > 1).shape)
        else:
            shape = tuple(array.shape[-1] for array in jax.tree.leaves(self.out))
        own.append(tuple(self.grid))
        return {(self.function, shape), *((self.function, bool(layouts), trait) for trait in own)}

    def __str__(self) -> str:
        shapes = ", ".join(array.str_short(True) for array in jax.tree.leaves(self.arguments))
        return f"{self.function} of {self.origin} ({shapes})"


def list_kernels(engines: Iterable[tuple[str, str]]) -> list[Kernel]:
    """Each once, for pairs of a model and a format. Their bodies are not traced yet."""
    found: dict[str, Kernel] = {}
    real = gpu.launch

    def launch(*given: Any, **options: Any) -> Callable[..., Any]:
        bound = inspect.signature(real).bind(*given, **options).arguments
        body, out, grid = bound["body"], bound["out"], bound["grid"]
        scratch = [each for each in jax.tree.leaves(bound.get("scratch")) if hasattr(each, "shape")]

        def record(*arguments: Any) -> Any:
            types = jax.tree.map(jax.typeof, arguments)
            kernel = Kernel(origin, body, real(*given, **options), out, grid, scratch, types)
            key = (body.__code__, out, grid, scratch, types, kernel.constants(int, *_SETTINGS))
            found.setdefault(repr(key), kernel)
            return jax.tree.map(lambda array: lax.empty(array.shape, array.dtype), out)

        return record

    with (
        mock.patch.object(gpu, "launch", launch),
        mock.patch.object(programs, "_add", _trace),
        mock.patch.object(plan, "QUANTIZATIONS", FORMATS),
        mock.patch.object(packing, "quantise", _in_layout),
    ):
        for model, form in engines:
            origin = f"{model} in {form}"
            for config in _configs(model):
                _trace_programs(config, model, form)
    jax.clear_caches()  # They hold traces in which no kernel runs.
    return list(found.values())


def cover(kernels: Iterable[Kernel]) -> list[Kernel]:
    """For each trait, the kernel with the most scratch of those that have it."""
    chosen, seen = [], set()
    for kernel in sorted(kernels, key=lambda kernel: -kernel.scratch_bytes):
        if new := kernel.traits() - seen:
            chosen.append(kernel)
            seen |= new
    return chosen


def _configs(model: str) -> Iterator[Config]:
    """One for each drafter of the model, or one with none."""
    source = find_source(model)
    if source.config["model_type"].startswith("qwen3_5"):
        width, heads = _TOWERS.get(source.text_config["hidden_size"], _LARGEST_TOWER)
        tower = {"vision_config": {"depth": 2, "hidden_size": width, "num_heads": heads}}
        source = dataclasses.replace(source, config=source.config | tower)
    config = families.configure(source)
    names = [name for name in preset_names(PRESETS / "drafters") if name.startswith(model)]
    for name in names:
        yield dataclasses.replace(config, drafter=find_drafter(name, source, config, None).drafter)
    mtp = find_drafter(MTP, source, config, None).drafter if has_mtp(source, None) else None
    kinds = {layer.mixer: layer for layer in config.layers}
    yield dataclasses.replace(config, layers=tuple(kinds.values()), drafter=mtp)


def _trace_programs(config: Config, model: str, form: str) -> None:
    options = ModelOptions(
        model=model,
        kernels="portable",
        quantization=form if form in weights.FOR_KERNELS else None,
        kv_cache_dtype="fp8" if form == FP8_CACHE else None,
        max_sequences=MOST_SEQUENCES,
        device_cache_gib=2.0,
    )
    planned = plan.make_plan(config, options, _CARD, 1 << 40)
    for lower in (programs.lower_programs, programs.lower_force):
        lower(planned, lambda *_: None)


def _trace(
    _plan: Any, _start: Any, _key: Any, function: Callable[..., Any], *given: Any, **_: Any
) -> Any:
    """Stands in for the lowering of a program."""
    static = programs.STATIC & set(inspect.signature(function).parameters)
    return jax.jit(function, static_argnames=static).eval_shape(*given)


def _in_layout(weight: jax.Array, layout: str) -> Quantised:
    """Stands in for `--quantization`, which makes only three of the layouts."""
    *stack, _, k = weight.shape
    row = weights.quantised(layout, 0, *[1] * len(stack), 1, k)[0]
    return row.map_rows(
        lambda array: jnp.broadcast_to(array, (*weight.shape[:-1], array.shape[-1]))
    )
