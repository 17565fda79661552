"""Decides an engine's arithmetic and sizes, from shapes alone."""

import dataclasses

import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.costs import Costs
from kapitsa_jax.interface.device import Capacity
from kapitsa_jax.interface.options import KV_CACHE_DTYPES, QUANTIZATIONS, ModelOptions
from kapitsa_jax.models import costs, logs, shards, snapshots
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.drafters.dflash import DFlash
from kapitsa_jax.models.drafters.loading import DrafterSource
from kapitsa_jax.models.drafters.mtp import ROOT, Mtp
from kapitsa_jax.models.loading.packing import Packing
from kapitsa_jax.models.loading.weight_files import WeightFiles
from kapitsa_jax.models.loading.weights import param_shapes
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.step import Params, State, head_of, shares_weights, state_shapes
from kapitsa_jax.runner import memory
from kapitsa_jax.runner.activations import with_activations
from kapitsa_jax.runner.advice import advise
from kapitsa_jax.runner.cycle import draft_shapes
from kapitsa_jax.runner.encoder import EncoderPlan
from kapitsa_jax.runner.hardware import Hardware
from kapitsa_jax.runner.kernels import choose_backend, refuse_fallback
from kapitsa_jax.runner.memory import GIB, PROBE_PAGES, PROBE_SLOTS, STEP_SPANS, cycle_sizes
from pallas_kernels import GRID
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.matmul_narrow import NARROW_ROWS
from pallas_kernels.metadata import MAX_RUN
from pallas_kernels.tiled import Tiled

# Fewer rows choose too few experts for a mixed step to save much, and may be drafting.
_LEAST_MIXED_ROWS = 17
_LEAST_MIXED_TOKENS = 1024  # A smaller program would read the same experts, and save little.
# Of prefill. The next size's tiles would leave many cores idle on so few rows.
_HOPPER_ROWS = (NARROW_ROWS, 768, 1536)


