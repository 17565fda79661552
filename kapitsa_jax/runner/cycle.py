"""The programs of a speculative cycle: draft, verify, accept.

How many drafts were accepted is known on the device only, so a slot's position and tokens are
kept there, and the next cycle is launched before this one is read.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from kapitsa_jax.models import features
from kapitsa_jax.models.config import Config, Recurrent
from kapitsa_jax.models.drafters.drafter import Drafter, DraftInputs, Target
from kapitsa_jax.models.drafters.mtp import HEAD_COPY
from kapitsa_jax.models.step import Batch, Outputs, Params, State, commit, head_of, logits, step
from kapitsa_jax.runner import sampler
from kapitsa_jax.runner.sampler import SamplerState
from pallas_kernels.backend import Backend
from pallas_kernels.metadata import MAX_RUN, VerifyMetadata
from pallas_kernels.sampling_settings import Field

# A cycle's inputs have a row a token: slot (negative if dead), place in its run, the run's length,
# and what is added to its rotary position.
COLUMNS = 4


class DraftState(struct.PyTreeNode):
    ring: Any
    # int32[slots, context and room for drafts]: the tokens up to `position`, then the drafts.
    history: jax.Array
    position: jax.Array  # int32[slots]: of the last sampled token, which the next cycle feeds.


def draft_shapes(
    drafter: Drafter, backend: Backend, dtype: jnp.dtype, slots: int, context: int
) -> DraftState:
    history: Any = jax.ShapeDtypeStruct((slots, context + MAX_RUN), jnp.int32)
    position: Any = jax.ShapeDtypeStruct((slots,), jnp.int32)
    return DraftState(drafter.ring(slots, backend.storage(dtype)), history, position)


def for_drafting(params: Params, head_copy: Any) -> Params:
    """Drops what drafting does not read, since each argument adds to the time of a launch."""
    own = params.drafter if head_copy is None else {**params.drafter, HEAD_COPY: head_copy}
    return params.replace(norms=(), mixers=(), drafter=own)


def for_accepting(config: Config, params: Params) -> Params:
    each = zip(config.layers, params.mixers, strict=True)
    mixers = tuple(own if isinstance(layer.mixer, Recurrent) else None for layer, own in each)
    return params.replace(norms=(), mixers=mixers, drafter=None)


def set_history(
    state: DraftState, last: jax.Array, slot: jax.Array, tokens: jax.Array, end: jax.Array
) -> DraftState:
    """Sets a slot's history to the first `end` of `tokens`, and then its last sampled token."""
    history = state.history.at[slot].set(tokens.at[end].set(last[slot]))
    return state.replace(history=history, position=state.position.at[slot].set(end))


def ingest(
    config: Config,
    backend: Backend,
    length: int,
    params: Params,
    pool: jax.Array,
    state: DraftState,
    slot: jax.Array,
    end: jax.Array,
    pages: jax.Array,
) -> DraftState:
    """Builds `length` positions of one slot's ring from the features in its pages."""
    assert config.drafter
    stretch = _draft_inputs(
        config, backend, length, params, pool, state, slot[None], end[None], pages
    )
    ring = config.drafter.ingest(params.drafter, _target(params), state.ring, stretch)
    return state.replace(ring=ring)


def draft(
    config: Config,
    backend: Backend,
    params: Params,
    pool: jax.Array,
    state: DraftState,
    slot: jax.Array,
    pages: jax.Array,
) -> DraftState:
    """Writes drafts into the history of each slot that is not negative."""
    assert config.drafter
    end = jnp.where(slot >= 0, state.position[slot], 0)
    recent = _draft_inputs(config, backend, MAX_RUN, params, pool, state, slot, end, pages)
    ring, drafts = config.drafter.draft(params.drafter, _target(params), state.ring, recent)
    rows = jnp.where(slot >= 0, slot, len(state.history))[:, None]
    ahead = state.history.at[rows, end[:, None] + 1 + jnp.arange(config.drafter.max_drafts)]
    drafts = jnp.clip(drafts, 0, config.vocab_size - 1)
    return state.replace(ring=ring, history=ahead.set(drafts, mode="drop"))


