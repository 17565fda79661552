"""Qwen3.5, dense, text: Gated DeltaNet, with gated attention in every fourth layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models import fields
from kapitsa_jax.models.blocks import Attention, Mlp
from kapitsa_jax.models.config import Block, Config, Context, Layer, Tensor
from pallas_kernels import attention, gdn, gdn_conv, gdn_scan, gdn_step, matmul, norm
from pallas_kernels.work import Chunks, Runs


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet:
    width: int
    heads: gdn.Heads
    eps: float

    planes = 0

    @property
    def fits_mosaic(self) -> bool:
        return self.heads.size == 128 and self.heads.key % 4 == 0

    def tensors(self) -> dict[str, Tensor]:
        heads = self.heads
        mixed, value = heads.mixed * heads.size, heads.value * heads.size
        return {
            "in_proj_qkv.weight": Tensor.linear(mixed, self.width),
            "in_proj_z.weight": Tensor.linear(value, self.width),
            "in_proj_b.weight": Tensor.linear(heads.value, self.width),
            "in_proj_a.weight": Tensor.linear(heads.value, self.width),
            "conv1d.weight": Tensor((mixed, 1, gdn.TAPS), -0.8, 0.8),
            "A_log": Tensor((heads.value,), -6, -2),  # Slow decay: a wrong state stays wrong.
            "dt_bias": Tensor((heads.value,), -1, 1),
            "norm.weight": Tensor.norm(heads.size),
            "out_proj.weight": Tensor.linear(self.width, value),
        }

    def pack(self, tensors: Mapping[str, jax.Array], dtype: jnp.dtype) -> Any:
        def wide(name: str) -> jax.Array:
            return tensors[name].astype(jnp.float32)

        parts = [tensors[f"in_proj_{part}.weight"].astype(dtype) for part in ("qkv", "z", "b", "a")]
        # Whole tiles of the widest matmul, or of whole heads in a small model.
        padding = -sum(map(len, parts)) % (2 * self.heads.size)
        return {
            "in": jnp.pad(jnp.concatenate(parts), ((0, padding), (0, 0))),
            "gdn": gdn.Weights(
                taps=wide("conv1d.weight")[:, 0].T.reshape(gdn.TAPS, -1, self.heads.size),
                rate=-jnp.exp(wide("A_log")),
                bias=wide("dt_bias"),
                scale=wide("norm.weight"),
            ),
            "out": tensors["out_proj.weight"].astype(dtype),
        }

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> Any:
        heads = self.heads
        conv: Any = jax.ShapeDtypeStruct((rows, gdn.TAPS, heads.mixed, heads.size), dtype)
        rec: Any = jax.ShapeDtypeStruct((rows, heads.value, heads.size, heads.size), jnp.float32)
        return gdn.State(conv, rec)

    def apply(
        self, params: Any, x: jax.Array, pool: jax.Array | None, fixed: gdn.State, context: Context
    ) -> tuple[jax.Array, jax.Array | None, gdn.State]:
        work, heads, weights = context.work, self.heads, params["gdn"]
        projected = matmul.project(x, params["in"], work)
        if isinstance(work, Chunks):
            mixed, conv = gdn_conv.convolve(projected, weights.taps, fixed.conv, work, heads)
            beta, g = gdn_scan.chunk_gates(projected, weights, work, heads)
            out, rec = gdn_scan.scan(mixed, beta, g, fixed.rec, work, heads)
            out = norm.gated_norm(out, projected, heads.mixed, weights.scale, work, self.eps)
            fixed = gdn.State(conv, rec)
        else:
            out, fixed = gdn_step.step(projected, weights, fixed, work, heads, self.eps)
        return matmul.project_parts(out, params["out"], work), pool, fixed

    def commit(self, params: Any, fixed: gdn.State, pending: Any, work: Runs) -> gdn.State:
        return gdn_step.commit(pending, params["gdn"], fixed, work, self.heads, self.eps)


def configure(given: Mapping[str, Any]) -> Config:
    size = fields.count(given, "linear_key_head_dim")
    fields.expect(
        given,
        hidden_act="silu",
        attention_bias=False,
        attn_output_gate=True,
        linear_conv_kernel_dim=gdn.TAPS,
        linear_value_head_dim=size,
    )
    width, eps = fields.count(given, "hidden_size"), fields.number(given, "rms_norm_eps", 1e-6)
    key, kv = (
        fields.count(given, "linear_num_key_heads"),
        fields.count(given, "num_key_value_heads"),
    )
    value = fields.multiple(given, "linear_num_value_heads", of=key)
    query = fields.multiple(given, "num_attention_heads", of=kv)
    heads = attention.Heads(query, kv, fields.count(given, "head_dim", 256), gated=True)
    frequencies = fields.rotary_frequencies(given, heads.size, default_share=0.25)
    mixers: dict[str, tuple[Block, str]] = {
        "linear_attention": (GatedDeltaNet(width, gdn.Heads(key, value, size), eps), "linear_attn"),
        "full_attention": (Attention(width, heads, 2 * len(frequencies), eps, 1.0), "self_attn"),
    }
    mlp = Mlp(width, fields.count(given, "intermediate_size"))
    layers = []
    for i, kind in enumerate(_layer_types(given, list(mixers))):
        mixer, name = mixers[kind]
        layers += [
            Layer(mixer, f"layers.{i}.{name}.", f"layers.{i}.input_layernorm.weight"),
            Layer(mlp, f"layers.{i}.mlp.", f"layers.{i}.post_attention_layernorm.weight"),
        ]
    return Config(
        vocab_size=fields.count(given, "vocab_size"),
        width=width,
        layers=tuple(layers),
        tied=bool(given.get("tie_word_embeddings")),
        eps=eps,
        norm_offset=1.0,
        head_size=heads.size,
        frequencies=frequencies,
        max_context=fields.count(given, "max_position_embeddings", 32768),
    )


def _layer_types(given: Mapping[str, Any], known: list[str]) -> list[str]:
    layers = fields.count(given, "num_hidden_layers", most=fields.MAX_LAYERS)
    interval = fields.count(given, "full_attention_interval", 4)
    kinds = given.get("layer_types") or [known[(i + 1) % interval == 0] for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise StartupError(f"config.json needs layer_types to be {layers} of {' or '.join(known)}.")
    if "full_attention" not in kinds:
        raise StartupError("A model with no attention layer is not supported.")
    return kinds
