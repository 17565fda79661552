"""Every program that the runner launches, and how it is lowered."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kapitsa_jax.models import snapshots
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.drafters import draft_head
from kapitsa_jax.models.step import Batch, Params, State, commit, head_of, logits, mixed_step, step
from kapitsa_jax.runner import cycle, graphs, page_table, sampler, sharding
from kapitsa_jax.runner.encoder import IMAGE_INPUT_COLUMNS, EncoderPlan
from kapitsa_jax.runner.kernels import kernel_choices
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.sampler import SamplerState
from pallas_kernels import GRID, collectives
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.jax_internals import embedded_constants_max_bytes
from pallas_kernels.metadata import DecodeMetadata, ForcedMetadata, Metadata, PrefillMetadata
from pallas_kernels.sampling_settings import Field

# A step's inputs travel as one int32 array. Prefill has a row a chunk: its tokens, then these.
SLOT, POSITION, LENGTH, FIRST, SAVE_SLOT, LOGITS_ROW = range(GRID, GRID + 6)
PREFILL_COLUMNS = LOGITS_ROW + 1
# Decode has a row a sequence: slot (negative if dead), position, token (negative: the last
# sampled), and what is added to its rotary position.
DECODE_COLUMNS = 4
# A step of forced tokens has a row a token: those four, the token that follows, the number of
# likeliest tokens to report, and the length of the run that starts at this row, or 0.
FORCE_COLUMNS = 7

STATIC = {"config", "backend", "spans", "length", "lean"}  # The arguments that are no arrays.

# Takes a program's key (a name, or a name and its sizes), its lowering and its compiler options.
type Start = Callable[[Any, Any, dict[str, Any]], None]


def prefill(
    config: Config,
    backend: Backend,
    spans: int,
    params: Params,
    state: State,
    inputs: jax.Array,
    pages: jax.Array,
    embeddings: jax.Array | None = None,
    image_inputs: jax.Array | None = None,
) -> tuple[State, jax.Array, jax.Array]:
    """Gives the state, the hidden rows that LOGITS_ROW names, and all hidden rows."""
    batch = _prefill_batch(backend, params, inputs, pages, embeddings, image_inputs)
    state, out = step(config, params, state, batch)
    return state, out.hidden[jnp.resize(inputs[:, LOGITS_ROW], (spans,))], out.hidden


def _prefill_batch(
    backend: Backend,
    params: Params,
    inputs: jax.Array,
    pages: jax.Array,
    embeddings: jax.Array | None,
    image_inputs: jax.Array | None,
) -> Batch:
    meta = PrefillMetadata(
        live=GRID * jnp.sum(inputs[:, LENGTH] > 0, keepdims=True, dtype=jnp.int32),
        backend=backend,
        slot=inputs[:, SLOT],
        position=inputs[:, POSITION],
        pages=pages,
        length=inputs[:, LENGTH],
        first=inputs[:, FIRST],
        save_slot=inputs[:, SAVE_SLOT],
    )
    batch = Batch(inputs[:, :GRID].reshape(-1), meta)
    if embeddings is not None and image_inputs is not None:
        text = collectives.embed(params.embedding, batch.tokens, backend)
        seen = lax.bitcast_convert_type(take(embeddings, image_inputs[:, 0]), text.dtype)
        either = jnp.where(image_inputs[:, :1] < 0, text, seen)
        batch = batch.replace(rotary=image_inputs[:, 1:], embeddings=either)
    return batch


def decode(
    config: Config,
    backend: Backend,
    params: Params,
    state: State,
    last: jax.Array,
    inputs: jax.Array,
    pages: jax.Array,
) -> tuple[State, jax.Array]:
    state, out = step(config, params, state, _decode_batch(backend, last, inputs, pages))
    return state, out.hidden


def _decode_batch(backend: Backend, last: jax.Array, inputs: jax.Array, pages: jax.Array) -> Batch:
    slot, position, token, shift = jnp.unstack(inputs, axis=1)
    live = jnp.sum(slot >= 0, keepdims=True, dtype=jnp.int32)
    meta = DecodeMetadata(
        live=live, backend=backend, slot=jnp.maximum(slot, 0), position=position, pages=pages
    )
    return Batch(jnp.where(token < 0, last[slot], token), meta, position + shift)


def mixed(
    config: Config,
    backend: Backend,
    params: Params,
    state: State,
    last: jax.Array,
    rows: jax.Array,
    inputs: jax.Array,
    pages: jax.Array,
    embeddings: jax.Array | None = None,
    image_inputs: jax.Array | None = None,
) -> tuple[State, jax.Array, jax.Array]:
    """`prefill`, and `decode` of `rows`, whose hidden rows follow the spans' to the sampler."""
    prompt = _prefill_batch(backend, params, inputs, pages, embeddings, image_inputs)
    batches = prompt, _decode_batch(backend, last, rows, pages)
    state, (prefilled, decoded) = mixed_step(config, params, state, *batches)
    ends = prefilled.hidden[jnp.resize(inputs[:, LOGITS_ROW], (len(rows),))]
    row = jnp.arange(len(rows)) - jnp.sum(inputs[:, FIRST])
    return state, jnp.where(row[:, None] < 0, ends, take(decoded.hidden, row)), prefilled.hidden


