"""The model as a pure function over explicit state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from kapitsa_jax.models import features
from kapitsa_jax.models.config import Block, Config, Context, Recurrent
from pallas_kernels import GRID, collectives, norm, rotary
from pallas_kernels.work import Chunks, Form, Rows, Runs, Tentative, Work, token_positions


class Params(struct.PyTreeNode):
    embedding: jax.Array  # [vocabulary rounded up to whole tiles, width]
    head: jax.Array | None  # Likewise; None if it is the embedding.
    norms: tuple[jax.Array, ...]  # f32[width] before each block, and before the head.
    blocks: tuple[Any, ...]
    drafter: Any = None


class State(struct.PyTreeNode):
    pool: jax.Array  # [pages, planes, GRID, head_size]: what grows with each token.
    fixed: tuple[Any, ...]  # For each block, what is valid at one position only: [rows, ...].
    draft: Any = None  # The drafter's rings, which the pool's features rebuild, and its tokens.


class Batch(struct.PyTreeNode):
    tokens: jax.Array  # int32[rows]
    work: Rows | Chunks
    # Rotary positions, if not those of `work`: int32[rows], or [rows, 3] for the tower's axes.
    rotary: jax.Array | None = None
    embeddings: jax.Array | None = None  # [rows, width], in place of the tokens' own.


class Outputs(struct.PyTreeNode):
    hidden: jax.Array  # [rows, width], for `logits`.
    tapped: tuple[jax.Array, ...]  # [rows, width]: the residual stream at each tap.
    pending: tuple[Any, ...]  # For each block, what `commit` needs after a step of `Runs`.


def state_shapes(config: Config, form: Form, dtype: jnp.dtype, pages: int, rows: int) -> State:
    shape = (pages, config.planes, GRID, config.head_size)
    pool: Any = jax.ShapeDtypeStruct(shape, form.storage(dtype))
    return State(pool, tuple(layer.block.fixed_state(rows, dtype) for layer in config.layers))


def step(
    config: Config, params: Params, state: State, batch: Batch, taps: tuple[int, ...] = ()
) -> tuple[State, Outputs]:
    """Runs a prefill or a decode step. Tap n is the stream after n of the config's layers."""
    work = batch.work
    frequencies = np.zeros(config.head_size // 2, np.float32)
    frequencies[: len(config.frequencies)] = config.frequencies
    positions = token_positions(work) if batch.rotary is None else batch.rotary
    if config.tower and positions.ndim == 2:
        positions = positions[:, np.resize(config.tower.axes, len(frequencies))]
    cos, sin = rotary.angles(positions, jnp.asarray(frequencies), work)
    stream = batch.embeddings
    if stream is None:
        stream = collectives.embed(params.embedding, batch.tokens, work.form)
    parts = jnp.zeros_like(stream)[:, None]
    pool, fixed, pending, streams, plane = state.pool, [], [], [], 0
    for layer, scale, weights, held in zip(
        config.layers, params.norms[:-1], params.blocks, state.fixed, strict=True
    ):
        block = layer.block
        context = Context(work, cos, sin, jnp.array([plane], jnp.int32))
        stream, x = _add_norm(stream, parts, scale, work, config.eps)
        parts, written, held = _apply(
            block, weights, x, pool if block.planes else None, held, context
        )
        parts = collectives.gather(parts, work.form)
        pool = written if block.planes else pool
        held = held if isinstance(held, Tentative) else Tentative(held, None)
        fixed.append(held.state)
        pending.append(held.pending)
        streams.append(stream)
        plane += block.planes
    stream, hidden = _add_norm(stream, parts, params.norms[-1], work, config.eps)
    streams.append(stream)
    if config.drafter and config.feature_planes:
        read = [streams[tap] for tap in config.drafter.taps]
        feature = config.drafter.feature(params.drafter, read, hidden, work)
        # Only once the last layer has read the pool, or XLA would copy it.
        feature, hidden, pool = jax.lax.optimization_barrier((feature, hidden, pool))
        pool = features.write(config, pool, feature, work)
    outputs = Outputs(hidden, tuple(streams[tap] for tap in taps), tuple(pending))
    return state.replace(pool=pool, fixed=tuple(fixed)), outputs


def commit(
    config: Config, params: Params, state: State, pending: tuple[Any, ...], work: Runs
) -> State:
    """Takes the accepted drafts of a step of `Runs` into the fixed state."""
    each = zip(config.layers, params.blocks, state.fixed, pending, strict=True)
    fixed = (
        held if updates is None else _commit(layer.block, weights, held, updates, work)
        for layer, weights, held, updates in each
    )
    return state.replace(fixed=tuple(fixed))


def logits(config: Config, head: jax.Array, hidden: jax.Array, work: Work) -> jax.Array:
    """f32[rows, vocab_size]. The head always runs in decode arithmetic."""
    return collectives.logits(head, hidden, work)[:, : config.vocab_size]


def head_of(params: Params) -> jax.Array:
    return params.embedding if params.head is None else params.head


# Each under its own jit, so that a kind of block is traced and lowered once.
_add_norm = jax.jit(norm.add_norm, static_argnums=4)


@functools.partial(jax.jit, static_argnums=0)
def _apply(block: Block, *arguments: Any) -> Any:
    return block.apply(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _commit(block: Recurrent, *arguments: Any) -> Any:
    return block.commit(*arguments)
