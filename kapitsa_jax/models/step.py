"""The model as a pure function over explicit state."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from kapitsa_jax.models import features
from kapitsa_jax.models.config import Config, Context, Mixer, Recurrent, Sharing
from pallas_kernels import GRID, collectives, fp8_cache, norm
from pallas_kernels.backend import Backend
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import (
    DecodeMetadata,
    Metadata,
    PendingState,
    PrefillMetadata,
    VerifyMetadata,
    token_positions,
)
from pallas_kernels.table import Table


class Params(struct.PyTreeNode):
    embedding: Matrix  # [vocabulary rounded up to whole tiles, width]: an array, or a `Table`.
    head: Matrix | None  # Likewise; None if it is the embedding.
    norms: tuple[jax.Array, ...]  # f32[width] before each mixer, and before the head.
    mixers: tuple[Any, ...]
    drafter: Any = None


class State(struct.PyTreeNode):
    pool: jax.Array  # [pages, planes, GRID, head_size]: what grows with each token.
    fixed: tuple[Any, ...]  # For each mixer, what is valid at one position only: [rows, ...].
    draft: Any = None  # The drafter's rings, which the pool's features rebuild, and its tokens.


class Batch(struct.PyTreeNode):
    tokens: jax.Array  # int32[rows]
    meta: DecodeMetadata | PrefillMetadata
    # Rotary positions, if not those of `meta`: int32[rows], or [rows, 3] for the tower's axes.
    rotary: jax.Array | None = None
    embeddings: jax.Array | None = None  # [rows, width], in place of the tokens' own.


class Outputs(struct.PyTreeNode):
    hidden: jax.Array  # [rows, width], for `logits`.
    tapped: tuple[jax.Array, ...]  # [rows, width]: the residual stream at each tap.
    pending: tuple[Any, ...]  # For each mixer, what `commit` needs after verifying drafts.


def state_shapes(
    config: Config, backend: Backend, dtype: jnp.dtype, pages: int, rows: int
) -> State:
    shape = (pages, config.planes, GRID, config.head_size)
    stored = fp8_cache.DTYPE if config.fp8_cache else backend.storage(dtype)
    pool: Any = jax.ShapeDtypeStruct(shape, stored)
    return State(pool, tuple(layer.mixer.fixed_state(rows, dtype) for layer in config.layers))


def step(
    config: Config, params: Params, state: State, batch: Batch, taps: tuple[int, ...] = ()
) -> tuple[State, Outputs]:
    """Runs a prefill or a decode step. Tap n is the stream after n of the config's layers."""
    state, (outputs,) = _run(config, params, state, [batch], taps)
    return state, outputs


def mixed_step(
    config: Config, params: Params, state: State, prompt: Batch, decode: Batch
) -> tuple[State, list[Outputs]]:
    """A prefill step and a decode step of other sequences, with the bits that each has alone.

    They pass each layer in turn, or together if it is `Sharing`.
    """
    return _run(config, params, state, [prompt, decode], ())


def shares_weights(config: Config, params: Params, backend: Backend) -> bool:
    """Whether a mixed step reads less than its two steps would."""
    return any(
        isinstance(layer.mixer, Sharing) and layer.mixer.shares_weights(weights, backend)
        for layer, weights in zip(config.layers, params.mixers, strict=True)
    )


def commit(
    config: Config, params: Params, state: State, pending: tuple[Any, ...], meta: VerifyMetadata
) -> State:
    """Takes the accepted drafts of a verifying step into the fixed state."""
    each = zip(config.layers, params.mixers, state.fixed, pending, strict=True)
    fixed = (
        held if updates is None else _commit(layer.mixer, weights, held, updates, meta)
        for layer, weights, held, updates in each
    )
    return state.replace(fixed=tuple(fixed))


def logits(config: Config, head: Matrix, hidden: jax.Array, meta: Metadata) -> jax.Array:
    """f32[rows, vocab_size]. The head always runs in decode arithmetic."""
    return collectives.logits(head, hidden, meta)[:, : config.vocab_size]


