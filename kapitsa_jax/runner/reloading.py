"""Replaces the weights of an idle engine, and keeps its programs.

First every part is read, packed and checked while the old weights stay in use, so whatever can go
wrong does no harm. If the device has no room for both sets, each packed part is dropped again, and
later packed once more into the place of the old one.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from kapitsa_jax.engine.core import Engine
from kapitsa_jax.errors import StartupError
from kapitsa_jax.models import families
from kapitsa_jax.models.drafters import mtp
from kapitsa_jax.models.drafters.loading import DrafterSource
from kapitsa_jax.models.formats.settings import read_settings
from kapitsa_jax.models.loading import weights
from kapitsa_jax.models.loading.arrays import WeightArrays
from kapitsa_jax.models.loading.opening import open_weights
from kapitsa_jax.models.loading.packing import Packing
from kapitsa_jax.models.loading.source import Source
from kapitsa_jax.models.loading.weight_files import EMBEDDING, HEAD, WeightFiles
from kapitsa_jax.models.shards import everywhere
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.runner.activations import with_activations
from kapitsa_jax.runner.opener import find_model
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.probe import run_probe
from kapitsa_jax.runner.provenance import Provenance
from kapitsa_jax.runner.runner import Runner


@dataclasses.dataclass(frozen=True, eq=False)
class _Staged:
    """One part of the new weights."""

    shapes: Any
    load: Callable[[], Any]

    @classmethod
    def of(cls, load: Callable[[], Any], keep: bool) -> "_Staged":
        packed = jax.block_until_ready(load())
        return cls(_shapes(packed), (lambda: packed) if keep else load)


def load_weights(engine: Engine, given: str | os.PathLike[str] | Mapping[str, Any]) -> None:
    """Raises StartupError for weights that do not fit. The engine gets their namespace."""
    runner: Any = engine.device
    if engine.closed or engine.busy:
        raise StartupError("The weights can be replaced only while the model is open and idle.")
    source, files = _open(given, runner.plan, runner.provenance)
    has_room = _has_room(runner.plan)
    lent = _addresses(list(given.values())) if isinstance(given, Mapping) else set()
    try:
        staged, provenance = _stage(runner, source, files, has_room)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError("There is too little memory to read the new weights.") from error
    # On a thread of its own, so that Ctrl-C cannot leave it half done.
    with ThreadPoolExecutor(1, "weights") as thread:
        thread.submit(_switch, engine, staged, provenance, has_room, lent).result()


def weight_shapes(provenance: Provenance) -> dict[str, tuple[int, ...]]:
    """The language model's tensors, unquantised, under names that `load_weights` takes."""
    tensors = weights.published_tensors(provenance.config)
    return {name if name == HEAD else f"model.{name}": t.shape for name, t in tensors.items()}


def _open(given: Any, plan: RunnerPlan, old: Provenance) -> tuple[Source, WeightFiles]:
    if isinstance(given, Mapping):
        settings = read_settings(old.source.config, old.source.folder)
        # Dividing among devices, and reading a quantised format, are done on the host.
        direct = plan.backend.shards == 1 and not settings.method and not _is_host(plan)
        return old.source, WeightArrays(given, settings, on_device=direct)
    source = find_model(dataclasses.replace(old.options, model=os.fspath(given), revision=None))
    if (files := open_weights(source)) is None:
        raise StartupError(f"{source.name} is a preset, which has no weights.")
    return source, files


def _is_host(plan: RunnerPlan) -> bool:
    return plan.hardware.cpu


def _has_room(plan: RunnerPlan) -> bool:
    """For a second set of weights, and for the largest part on its way in."""
    whole = size_of((plan.params, plan.tower and plan.tower.params))
    largest = max(map(size_of, (plan.params.embedding, *plan.params.mixers)))
    return plan.hardware.free_bytes() >= whole + 4 * largest


