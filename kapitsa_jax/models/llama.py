"""The Llama family: attention in every layer, so there is no recurrent state."""

from collections.abc import Mapping
from typing import Any

from kapitsa_jax.models import fields
from kapitsa_jax.models.blocks import Attention, Mlp
from kapitsa_jax.models.config import Config, Layer
from pallas_kernels.attention import Heads


def configure(given: Mapping[str, Any]) -> Config:
    fields.expect(given, hidden_act="silu", attention_bias=False, mlp_bias=False)
    width = fields.count(given, "hidden_size")
    kv = fields.count(given, "num_key_value_heads", given.get("num_attention_heads"))
    query = fields.multiple(given, "num_attention_heads", of=kv)
    size = fields.count(given, "head_dim", width // query)
    frequencies = fields.rotary_frequencies(given, size)
    attention = Attention(width, Heads(query, kv, size, gated=False), 2 * len(frequencies))
    mlp = Mlp(width, fields.count(given, "intermediate_size"))
    layers = []
    for i in range(fields.count(given, "num_hidden_layers", most=fields.MAX_LAYERS)):
        layers += [
            Layer(attention, f"layers.{i}.self_attn.", f"layers.{i}.input_layernorm.weight"),
            Layer(mlp, f"layers.{i}.mlp.", f"layers.{i}.post_attention_layernorm.weight"),
        ]
    return Config(
        vocab_size=fields.count(given, "vocab_size"),
        width=width,
        layers=tuple(layers),
        tied=bool(given.get("tie_word_embeddings")),
        eps=fields.number(given, "rms_norm_eps", 1e-6),
        norm_offset=0.0,
        head_size=size,
        frequencies=frequencies,
        max_context=fields.count(given, "max_position_embeddings", 2048),
    )