def head_of(params: Params) -> Matrix:
    head = params.embedding if params.head is None else params.head
    return head.head if isinstance(head, Table) else head


class _Stream:
    """One batch on its way through the layers."""

    def __init__(self, config: Config, params: Params, batch: Batch) -> None:
        self.meta = meta = batch.meta
        positions = token_positions(meta) if batch.rotary is None else batch.rotary
        if config.tower and positions.ndim == 2:
            positions = positions[:, np.resize(config.tower.axes, config.head_size // 2)]
        self.cos, self.sin = config.rope.angles(positions, config.head_size, meta)
        residual = batch.embeddings
        if residual is None:
            residual = collectives.embed(params.embedding, batch.tokens, meta.backend)
        self._eps, self._residual = config.eps, residual
        self.parts = jnp.zeros_like(residual)[:, None]  # What the last mixer adds.
        self.residuals: list[jax.Array] = []  # Before each mixer, and before the head.
        self.pending: list[Any] = []

    def add_norm(self, scale: jax.Array) -> jax.Array:
        self._residual, x = _add_norm(self._residual, self.parts, scale, self.meta, self._eps)
        self.residuals.append(self._residual)
        return x

    def take(self, parts: jax.Array, pending: Any = None) -> None:
        self.parts = collectives.gather(parts, self.meta.backend)
        self.pending.append(pending)


def _run(
    config: Config, params: Params, state: State, batches: Sequence[Batch], taps: tuple[int, ...]
) -> tuple[State, list[Outputs]]:
    streams = [_Stream(config, params, batch) for batch in batches]
    pool, fixed, plane, mixed = state.pool, [], 0, len(streams) > 1
    for layer, scale, weights, held in zip(
        config.layers, params.norms[:-1], params.mixers, state.fixed, strict=True
    ):
        mixer, xs = layer.mixer, [stream.add_norm(scale) for stream in streams]
        if mixed and isinstance(mixer, Sharing):
            both = _apply_both(mixer, weights, xs, [stream.meta for stream in streams])
            for stream, parts in zip(streams, both, strict=True):
                stream.take(parts)
        else:
            for stream, x in zip(streams, xs, strict=True):
                context = Context(
                    stream.meta, stream.cos, stream.sin, jnp.array([plane], jnp.int32)
                )
                own = pool if mixer.planes else None
                parts, own, held = _apply(mixer, weights, x, own, held, context)
                if mixed:  # One batch has read the state before the other writes, or XLA copies it.
                    parts, own, held = jax.lax.optimization_barrier((parts, own, held))
                pool = own if mixer.planes else pool
                held, pending = (
                    (held.state, held.pending) if isinstance(held, PendingState) else (held, None)
                )
                stream.take(parts, pending)
        fixed.append(held)
        plane += mixer.planes
    outputs = []
    for stream in streams:
        hidden, residuals = stream.add_norm(params.norms[-1]), stream.residuals
        if config.drafter and config.feature_planes:
            read = [residuals[tap] for tap in config.drafter.taps]
            feature = config.drafter.feature(params.drafter, read, hidden, stream.meta)
            # Only once the last layer has read the pool, or XLA would copy it.
            feature, hidden, pool = jax.lax.optimization_barrier((feature, hidden, pool))
            pool = features.write(config, pool, feature, stream.meta)
        tapped = tuple(residuals[tap] for tap in taps)
        outputs.append(Outputs(hidden, tapped, tuple(stream.pending)))
    return state.replace(pool=pool, fixed=tuple(fixed)), outputs


# Each under its own jit, so that a kind of mixer is traced and lowered once.
_add_norm = jax.jit(norm.add_norm, static_argnums=4)


@functools.partial(jax.jit, static_argnums=0)
def _apply(mixer: Mixer, *arguments: Any) -> Any:
    return mixer.apply(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _apply_both(mixer: Sharing, *arguments: Any) -> Any:
    return mixer.apply_both(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _commit(mixer: Recurrent, *arguments: Any) -> Any:
    return mixer.commit(*arguments)