@dataclasses.dataclass(frozen=True)
class RunnerPlan:
    config: Config
    hardware: Hardware
    backend: Backend
    dtype: jnp.dtype
    params: Params  # Shapes only.
    capacity: Capacity
    # A step is padded to the next of these numbers of rows.
    prefill_rows: tuple[int, ...]
    decode_rows: tuple[int, ...]
    device_bytes: int  # Weights, state and working room together.
    tower: EncoderPlan | None
    quantization: str | None = None
    shrunk: tuple[str, ...] = ()  # In words, the defaults that gave way to the context.
    graph_bytes: int = 0  # The workspace of steps that are replayed from CUDA graphs; 0 if none is.
    head_copy: Tiled | None = None  # The shapes of the cheaper head that drafts read.

    @property
    def tight(self) -> bool:
        """Whether the weights must be loaded side by side, and before the state exists."""
        return bool(self.shrunk)

    @property
    def packing(self) -> Packing:
        return Packing(self.dtype, self.backend, self.quantization)

    @property
    def mixed_rows(self) -> tuple[int, ...]:
        """A mixed step's spans are padded to the next of these, and its rows to the most."""
        if not self.capacity.least_mixed_rows:
            return ()
        least = min(_LEAST_MIXED_TOKENS, self.prefill_rows[-1])
        return tuple(rows for rows in self.prefill_rows[-2:] if rows >= least)

    @property
    def cycle_sequences(self) -> tuple[int, ...]:
        """Drafting is padded to the next of these."""
        return cycle_sizes(self.config, self.backend)[0]

    @property
    def cycle_rows(self) -> tuple[int, ...]:
        """And verifying to the next of these."""
        rows = cycle_sizes(self.config, self.backend)[1]
        return tuple(size for size in rows if size <= self.capacity.cycle_rows)

    @property
    def ingest_rows(self) -> int:
        """Positions of a drafter's ring that one launch builds."""
        return 256 if self.hardware.cpu else 1024

    @property
    def slots(self) -> int:
        return max(self.capacity.slots, PROBE_SLOTS)

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.slots, max(-(-self.capacity.max_context // GRID), PROBE_PAGES)

    @property
    def state(self) -> State:
        """Shapes. The rows after the slots take checkpoints on their way to the pool."""
        rows = self.slots + self.capacity.step_checkpoints
        state = state_shapes(self.config, self.backend, self.dtype, self.capacity.pages, rows)
        state = logs.with_logs(self.config, self.backend, state)
        if drafter := self.config.drafter:
            context = self.table_shape[1] * GRID
            draft = draft_shapes(drafter, self.backend, self.dtype, self.slots, context)
            return state.replace(draft=draft)
        return state

    @property
    def costs(self) -> Costs:
        used = costs.used_bytes(self.config, self.params)
        return Costs(
            weight_bytes=used + size_of(head_of(self.params)),
            kv_bytes_per_token=snapshots.page_bytes(self.state) // GRID,
            state_bytes=snapshots.snapshot_bytes(self.config, self.state),
            flops_per_token=costs.flops_per_token(self.config, self.params),
            unchosen_bytes=size_of(self.params.mixers) - used,
            chosen_share=costs.chosen_share(self.config),
        )


def make_plan(
    config: Config,
    options: ModelOptions,
    hardware: Hardware,
    free_bytes: int,
    files: WeightFiles | None = None,
) -> RunnerPlan:
    """Sizes and shapes are one device's, but a page of `Capacity` is that of all together.

    `files` have been checked, and say which weights are quantised.
    """

    def context(config: Config, options: ModelOptions, files: WeightFiles | None) -> int:
        free = free_bytes + (hardware.screen_bytes if options.gpu_memory_utilization else 0)
        return _plan(config, options, hardware, free, files).capacity.max_context

    try:
        return _plan(config, options, hardware, free_bytes, files)
    except memory.TooLittleMemoryError as error:
        advice = advise(context, config, options, hardware, files)
        raise StartupError(f"{error} {advice}") from error


def _plan(
    config: Config,
    options: ModelOptions,
    hardware: Hardware,
    free_bytes: int,
    files: WeightFiles | None,
) -> RunnerPlan:
    dtype = choose_dtype(options, hardware)
    whole, config = config, shards.divide(config, options.tensor_parallel)
    config = dataclasses.replace(config, fp8_cache=wants_fp8_cache(options))
    backend = choose_backend(config, dtype, options.kernels, hardware)
    if options.drafter is None and not backend.gpu_kernels:
        # In XLA each draft costs a step's arithmetic.
        config = dataclasses.replace(config, drafter=None)
    packing = Packing(dtype, backend, _quantization(options, files))
    params = _param_shapes(dataclasses.replace(whole, drafter=config.drafter), packing, files)
    if options.kernels == Kernels.MOSAIC:
        refuse_fallback(params, backend)
    dynamic = bool(files and files.settings.dynamic_activations)
    backend = with_activations(backend, options.activations, params, dynamic)
    packing = dataclasses.replace(packing, backend=backend)
    usual = memory.usual_budget(config, params, packing, hardware, options, free_bytes)
    budget, context = memory.fit(usual)
    config, sizes, tower = budget.config, budget.sizes, budget.tower
    capacity = Capacity(
        pages=budget.pages,
        page_bytes=budget.page_bytes * config.shards,
        snapshot_pages=budget.snapshot_pages,
        slots=sizes.max_sequences,
        max_context=context,
        vocab_size=config.vocab_size,
        step_tokens=sizes.step_tokens,
        step_spans=STEP_SPANS,
        step_checkpoints=sizes.step_checkpoints,
        transfer_pages=budget.transfer_pages,
        shares_host_memory=hardware.shares_host_memory,
        on_cpu=hardware.cpu,
        lookahead=1 if hardware.cpu else 3,
        least_mixed_rows=_least_mixed_rows(config, budget.params, backend, sizes.max_sequences),
        most_drafts=config.drafter.max_drafts if config.drafter else 0,
        cycle_sequences=max(cycle_sizes(config, backend)[0], default=0),
        cycle_rows=budget.cycle_rows,
        forced_rows=sizes.verified_rows,
        forced_run=MAX_RUN,
        image_tokens=tower.most_tokens if tower else 0,
        embedding_rows=tower.embedding_rows if tower else 0,
        resized_tokens=options.image_tokens if tower else 0,
    )
    # Dead rows cost little in any back end, so a few sizes are enough.
    prefill_rows = _ladder(256, sizes.step_tokens)
    if backend.hopper:
        between = (rows for rows in _HOPPER_ROWS if rows < prefill_rows[-1])
        prefill_rows = tuple(sorted({*prefill_rows, *between}))
    fewest = STEP_SPANS if backend.gpu_kernels else max(STEP_SPANS, 2 * backend.decode_tile)
    decode_rows = _decode_ladder(fewest, capacity.slots)
    return RunnerPlan(
        config,
        hardware,
        backend,
        dtype,
        budget.params,
        capacity,
        prefill_rows,
        decode_rows,
        budget.peak_bytes(budget.pages),
        tower,
        packing.quantization,
        memory.describe_cuts(usual, budget),
        budget.graph_bytes,
        budget.head_copy,
    )


def share_gpu(
    config: Config,
    options: ModelOptions,
    gpu: Hardware,
    free_bytes: int,
    files: WeightFiles | None = None,
) -> tuple[ModelOptions, int]:
    """GPU memory to reserve before JAX starts, and the options that this assumes."""
    plan = make_plan(config, options, gpu, free_bytes, files)
    if not plan.tight:  # Or else it would count as given, and could not shrink to what JAX gets.
        options = dataclasses.replace(options, max_sequences=plan.capacity.slots)
    if gpu.integrated:  # The rest of the machine lives in the same memory.
        gib = plan.capacity.pages * plan.capacity.page_bytes / plan.config.shards / GIB
        options = dataclasses.replace(options, device_cache_gib=gib)
    wanted = free_bytes if options.device_cache_gib is None else plan.device_bytes + GIB
    return options, min(wanted, free_bytes)


def wants_fp8_cache(options: ModelOptions) -> bool:
    if (asked := options.kv_cache_dtype or "auto") not in KV_CACHE_DTYPES:
        raise StartupError(f"--kv_cache_dtype must be one of {', '.join(KV_CACHE_DTYPES)}.")
    return asked != "auto"


def choose_dtype(options: ModelOptions, hardware: Hardware) -> jnp.dtype:
    return jnp.dtype(options.dtype or ("float32" if hardware.cpu else "bfloat16"))


def plain_shapes(
    config: Config, options: ModelOptions, hardware: Hardware, files: WeightFiles | None
) -> Params:
    """One device's weights before they are laid out for any kernel."""
    backend = Backend(shards=options.tensor_parallel)
    packing = Packing(choose_dtype(options, hardware), backend, _quantization(options, files))
    return _param_shapes(config, packing, files)


def _quantization(options: ModelOptions, files: WeightFiles | None) -> str | None:
    if (asked := options.quantization) is None:
        return None
    if asked not in QUANTIZATIONS:
        raise StartupError(f"--quantization must be one of {', '.join(QUANTIZATIONS)}.")
    if files and files.quantised:
        if asked == files.settings.method:
            return None
        raise StartupError(f"{options.model} is already quantised; leave --quantization out.")
    if files and asked != "fp8":
        raise StartupError(
            f"--quantization={asked} is for timing presets: without calibration, 4 bits cost too "
            "much accuracy. Use fp8, or a checkpoint that was published in 4 bits."
        )
    return asked


def _param_shapes(config: Config, packing: Packing, files: WeightFiles | None) -> Params:
    params, drafter = param_shapes(config, packing, files), config.drafter
    if not isinstance(drafter, DFlash | Mtp):
        return params
    own = files.under(ROOT) if files and isinstance(drafter, Mtp) else None
    return params.replace(drafter=DrafterSource(drafter, own).shapes(packing))


def _least_mixed_rows(config: Config, params: Params, backend: Backend, slots: int) -> int:
    """Only experts pay for it: sharing a dense matmul saves about what moving its rows costs."""
    pays = slots > _LEAST_MIXED_ROWS and shares_weights(config, params, backend)
    return _LEAST_MIXED_ROWS if pays else 0


def _decode_ladder(fewest: int, slots: int) -> tuple[int, ...]:
    """More slots only add sizes, so that they slow no smaller batch."""
    rows = -(-slots // fewest) * fewest
    larger = (min(rows, NARROW_ROWS), *range(2 * NARROW_ROWS, rows + NARROW_ROWS, NARROW_ROWS))
    usual = _ladder(fewest, min(slots, memory.GPU_SLOTS))
    return usual + tuple(size for size in larger if size > usual[-1])


def _ladder(smallest: int, largest: int) -> tuple[int, ...]:
    """Multiples of `smallest`, each at most four times the one before, that reach `largest`."""
    top = -(-largest // smallest) * smallest
    sizes = [smallest]
    while sizes[-1] < top:
        sizes.append(min(4 * sizes[-1], top))
    return tuple(sizes)