def read_drafts(state: DraftState) -> jax.Array:
    """int32[slots, most drafts]: what `draft` last wrote for each slot."""
    ahead = state.position[:, None] + jnp.arange(1, MAX_RUN)
    return jnp.take_along_axis(state.history, ahead, axis=1, mode="clip")


def verify(
    config: Config,
    backend: Backend,
    params: Params,
    state: State,
    inputs: jax.Array,
    pages: jax.Array,
) -> tuple[State, Outputs]:
    meta = _runs(backend, state.draft, inputs, pages)
    tokens = jnp.where(inputs[:, 0] >= 0, state.draft.history[meta.slot, meta.position], 0)
    return step(config, params, state, Batch(tokens, meta, meta.position + inputs[:, 3]))


def accept(
    config: Config,
    backend: Backend,
    lean: bool,
    params: Params,
    state: State,
    sampler_state: SamplerState,
    outputs: Outputs,
    inputs: jax.Array,
    pages: jax.Array,
    settings: jax.Array,
    mask: jax.Array,
) -> tuple[State, SamplerState, jax.Array]:
    """Samples every row, and accepts a token if each draft before it was what was sampled there.

    A row whose settings have no POSITION is rejected, since its mask is not known. Gives what
    `sampler.sample` does, with negative ids in the rows that were rejected.
    """
    held, (slot, place, *_) = state.draft, jnp.unstack(inputs, axis=1)
    meta, row, ages = (
        _runs(backend, held, inputs, pages),
        jnp.arange(len(slot)),
        jnp.arange(MAX_RUN),
    )
    fed = held.history[meta.slot[:, None], meta.position[:, None] - ages]
    unknown = settings[:, Field.POSITION] == 0
    settings = settings.at[:, Field.POSITION].set(meta.position + 1)
    found = logits(config, head_of(params), outputs.hidden, meta)
    drafted = jnp.where(ages < place[:, None], fed, config.vocab_size)
    out = sampler.select_tokens(found, sampler_state, settings, mask, meta, lean, drafted)
    sampled = out[:, 0, 0]

    wrong = (place > 0) & (unknown | (fed[:, 0] != jnp.roll(sampled, 1)))
    accepted = (slot >= 0) & (lax.cummax(jnp.where(wrong, row, -1)) < row - place)
    count = jnp.zeros_like(place).at[row - place].add(accepted)
    last = accepted & (place + 1 == count[row - place])
    accepted_slot, last_slot = (
        jnp.where(rows, slot, len(held.position)) for rows in (accepted, last)
    )
    held = held.replace(
        history=held.history.at[accepted_slot, meta.position + 1].set(sampled, mode="drop"),
        position=held.position.at[last_slot].set(meta.position + 1, mode="drop"),
    )
    sampler_state = sampler.record(sampler_state, sampled, accepted_slot, last_slot)
    state = commit(config, params, state, outputs.pending, meta.replace(count=count))
    return state.replace(draft=held), sampler_state, jnp.where(accepted[:, None, None], out, -1)


def _runs(
    backend: Backend, state: DraftState, inputs: jax.Array, pages: jax.Array
) -> VerifyMetadata:
    slot, place, length, _ = jnp.unstack(inputs, axis=1)
    return VerifyMetadata(
        live=jnp.sum(slot >= 0, keepdims=True, dtype=jnp.int32),
        backend=backend,
        slot=jnp.maximum(slot, 0),
        position=jnp.where(slot >= 0, state.position[slot] + place, 0),
        pages=pages,
        count=jnp.where(place == 0, length, 0),
    )


def _draft_inputs(
    config: Config,
    backend: Backend,
    length: int,
    params: Params,
    pool: jax.Array,
    state: DraftState,
    slot: jax.Array,
    end: jax.Array,
    pages: jax.Array,
) -> DraftInputs:
    live, slot = jnp.sum(slot >= 0, keepdims=True, dtype=jnp.int32), jnp.maximum(slot, 0)
    found = None
    if config.feature_planes:
        positions = end[:, None] + jnp.arange(-length, 0)
        found = features.read(config, pool, pages[slot], positions, params.embedding.dtype)
    return DraftInputs(live, slot, end, found, state.history, backend)


def _target(params: Params) -> Target:
    return Target(params.embedding, head_of(params))
