"""What the Gated DeltaNet ops share: shapes, weights, state and the per-token formulas."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

TAPS = 4  # Of the causal convolution.
L2_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Heads:
    """The columns of a layer's projection: q, k, v, the output gate z, then b and a."""

    key: int
    value: int
    size: int

    @property
    def group(self) -> int:
        return self.value // self.key

    @property
    def mixed(self) -> int:
        """Heads that go through the convolution: q, k and v. The gates z follow."""
        return 2 * self.key + self.value

    @property
    def b(self) -> int:
        """The column at which b starts."""
        return (self.mixed + self.value) * self.size


class Weights(struct.PyTreeNode):
    taps: jax.Array  # f32[TAPS, mixed, size], oldest first.
    rate: jax.Array  # f32[value]: -exp(A_log).
    bias: jax.Array  # f32[value]: dt_bias.
    scale: jax.Array  # f32[size]: of the gated norm.


class State(struct.PyTreeNode):
    # [rows, TAPS, mixed, size]. Position p's input is at p % TAPS, so that a step overwrites
    # only what it does not read.
    conv: jax.Array
    rec: jax.Array  # f32[rows, value, size (of values), size (of keys)]


def mix(window: list[jax.Array], taps: jax.Array, heads: Heads) -> jax.Array:
    """Convolves TAPS inputs [..., mixed, size], oldest first, and norms q and k. In float32."""
    x = jax.nn.silu(sum(w.astype(jnp.float32) * tap for w, tap in zip(window, taps, strict=True)))
    head = jnp.arange(heads.mixed)[:, None]
    factor = lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPS)
    factor *= jnp.where(head < heads.key, heads.size**-0.5, 1.0)
    return jnp.where(head < 2 * heads.key, x * factor, x)


def split(mixed: jax.Array, heads: Heads) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[..., mixed, size] gives q, k and v, each [..., value, size]."""
    q, k, v = jnp.split(mixed, [heads.key, 2 * heads.key], axis=-2)
    return jnp.repeat(q, heads.group, axis=-2), jnp.repeat(k, heads.group, axis=-2), v


def gates(ba: jax.Array, weights: Weights) -> tuple[jax.Array, jax.Array]:
    """[rows, 2 * value] gives the write strength and the log of the decay, f32[rows, value]."""
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=-1)
    return jax.nn.sigmoid(b), weights.rate * jax.nn.softplus(a + weights.bias)