def _check(source: Source, files: WeightFiles, plan: RunnerPlan, old: Provenance) -> bool:
    """Refuses another model's weights. Says whether they have a tower that the engine runs."""
    declared = families.configure(source)
    if declared.tied and not old.config.tied:
        files.tie_head()
    tower = old.config.tower and declared.tower
    found = weights.check_files(dataclasses.replace(declared, tower=tower), files)
    same = dataclasses.replace(old.config, drafter=None, tied=found.tied)
    if found != dataclasses.replace(same, tower=found.tower and same.tower):
        raise StartupError(
            f"{source.name} has another config than {old.source.name}, so it needs a new load."
        )
    asked, dynamic = old.options.activations, files.settings.dynamic_activations
    if with_activations(plan.backend, asked, plan.params, dynamic) != plan.backend:
        raise StartupError(f"{source.name} asks for other activations, so it needs a new load.")
    if files.quantised and plan.quantization:
        raise StartupError("The weights are quantised, and the model quantises its own.")
    if old.config.tied and not found.tied and not _are_equal(*map(files.read, (HEAD, EMBEDDING))):
        raise StartupError(f"The model's head is its embedding, but {HEAD} differs from that.")
    return found.tower is not None


def _are_equal(first: Any, second: Any) -> bool:
    """One array under two names is not copied to the host."""
    on_device = isinstance(first, jax.Array) and isinstance(second, jax.Array)
    shared = on_device and first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()
    return shared or np.array_equal(first, second)


def _stage(
    runner: Runner, source: Source, files: WeightFiles, keep: bool
) -> tuple[Any, Provenance]:
    """Gives a tree like `runner.weights`, with None for a part that stays as it is."""
    plan, old = runner.plan, runner.provenance
    has_tower = _check(source, files, plan, old)
    drafter = plan.config.drafter
    head = None
    if isinstance(drafter, mtp.Mtp) and drafter.names.fc in (own := files.under(mtp.ROOT)):
        own.check(weights.tensors_of(list(drafter.parts())))
        head = DrafterSource(drafter, own)
    stage, count = functools.partial(_Staged.of, keep=keep), plan.backend.shards

    params, content = weights.load_params(old.config, plan.packing, files, stage)
    new, groups = dataclasses.replace(old, source=source, model=content), None
    if head:
        hashes = []

        def load_head() -> Any:
            loaded, content = head.load(plan.packing)
            hashes.append(content)
            return everywhere(loaded, count)

        params = params.replace(drafter=stage(load_head))
        new = dataclasses.replace(new, drafter=hashes[0])
    if has_tower and old.config.tower:
        parts, content = weights.load_parts(
            list(old.config.tower.groups()),
            Packing(plan.dtype),
            files.under(""),
            place=lambda load: stage(lambda: everywhere(load(), count)),
        )
        new, groups = dataclasses.replace(new, tower=content), list(parts.values())

    def check_shapes(part: _Staged, held: Any) -> None:
        if part.shapes != _shapes(held):
            raise StartupError("The weights are not quantised as the model's are.")

    _each_part(check_shapes, (params, groups), runner.weights)
    return (params, groups), new


def _switch(
    engine: Engine, staged: Any, provenance: Provenance, has_room: bool, lent: set[int]
) -> None:
    """Should the device fail once old weights are gone, the engine stays closed.

    `lent` has the addresses of the caller's arrays, among which may be some of the old weights.
    """

    def replace(part: _Staged, held: Any) -> Any:
        if not has_room:  # First, so that the new arrays get the same memory.
            for array in [a for a in jax.tree.leaves(held) if lent.isdisjoint(_addresses([a]))]:
                array.delete()
        return jax.block_until_ready(part.load())

    runner: Any = engine.device
    before = runner.weights, runner.provenance
    engine.close(save=False)  # The probe overwrites pages.
    try:
        runner.set_weights(_each_part(replace, staged, runner.weights), provenance)
        namespace = provenance.namespace(run_probe(runner).bits)
    except Exception:
        if has_room:
            runner.set_weights(*before)
            engine.reopen(engine.namespace)
        raise
    engine.reopen(namespace)


def _each_part(function: Callable[[_Staged, Any], Any], staged: Any, held: Any) -> Any:
    return jax.tree.map(
        lambda part, old: old if part is None else function(part, old),
        staged,
        held,
        is_leaf=lambda part: part is None,
    )


def _addresses(arrays: list[Any]) -> set[int]:
    on_device = (array for array in arrays if isinstance(array, jax.Array))
    return {s.data.unsafe_buffer_pointer() for array in on_device for s in array.addressable_shards}


def _shapes(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
