"""From options to a ready engine."""

import dataclasses
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax

from kapitsa_jax.engine import kept
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.engine.encoder import Encoder
from kapitsa_jax.engine.hardware import claim_gpu, find_hardware, keep_programs, unclaimed_gpu_bytes
from kapitsa_jax.engine.namespace import describe_arithmetic, make_namespace
from kapitsa_jax.engine.options import ModelOptions, TierOptions
from kapitsa_jax.engine.plan import GIB, Plan, make_plan, share_gpu
from kapitsa_jax.engine.probe import run_probe
from kapitsa_jax.engine.programs import compile_programs
from kapitsa_jax.engine.runner import Runner, allocate
from kapitsa_jax.errors import StartupError
from kapitsa_jax.models import families, weights
from kapitsa_jax.models.checkpoint import Checkpoint
from kapitsa_jax.models.drafters.loading import MTP, Found, find_drafter, has_mtp
from kapitsa_jax.models.drafters.ngram import Ngram
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.source import Source, find_source
from kapitsa_jax.models.vision import Weights


@dataclasses.dataclass(frozen=True)
class Opened:
    runner: Runner
    namespace: bytes
    invariant: bool  # Whether the probe saw the promise hold.


def open_engine(model: ModelOptions, tiers: TierOptions, source: Source | None = None) -> Engine:
    """Raises StartupError. Nothing compiles after it returns."""
    # Tracing leaves millions of objects. Searching them for cycles would slow start-up, and later
    # stall a step.
    gc.disable()
    try:
        opened = open_device(model, source)
        gc.collect()
        gc.freeze()
    finally:
        gc.enable()
    engine = Engine(opened.runner, opened.namespace, tiers)
    for line in engine.summary:
        _say(line)
    return engine


def open_device(options: ModelOptions, source: Source | None = None) -> Opened:
    """`source` is the model's files, if the caller has already found them."""
    source = source or find_source(options.model, options.revision)
    families.configure(source)  # A model that is not supported is named before its files are.
    return start_device(source, Checkpoint(source.folder) if source.folder else None, options)


def start_device(source: Source, checkpoint: Checkpoint | None, options: ModelOptions) -> Opened:
    """Without a checkpoint the weights are random."""
    config = families.configure(source)
    if not options.max_image_tokens:
        config = dataclasses.replace(config, tower=None)
    if checkpoint:
        config = checkpoint.fit(config)
        checkpoint.check(weights.published_tensors(config))
        if config.tower:
            checkpoint.under("").check(weights.tensors_of(list(config.tower.groups())))
    name = options.drafter or (MTP if has_mtp(source, checkpoint) else "ngram")
    name = name.lower() if name.lower() in ("none", "ngram", MTP) else name
    found = None if name in ("none", "ngram") else find_drafter(name, source, config, checkpoint)
    drafter = found.drafter if found else Ngram() if name == "ngram" else None
    config = dataclasses.replace(config, drafter=drafter)
    keep_programs()
    if (free := unclaimed_gpu_bytes()) is not None:
        options, share = share_gpu(config, options, free)
        claim_gpu(share)
    hardware = find_hardware()
    plan = make_plan(config, options, hardware, hardware.free_bytes())
    _announce(options.model, plan, name, random=checkpoint is None)
    try:
        opened = _build(plan, checkpoint, found)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The {hardware.name} ran out of memory: lower --device_cache_gib or --max_sequences."
        ) from error
    if not opened.invariant:
        _say(
            "WARNING: a probe prompt gave different bits whole, split, in a crowd or speculated. "
            "On this device answers may depend on the cache and on other requests."
        )
    return opened


def _build(plan: Plan, checkpoint: Checkpoint | None, drafter: Found | None) -> Opened:
    path = kept.path_for(plan)
    # First, while memory is in one piece.
    tower = plan.tower
    state, buffers = allocate(plan, (plan.state, tower and (tower.keys, tower.embeddings)))
    with ThreadPoolExecutor(os.cpu_count(), "compile") as threads:
        old = kept.load(path, threads) if path else None
        compiling, arithmetic = old or (compile_programs(plan, threads), describe_arithmetic(plan))
        if checkpoint:
            params, content = weights.load_params(plan.config, plan.dtype, checkpoint)
        else:
            params, content = weights.random_params(plan.config, plan.dtype), b"random"
        if drafter and plan.config.drafter:
            own, own_content = drafter.load(plan.dtype)
            params, content = params.replace(drafter=own), content + own_content
        groups, seen = _load_tower(plan, checkpoint)
        compiled = {key: future.result() for key, future in compiling.items()}
    runner = Runner(
        plan, params, state, compiled, tower and Encoder(tower, groups, buffers, compiled)
    )
    if path and not old:
        kept.save(path, runner.programs, arithmetic)
    probe = run_probe(runner)
    return Opened(runner, make_namespace(arithmetic, content + seen, probe.bits), probe.invariant)


def _load_tower(plan: Plan, checkpoint: Checkpoint | None) -> tuple[list[Weights], bytes]:
    """The weights of each of its groups, and their hash."""
    if plan.config.tower is None:
        return [], b""
    groups = list(plan.config.tower.groups())
    if checkpoint is None:
        return list(weights.random_parts(groups, plan.dtype).values()), b""
    packed, content = weights.load_parts(groups, plan.dtype, checkpoint.under(""))
    return list(packed.values()), content


def _announce(name: str, plan: Plan, drafter: str, random: bool) -> None:
    capacity, cpu = plan.capacity, plan.hardware.cpu
    _say(
        f"Model: {name}{' (random weights)' if random else ''}, "
        f"{size_of(plan.params) / GIB:.2f} GiB of {plan.dtype.name} on the {plan.hardware.name}, "
        f"{'Mosaic' if plan.form.mosaic else 'XLA'} kernels, "
        f"drafter {drafter if plan.config.drafter else 'none'}"
    )
    _say(
        f"Device cache: {'up to ' if cpu else ''}"
        f"{capacity.pages * capacity.page_bytes / GIB:.2f} GiB; "
        f"context up to {capacity.max_context} tokens; {capacity.slots} sequences at once"
        + (f"; images up to {capacity.image_tokens} tokens each" if plan.tower else "")
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
