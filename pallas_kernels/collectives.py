"""What passes between the devices that share a model. They only ever gather.

A library's all-reduce adds in an order that follows the size of the message. Here every device gets
every partial sum, and `add_norm` adds them in the order of the ranks.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import matmul
from pallas_kernels.work import Form, Work

AXIS = "shard"


def gather(x: jax.Array, form: Form) -> jax.Array:
    """Every device's [rows, n, ...] side by side, as [rows, shards * n, ...]."""
    return x if form.shards == 1 else lax.all_gather(x, AXIS, axis=1, tiled=True)


def embed(table: jax.Array, tokens: jax.Array, form: Form) -> jax.Array:
    """[rows, width] for int32[rows]. Each device's `table` is its stretch of the vocabulary."""
    if form.shards == 1:
        return table[tokens]
    owner, row = jnp.divmod(tokens, len(table))
    return gather(table[row][:, None], form)[jnp.arange(len(tokens)), owner]


def logits(table: jax.Array, hidden: jax.Array, work: Work) -> jax.Array:
    """f32[rows, the vocabulary and its padding]."""
    return gather(matmul.project(hidden, table, work, jnp.float32), work.form)