def force(
    config: Config,
    backend: Backend,
    params: Params,
    state: State,
    inputs: jax.Array,
    pages: jax.Array,
) -> tuple[State, jax.Array]:
    """Verifies runs of given tokens and commits them all. Gives what `sampler.score` does."""
    slot, position, token, shift, following, top_logprobs, count = jnp.unstack(inputs, axis=1)
    meta = ForcedMetadata(
        live=jnp.sum(slot >= 0, keepdims=True, dtype=jnp.int32),
        backend=backend,
        slot=jnp.maximum(slot, 0),
        position=position,
        pages=pages,
        count=count,
    )
    state, out = step(config, params, state, Batch(token, meta, position + shift))
    # In a cycle these are two programs, so nothing may be fused across.
    fixed, out = lax.optimization_barrier((state.fixed, out))
    state = commit(config, params, state.replace(fixed=fixed), out.pending, meta)
    found = logits(config, head_of(params), out.hidden, meta)
    return state, sampler.score(found, following, top_logprobs, meta)


def sample(
    config: Config,
    backend: Backend,
    lean: bool,
    head: jax.Array,
    sampler_state: SamplerState,
    hidden: jax.Array,
    settings: jax.Array,
    mask: jax.Array,
) -> tuple[SamplerState, jax.Array]:
    """Rows after the last one with a POSITION above 0 are dead."""
    number = jnp.arange(1, len(settings) + 1, dtype=jnp.int32)
    meta = Metadata(
        jnp.where(settings[:, Field.POSITION] > 0, number, 0).max(keepdims=True), backend
    )
    found = logits(config, head, hidden, meta)
    return sampler.sample(found, sampler_state, settings, mask, meta, lean)


def save(
    config: Config, backend: Backend, state: State, row: jax.Array, snapshot: jax.Array
) -> State:
    return snapshots.save(config, backend, state, row, snapshot)


def restore(config: Config, state: State, row: jax.Array, snapshot: jax.Array) -> State:
    return snapshots.restore(config, state, row, snapshot)


# The steps that may be replayed from a CUDA graph, by the names in their keys.
_STEPS: dict[str, Callable[..., Any]] = {
    step.__name__: step
    for step in (
        *(prefill, decode, mixed, sample, save, restore),
        *(cycle.draft, cycle.verify, cycle.accept),
    )
}
SAMPLERS = ("sample", "accept")  # Their keys end in their rows, and whether they are lean.
_DONATED = {"state", "sampler_state"}  # To a step that takes them.


def name_of(key: Any) -> str:
    return key[0] if isinstance(key, tuple) else key


def is_replayed(plan: RunnerPlan, key: Any) -> bool:
    """Of two variants of a sampler only the lean one is: the other may outgrow the workspace."""
    lean = sampler.variants(plan.config.vocab_size, plan.backend)[0]
    if name_of(key) in SAMPLERS and key[2] != lean:
        return False
    return plan.graph_bytes > 0 and name_of(key) in _STEPS


def argument_names(key: Any) -> list[str]:
    """Of a step's arrays."""
    return [
        name for name in inspect.signature(_STEPS[name_of(key)]).parameters if name not in STATIC
    ]


def donated_arguments(key: Any) -> list[int]:
    return [index for index, name in enumerate(argument_names(key)) if name in _DONATED]


