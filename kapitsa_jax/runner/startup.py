"""From options to a ready engine."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from kapitsa_jax.console import say
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ModelOptions, TierOptions
from kapitsa_jax.models import families
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.drafters.loading import MTP, DrafterSource, find_drafter, has_mtp
from kapitsa_jax.models.drafters.ngram import Ngram
from kapitsa_jax.models.loading import weights
from kapitsa_jax.models.loading.opening import open_weights
from kapitsa_jax.models.loading.packing import Packing
from kapitsa_jax.models.loading.source import Source
from kapitsa_jax.models.loading.weight_files import WeightFiles
from kapitsa_jax.models.shards import divide, everywhere
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.step import Params
from kapitsa_jax.models.vision import Weights
from kapitsa_jax.runner import capture, compile_cache, dispatch, interpreter
from kapitsa_jax.runner.encoder import Encoder
from kapitsa_jax.runner.hardware import (
    Verdicts,
    claim_gpu,
    claimed_gpu_bytes,
    enable_jax_cache,
    find_hardware,
    peek_gpu,
    unclaimed_gpu_bytes,
)
from kapitsa_jax.runner.kernel_check.check import check_kernels
from kapitsa_jax.runner.kernels import describe_kernels, describe_weights
from kapitsa_jax.runner.memory import GIB
from kapitsa_jax.runner.opener import find_model
from kapitsa_jax.runner.plan import RunnerPlan, make_plan, share_gpu
from kapitsa_jax.runner.probe import run_probe
from kapitsa_jax.runner.provenance import Provenance
from kapitsa_jax.runner.reservation import Reservation
from kapitsa_jax.runner.runner import Runner, allocate


@dataclasses.dataclass(frozen=True)
class Opened:
    runner: Runner
    namespace: bytes
    invariant: bool  # Whether the probe saw the promise hold.


def open_engine(
    model: ModelOptions, tiers: TierOptions, source: Source | None = None, owns_process: bool = True
) -> Engine:
    """Raises StartupError. Nothing compiles after it returns."""
    opened = open_device(model, source, owns_process)
    if owns_process:
        interpreter.dedicate_process()
    engine = Engine(opened.runner, opened.namespace, tiers)
    for line in engine.summary:
        say(line)
    return engine


def open_device(
    options: ModelOptions, source: Source | None = None, owns_process: bool = True
) -> Opened:
    """`source` is the model's files, if the caller has already found them."""
    source = source or find_model(options)
    families.configure(source)  # A model that is not supported is named before its files are.
    return start_device(source, open_weights(source), options, owns_process)


def start_device(
    source: Source, files: WeightFiles | None, options: ModelOptions, owns_process: bool = True
) -> Opened:
    """Without `files` the weights are random."""
    config = families.configure(source)
    if not options.image_tokens:
        config = dataclasses.replace(config, tower=None)
    if files:
        config = weights.check_files(config, files)
    name, found = choose_drafter(options.drafter, source, config, files)
    if files:
        files.report_unused()
    drafter = found.drafter if found else Ngram() if name == "ngram" else None
    config = dataclasses.replace(config, drafter=drafter)
    divide(config, options.tensor_parallel)  # Refuses before JAX is set up for that many.
    enable_jax_cache()
    verdicts = check_kernels(config, options, files)
    options = claim_memory(config, options, files, verdicts)
    # A capture would swallow what a caller's other threads launch.
    with dispatch.starting(owns_process and _expects_graphs(config, options, files, verdicts)):
        hardware = find_hardware(options.tensor_parallel, verdicts)
    plan = make_plan(config, options, hardware, hardware.free_bytes(), files)
    if not (owns_process and dispatch.is_inline()):
        plan = dataclasses.replace(plan, graph_bytes=0)
    if plan.config.drafter != drafter:  # The plan has left a default one out.
        name, found = "ngram" if plan.config.drafter else "none", None
    _announce(options.model, plan, name, random=files is None)
    try:
        # Tracing leaves millions of objects, and searching them for cycles is slow.
        with interpreter.without_collections():
            opened = _build(plan, source, options, config, files, found)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            f"The {hardware.name} ran out of memory: lower --device_cache_gib or --max_sequences."
        ) from error
    if not opened.invariant:
        say(
            "WARNING: a probe prompt gave different bits whole, split, in a batch or speculated. "
            "On this device answers may depend on the cache and on other requests."
        )
    return opened


def claim_memory(
    config: Config, options: ModelOptions, files: WeightFiles | None, verdicts: Verdicts = ()
) -> ModelOptions:
    """Tells JAX how much of a GPU to take, and gives the options that this assumes."""
    count, utilization = options.tensor_parallel, options.gpu_memory_utilization
    free = unclaimed_gpu_bytes(count, utilization)
    if free is None or (gpu := peek_gpu(count, utilization)) is None:
        if utilization:
            say("--gpu_memory_utilization has no effect: there is no GPU, or JAX has its share.")
        return options
    gpu = dataclasses.replace(gpu, verdicts=verdicts)
    options, share = share_gpu(config, options, gpu, free, files)
    claim_gpu(share)
    if gpu.screen_bytes and share == free:
        say(
            f"{gpu.screen_bytes / GIB:g} GiB of the GPU is left to the screen; "
            "--gpu_memory_utilization=1 takes it too."
        )
    return options


