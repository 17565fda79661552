"""Nemotron-H, 3 Nano and 3.5 Lightning: each layer is Mamba-2, attention, an MLP or experts.

Attention has no rotary embedding; the recurrence carries the order of the tokens.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.config import Config, Context, Layer, Mixer
from kapitsa_jax.models.experts import Experts
from kapitsa_jax.models.families import decoder
from kapitsa_jax.models.loading import fields
from kapitsa_jax.models.mixers import Attention, Mlp
from kapitsa_jax.models.rope import Rope
from kapitsa_jax.models.tensor import Tensor
from pallas_kernels import convolution, mamba, mamba_scan, mamba_step, matmul, matrices, norm
from pallas_kernels.backend import Op
from pallas_kernels.gpu import LANES
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import PrefillMetadata, VerifyMetadata
from pallas_kernels.recurrent import TAPS, RecurrentState
from pallas_kernels.router import Routing

# The letters of `hybrid_override_pattern`, by the names that transformers has written for them.
_KINDS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
# Older configs have the first name, and where they do transformers goes by it.
_RENAMED = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


@dataclasses.dataclass(frozen=True)
class Mamba:
    width: int
    heads: mamba.Heads
    eps: float

    tag = "mamba2"
    planes = 0

    def ops(self) -> list[Op]:
        heads, columns = self.heads, self.heads.dt + self.heads.count
        return [
            matmul.op(columns + -columns % LANES, self.width),
            convolution.op(*heads.tiles),
            mamba.op(heads),
            norm.grouped_norm_op(heads.members * heads.size, heads.mixed),
            matmul.op(self.width, heads.inner),
        ]

    def shard(self, shards: int) -> "Mamba | None":
        """By whole groups, since the norm is over a group."""
        count, groups = self.heads.count, self.heads.groups
        if groups % shards:
            return None
        own = dataclasses.replace(self.heads, count=count // shards, groups=groups // shards)
        return dataclasses.replace(self, heads=own)

    def tensors(self) -> dict[str, Tensor]:
        heads = self.heads
        xbc = heads.inner, heads.groups * heads.state, heads.groups * heads.state
        projection = Tensor.projection(heads.dt + heads.count, self.width)
        return {
            "in_proj.weight": projection.made_of(heads.inner, *xbc, heads.count),
            "conv1d.weight": Tensor((heads.mixed, 1, TAPS), -0.8, 0.8).made_of(*xbc),
            "conv1d.bias": Tensor((heads.mixed,), -0.5, 0.5).made_of(*xbc),
            "A_log": Tensor((heads.count,), -6, -2),  # Slow decay, so tests see a bad state.
            "dt_bias": Tensor((heads.count,), -3, 0),
            "D": Tensor((heads.count,), 0.5, 1.5),
            "norm.weight": Tensor.norm(heads.inner),
            "out_proj.weight": Tensor.projection(self.width, heads.inner),
        }

    def pack(self, tensors: Mapping[str, Matrix], dtype: jnp.dtype) -> Any:
        def wide(name: str) -> jax.Array:
            return tensors[name].astype(jnp.float32)

        heads = self.heads
        z, mixed, dt = np.split(np.arange(heads.dt + heads.count), [heads.inner, heads.dt])
        projection = matrices.take_rows(tensors["in_proj.weight"], np.concatenate([mixed, z, dt]))
        taps = convolution.exact_taps(wide("conv1d.weight"), dtype)[:, 0].T
        taps = jnp.concatenate([taps, wide("conv1d.bias")[None]])
        return {
            "in": matrices.pad_rows(matrices.cast(projection, dtype), LANES),
            "mamba": mamba.Weights(
                taps=taps.reshape(TAPS + 1, *heads.tiles),
                rate=-jnp.exp(wide("A_log")),
                bias=wide("dt_bias"),
                skip=wide("D"),
            ),
            "scale": wide("norm.weight"),
            "out": matrices.cast(tensors["out_proj.weight"], dtype),
        }

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> Any:
        heads = self.heads
        conv: Any = jax.ShapeDtypeStruct((rows, TAPS, *heads.tiles), dtype)
        rec: Any = jax.ShapeDtypeStruct((rows, heads.count, heads.size, heads.state), jnp.float32)
        return RecurrentState(conv, rec)

    def apply(
        self,
        params: Any,
        x: jax.Array,
        pool: jax.Array | None,
        fixed: RecurrentState,
        context: Context,
    ) -> tuple[jax.Array, jax.Array | None, RecurrentState]:
        meta, heads, weights = context.meta, self.heads, params["mamba"]
        projected = matmul.project(x, params["in"], meta)
        if isinstance(meta, PrefillMetadata):
            mixed, conv = convolution.convolve(projected, weights.taps, fixed.conv, meta)
            out, rec = mamba_scan.scan(mixed, projected, weights, fixed.rec, meta, heads)
            fixed = RecurrentState(conv, rec)
        else:
            out, fixed = mamba_step.step(projected, weights, fixed, meta, heads)
        scale = params["scale"].reshape(heads.groups, -1)
        out = norm.grouped_norm(out, projected, heads.mixed, scale, meta, self.eps)
        return matmul.project_parts(out, params["out"], meta), pool, fixed

    def commit(
        self, params: Any, fixed: RecurrentState, pending: Any, meta: VerifyMetadata
    ) -> RecurrentState:
        return mamba_step.commit(pending, params["mamba"], fixed, meta, self.heads)


def configure(given: Mapping[str, Any]) -> Config:
    given = {**given, **{new: given[old] for old, new in _RENAMED.items() if old in given}}
    fields.expect(given, attention_bias=False, mlp_bias=False, mlp_hidden_act="relu2")
    width = fields.count(given, "hidden_size")
    eps = fields.number(given, "layer_norm_epsilon", 1e-5)
    # A config need not describe a kind of layer that it does not use.
    makers: dict[str, Callable[[], Mixer]] = {
        "M": lambda: Mamba(width, _mamba_heads(given), eps),
        "*": lambda: Attention(width, decoder.attention_heads(given, 128, gated=False), rotated=0),
        "-": lambda: Mlp(width, fields.count(given, "intermediate_size"), gated=False),
        "E": lambda: _experts(given, width),
    }
    layers = [
        Layer(makers[kind](), f"layers.{i}.mixer.", f"layers.{i}.norm.weight")
        for i, kind in enumerate(_pattern(given))
    ]
    return decoder.assemble(given, layers, eps=eps, default_context=4096, rope=Rope())


def _pattern(given: Mapping[str, Any]) -> str:
    """A letter for each layer."""
    names, pattern = given.get("layers_block_type"), given.get("hybrid_override_pattern")
    if isinstance(names, list):
        pattern = "".join(_KINDS.get(str(name), "?") for name in names)
    known = isinstance(pattern, str) and set(pattern) <= set(_KINDS.values())
    if not known or not 0 < len(str(pattern)) <= fields.MAX_LAYERS:
        raise StartupError(
            f"config.json needs 1 to {fields.MAX_LAYERS} layers: a hybrid_override_pattern of M, "
            f"*, - and E, or a layers_block_type of {', '.join(_KINDS)}."
        )
    return str(pattern)


def _mamba_heads(given: Mapping[str, Any]) -> mamba.Heads:
    fields.expect(given, mamba_hidden_act="silu", conv_kernel=TAPS)
    fields.expect(given, use_bias=False, use_conv_bias=True)
    # transformers clamps a prompt's steps and not a reply's. It has two spellings of infinity.
    if given.get("time_step_limit") != [0, {"__float__": "Infinity"}]:
        fields.expect(given, time_step_limit=[0, math.inf])
    groups = fields.count(given, "n_groups", 8)
    return mamba.Heads(
        count=fields.multiple(given, "mamba_num_heads", of=groups),
        size=fields.count(given, "mamba_head_dim", 64),
        groups=groups,
        state=fields.count(given, "ssm_state_size", 128),
    )


def _experts(given: Mapping[str, Any], width: int) -> Experts:
    fields.expect(given, moe_latent_size=None)
    routing = Routing(
        experts=fields.count(given, "n_routed_experts"),
        top_k=fields.count(given, "num_experts_per_tok"),
        sigmoid=True,
        groups=fields.count(given, "n_group", 1),
        top_groups=fields.count(given, "topk_group", 1),
        normalise=bool(given.get("norm_topk_prob", True)),
        scale=fields.number(given, "routed_scaling_factor", 1.0),
    )
    inner = fields.count(given, "moe_intermediate_size")
    shared_inner = fields.count(given, "moe_shared_expert_intermediate_size")
    return Experts(width, inner, shared_inner, routing, gated=False)
