"""From options to a ready engine."""

import dataclasses
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax

from kapitsa_jax.engine.core import Engine
from kapitsa_jax.engine.hardware import claim_gpu, find_hardware, keep_programs, unclaimed_gpu_bytes
from kapitsa_jax.engine.namespace import describe_arithmetic, make_namespace
from kapitsa_jax.engine.options import ModelOptions, TierOptions
from kapitsa_jax.engine.plan import GIB, Plan, make_plan, share_gpu
from kapitsa_jax.engine.probe import run_probe
from kapitsa_jax.engine.programs import compile_programs
from kapitsa_jax.engine.runner import Runner, allocate_state
from kapitsa_jax.errors import StartupError
from kapitsa_jax.models import families, weights
from kapitsa_jax.models.checkpoint import Checkpoint
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.source import Source, find_source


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
    config = families.configure(source)
    checkpoint = Checkpoint(source.folder) if source.folder else None
    if checkpoint:
        config = checkpoint.fit(config)
        checkpoint.check(weights.published_tensors(config))
    return start_device(config, checkpoint, options)


def start_device(config: Config, checkpoint: Checkpoint | None, options: ModelOptions) -> Opened:
    """Without a checkpoint the weights are random."""
    keep_programs()
    if (free := unclaimed_gpu_bytes()) is not None:
        options, share = share_gpu(config, options, free)
        claim_gpu(share)
    hardware = find_hardware()
    plan = make_plan(config, options, hardware, hardware.free_bytes())
    _announce(options.model, plan, random=checkpoint is None)
    try:
        opened = _build(plan, checkpoint)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The {hardware.name} ran out of memory: lower --device_cache_gib or --max_sequences."
        ) from error
    if not opened.invariant:
        _say(
            "WARNING: a probe prompt gave different bits whole, split and in a crowd. On this "
            "device answers may depend on the cache and on other requests."
        )
    return opened


def _build(plan: Plan, checkpoint: Checkpoint | None) -> Opened:
    state = allocate_state(plan)  # First, while memory is in one piece.
    with ThreadPoolExecutor(os.cpu_count(), "compile") as threads:
        compiling = compile_programs(plan, threads)
        arithmetic = describe_arithmetic(plan)
        if checkpoint:
            params, content = weights.load_params(plan.config, plan.dtype, checkpoint)
        else:
            params, content = weights.random_params(plan.config, plan.dtype), b"random"
        runner = Runner(plan, params, state, {key: f.result() for key, f in compiling.items()})
    probe = run_probe(runner)
    return Opened(runner, make_namespace(arithmetic, content, probe.bits), probe.invariant)


def _announce(name: str, plan: Plan, random: bool) -> None:
    capacity, cpu = plan.capacity, plan.hardware.cpu
    _say(
        f"Model: {name}{' (random weights)' if random else ''}, "
        f"{size_of(plan.params) / GIB:.2f} GiB of {plan.dtype.name} on the {plan.hardware.name}, "
        f"{'Mosaic' if plan.form.mosaic else 'XLA'} kernels"
    )
    _say(
        f"Device cache: {'up to ' if cpu else ''}"
        f"{capacity.pages * capacity.page_bytes / GIB:.2f} GiB; "
        f"context up to {capacity.max_context} tokens; {capacity.slots} sequences at once"
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