def _expects_graphs(
    config: Config, options: ModelOptions, files: WeightFiles | None, verdicts: Verdicts
) -> bool:
    """Whether the plan will have any, as far as can be told before JAX starts."""
    gpu = peek_gpu(options.tensor_parallel)
    if gpu is None or (free := claimed_gpu_bytes()) is None:
        return False
    gpu = dataclasses.replace(gpu, verdicts=verdicts)
    return make_plan(config, options, gpu, free, files).graph_bytes > 0


def choose_drafter(
    asked: str | None, source: Source, config: Config, files: WeightFiles | None
) -> tuple[str, DrafterSource | None]:
    """Its name, and its weights if it has any. A head that nobody asked for never stops a start."""
    name = asked or (MTP if has_mtp(source, files) else "ngram")
    name = name.lower() if name.lower() in ("none", "ngram", MTP) else name
    if name in ("none", "ngram"):
        return name, None
    try:
        return name, find_drafter(name, source, config, files)
    except StartupError as error:
        if asked:
            raise
        say(f"{error} It is left out.")
        return "ngram", None


def _build(
    plan: RunnerPlan,
    source: Source,
    options: ModelOptions,
    whole: Config,
    files: WeightFiles | None,
    drafter: DrafterSource | None,
) -> Opened:
    tower = plan.tower

    def allocate_state() -> tuple[Any, Any]:
        state = allocate(plan, plan.state)
        return state, allocate(plan, (tower.keys, tower.embeddings)) if tower else None

    if plan.graph_bytes:
        capture.register()
    threads = ThreadPoolExecutor(os.cpu_count(), "compile")
    try:
        await_programs = functools.cache(compile_cache.find_programs(plan, threads))
        # First, while memory is in one piece, unless weights need its room on their way in.
        allocated = None if plan.tight else allocate_state()
        if plan.hardware.shares_host_memory:  # Compiling may need the room of the weights.
            await_programs()
        place = _reserve(plan).place if plan.tight else operator.call
        params, content, own_content = _load_model(plan, whole, files, drafter, place)
        groups, seen = _load_tower(plan, files, place)
        state, buffers = allocated or allocate_state()
        compiled, arithmetic = await_programs()
    finally:
        threads.shutdown(cancel_futures=True)
    encoder = Encoder(tower, groups, buffers, compiled) if tower else None
    provenance = Provenance(source, options, whole, arithmetic, content, own_content, seen)
    runner = Runner(plan, params, state, compiled, encoder, provenance)
    probe = run_probe(runner)
    return Opened(runner, provenance.namespace(probe.bits), probe.invariant)


def _reserve(plan: RunnerPlan) -> Reservation:
    """For all but the embedding and the head, which come first and need the most room to pass."""
    shapes = plan.params.replace(embedding=None, head=None), plan.tower and plan.tower.params
    return Reservation(shapes, jax.devices()[: plan.backend.shards])


def _load_model(
    plan: RunnerPlan,
    whole: Config,
    files: WeightFiles | None,
    drafter: DrafterSource | None,
    place: weights.Place,
) -> tuple[Params, bytes, bytes]:
    """Its weights with the drafter's, and the hash of each."""
    if files:
        params, content = weights.load_params(whole, plan.packing, files, place)
    else:
        params, content = weights.random_params(whole, plan.packing, place), b"random"
    if drafter is None:
        return params, content, b""
    own, own_content = drafter.load(plan.packing)
    own = place(functools.partial(everywhere, own, plan.backend.shards))
    return params.replace(drafter=own), content, own_content


def _load_tower(
    plan: RunnerPlan, files: WeightFiles | None, place: weights.Place
) -> tuple[list[Weights], bytes]:
    """The weights of each of its groups, and their hash."""
    if plan.config.tower is None:
        return [], b""
    groups, packing = list(plan.config.tower.groups()), Packing(plan.dtype)

    def replicate(load: Callable[[], Any]) -> Any:
        return place(lambda: everywhere(load(), plan.backend.shards))

    if files is None:
        return list(weights.random_parts(groups, packing, replicate).values()), b""
    packed, content = weights.load_parts(groups, packing, files.under(""), place=replicate)
    return list(packed.values()), content


def _announce(name: str, plan: RunnerPlan, drafter: str, random: bool) -> None:
    capacity, cpu = plan.capacity, plan.hardware.cpu
    name_of, count = plan.hardware.name, plan.backend.shards
    where = f"the {name_of}" if count == 1 else f"each of {count} {name_of} devices"
    say(
        f"Model: {name}{' (random weights)' if random else ''}, "
        f"{size_of(plan.params) / GIB:.2f} GiB of {describe_weights(plan.params, plan.dtype)} "
        f"on {where}, "
        f"{describe_kernels(plan.config, plan.backend, plan.params)}, "
        f"drafter {drafter}"
    )
    say(
        f"Device cache: {'up to ' if cpu else ''}"
        f"{capacity.pages * capacity.page_bytes / GIB:.2f} GiB"
        f"{' in FP8' if plan.config.fp8_cache else ''}; "
        f"context up to {capacity.max_context} tokens; {capacity.slots} sequences at once"
        + (f"; images up to {capacity.image_tokens} tokens each" if plan.tower else "")
    )
    if plan.shrunk:
        say(f"Defaults shrank to fit {plan.device_bytes / GIB:.1f} GiB: {'; '.join(plan.shrunk)}")