def adjust(state: SamplerState, slot: jax.Array, counts: jax.Array, bias: jax.Array) -> Any:
    return state.replace(
        counts=state.counts.at[slot].set(counts), bias=state.bias.at[slot].set(bias)
    )


def take(rows: jax.Array, index: jax.Array) -> jax.Array:
    return rows.at[index].get(mode="clip")


def gather(pool: jax.Array, staged: jax.Array, pages: jax.Array) -> jax.Array:
    """Fills `staged`, but for the places whose page is past the pool's end."""
    return jnp.where((pages < len(pool))[:, None, None, None], take(pool, pages), staged)


def place(pool: jax.Array, staged: jax.Array, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also gives a scalar, which is ready once `staged` has been read."""
    return pool.at[pages].set(staged, mode="drop", unique_indices=True), pages[0] + 1


def ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def staging_shape(plan: RunnerPlan) -> jax.ShapeDtypeStruct:
    pool = plan.state.pool
    return jax.ShapeDtypeStruct((plan.capacity.transfer_pages, *pool.shape[1:]), pool.dtype)


def mask_shape(plan: RunnerPlan, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, -(-plan.config.vocab_size // 32)), jnp.uint32)


def image_input_shapes(tower: EncoderPlan | None, rows: int) -> tuple[Any, ...]:
    """The last arguments of `prefill`."""
    return (tower.embeddings, ints(rows, IMAGE_INPUT_COLUMNS)) if tower else ()


def compiler_options(plan: RunnerPlan) -> dict[str, Any]:
    if not plan.hardware.cuda:
        return {}
    options: dict[str, Any] = {
        # An algorithm chosen by timing could differ at the next start, and cost the saved cache.
        "xla_gpu_autotune_level": 0,
        # It counts each view of the pool as a copy, and then tries to save memory that is not used.
        "xla_disable_hlo_passes": "rematerialization",
    }
    chosen = kernel_choices(plan.config, plan.backend).values()
    if plan.backend.gpu_kernels and Kernels.XLA in chosen:
        options["xla_gpu_enable_triton_gemm"] = False  # Untuned, its tiles are far too small.
    return options


def lower_programs(plan: RunnerPlan, start: Start) -> None:
    """Those that every engine has from its start."""
    config, backend, capacity = plan.config, plan.backend, plan.capacity
    params, state, table = plan.params, plan.state, ints(*plan.table_shape)
    sampler_state = jax.eval_shape(lambda: sampler.initial_state(plan.slots, config.vocab_size))
    add = functools.partial(_add, plan, start)

    def hidden(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, config.width), plan.dtype)

    for rows in plan.prefill_rows:
        shapes: tuple[Any, ...] = (params, state, ints(rows // GRID, PREFILL_COLUMNS), table)
        shapes += image_input_shapes(plan.tower, rows)
        add(("prefill", rows), prefill, config, backend, plan.decode_rows[0], *shapes)
        if rows in plan.mixed_rows:
            riders = (sampler_state.last, ints(plan.decode_rows[-1], DECODE_COLUMNS))
            shapes = (params, state, *riders, *shapes[2:])
            add(("mixed", rows), mixed, config, backend, *shapes)
        add(("take", rows), take, hidden(rows), ints(plan.decode_rows[-1]))
    for rows in plan.decode_rows:
        inputs = (sampler_state.last, ints(rows, DECODE_COLUMNS), table)
        add(("decode", rows), decode, config, backend, params, state, *inputs)
        given = (head_of(params), sampler_state, hidden(rows), ints(rows, len(Field)))
        for lean in sampler.variants(config.vocab_size, backend):
            arguments = (config, backend, lean, *given, mask_shape(plan, rows))
            add(("sample", rows, lean), sample, *arguments)
        if plan.graph_bytes:
            add(("copy", rows), lambda rows: jnp.copy(rows), hidden(rows))
    bias = jax.ShapeDtypeStruct(sampler_state.bias.shape[1:], jnp.float32)
    add("adjust", adjust, sampler_state, ints(), ints(*bias.shape), bias, donate="state")
    add("patch", page_table.patch, table, ints(page_table.PATCH_ENTRIES, 3), donate="table")
    if capacity.snapshot_pages:
        moving = (state, ints(), ints(capacity.snapshot_pages))
        add("save", save, config, backend, *moving)
        add("restore", restore, config, *moving)
    if config.drafter:
        _add_cycle(plan, sampler_state, add)
    if plan.tower:
        for name, (function, arguments, donated) in plan.tower.programs().items():
            add(name, function, *arguments, donate=donated, **plan.tower.compiler_options)
    staging, moved = staging_shape(plan), ints(capacity.transfer_pages)
    add("gather", gather, state.pool, staging, moved, donate="staged")
    add("place", place, state.pool, staging, moved, donate="pool")
    add("blank", lambda: lax.empty(staging.shape, staging.dtype))


def lower_force(plan: RunnerPlan, start: Start) -> None:
    """Few processes score as generated, so this one is compiled on first use."""
    inputs = (ints(plan.capacity.forced_rows, FORCE_COLUMNS), ints(*plan.table_shape))
    arguments = (plan.config, plan.backend, plan.params, plan.state, *inputs)
    _add(plan, start, "force", force, *arguments, donate="state")


def _add(
    plan: RunnerPlan,
    start: Start,
    key: Any,
    function: Callable[..., Any],
    *arguments: Any,
    donate: str = "",
    **options: Any,
) -> Any:
    """Lowers one program, and gives the shapes of its result."""
    backend, names = plan.backend, set(inspect.signature(function).parameters)
    static = STATIC & names
    is_step = name_of(key) in _STEPS
    assert not (is_step and donate)
    donated = _DONATED & names if is_step else set(donate.split())
    replayed = is_replayed(plan, key)
    # JAX 0.12 would pass large constants as hidden arguments. A program's text would then not name
    # it in the compile cache, and its CUDA graph would read them after they were freed.
    with warnings.catch_warnings(), embedded_constants_max_bytes(sys.maxsize):
        warnings.filterwarnings("error", "Some donated buffers")
        if replayed:
            bound = functools.partial(function, *arguments[: len(static)])
            given = arguments[len(static) :]
            lowered = graphs.lower(bound, given, donated_arguments(key), plan.graph_bytes)
            result = lowered.out_info
        elif backend.shards == 1:
            jitted = jax.jit(function, static_argnames=static, donate_argnames=donated)
            lowered = jitted.lower(*arguments)
            result = lowered.out_info
        else:
            how = (static, donated, key in ("gather", "place", "blank"))
            lowered, result = sharding.lower(backend.shards, function, arguments, *how)
    options |= compiler_options(plan)
    if replayed or (function in (prefill, mixed) and backend.gpu_kernels):
        # XLA's own graphs cannot be captured, and launches keep ahead of a prefill without them.
        options["xla_gpu_enable_command_buffer"] = ""
    start(key, lowered, options)
    return result


def _add_cycle(plan: RunnerPlan, sampler_state: SamplerState, add: Callable[..., Any]) -> None:
    model, params, state = (plan.config, plan.backend), plan.params, plan.state
    table, history = ints(*plan.table_shape), ints(state.draft.history.shape[1])
    add(
        "set_history",
        cycle.set_history,
        state.draft,
        sampler_state.last,
        ints(),
        history,
        ints(),
        donate="state",
    )
    if plan.head_copy:
        add("copy_head", draft_head.compress, plan.backend, head_of(params))
    held = (cycle.for_drafting(params, plan.head_copy), state.pool, state.draft)
    if plan.config.feature_planes:
        stretch = (ints(), ints(), table)
        add("ingest", cycle.ingest, *model, plan.ingest_rows, *held, *stretch, donate="state")
    for size in plan.cycle_sequences:
        add(("draft", size), cycle.draft, *model, *held, ints(size), table)
    add("read_drafts", cycle.read_drafts, state.draft)
    accepting = cycle.for_accepting(plan.config, params)
    for rows in plan.cycle_rows:
        inputs = (ints(rows, cycle.COLUMNS), table)
        _, outputs = add(("verify", rows), cycle.verify, *model, params, state, *inputs)
        given = (accepting, state, sampler_state, outputs, *inputs, ints(rows, len(Field)))
        for lean in sampler.variants(plan.config.vocab_size, plan.backend):
            arguments = (*model, lean, *given, mask_shape(plan, rows))
            add(("accept", rows, lean), cycle.accept, *arguments)
