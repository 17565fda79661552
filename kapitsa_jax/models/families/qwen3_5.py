"""Qwen3.5, 3.6 and 3.8, dense: Gated DeltaNet, with gated attention in every fourth layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.config import Config, Context, Mixer
from kapitsa_jax.models.families import decoder
from kapitsa_jax.models.loading import fields
from kapitsa_jax.models.mixers import Attention
from kapitsa_jax.models.rope import read_rope
from kapitsa_jax.models.tensor import Tensor
from pallas_kernels import convolution, gdn, gdn_log, gdn_scan, gdn_step, matmul, matrices, norm
from pallas_kernels.backend import Backend, Op
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import DecodeMetadata, PrefillMetadata, VerifyMetadata
from pallas_kernels.recurrent import TAPS, RecurrentState


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet:
    width: int
    heads: gdn.Heads
    eps: float

    tag = "gated_delta_net"
    planes = 0

    def ops(self) -> list[Op]:
        heads, columns = self.heads, self.heads.b + 2 * self.heads.value
        return [
            matmul.op(columns + -columns % (2 * heads.size), self.width),
            convolution.op(heads.mixed, heads.size, heads.key),
            gdn.op(heads),
            norm.gated_norm_op(heads.value, heads.size),
            matmul.op(self.width, heads.value * heads.size),
        ]

    def shard(self, shards: int) -> "GatedDeltaNet | None":
        heads = self.heads
        if heads.key % shards:
            return None
        own = gdn.Heads(heads.key // shards, heads.value // shards, heads.size)
        return dataclasses.replace(self, heads=own)

    @property
    def _qkv(self) -> tuple[int, int, int]:
        key, value = self.heads.key * self.heads.size, self.heads.value * self.heads.size
        return key, key, value

    def projections(self) -> dict[str, Tensor]:
        """The published tensors of the input projection."""
        gate = Tensor.projection(self.heads.value, self.width, sensitive=True)
        return {
            "in_proj_qkv.weight": Tensor.projection(sum(self._qkv), self.width).made_of(*self._qkv),
            "in_proj_z.weight": Tensor.projection(self._qkv[-1], self.width),
            "in_proj_b.weight": gate,
            "in_proj_a.weight": gate,
        }

    def projection_rows(self, tensors: Mapping[str, Matrix]) -> list[Matrix]:
        """Their rows in the kernels' order: q, k, v, z, b, a."""
        return [tensors[name] for name in self.projections()]

    def tensors(self) -> dict[str, Tensor]:
        heads, qkv = self.heads, self._qkv
        return self.projections() | {
            "conv1d.weight": Tensor((sum(qkv), 1, TAPS), -0.8, 0.8).made_of(*qkv),
            "A_log": Tensor((heads.value,), -6, -2),  # Slow decay, so tests see a bad state.
            "dt_bias": Tensor((heads.value,), -1, 1),
            "norm.weight": Tensor.norm(heads.size),
            "out_proj.weight": Tensor.projection(self.width, qkv[-1]),
        }

    def pack(self, tensors: Mapping[str, Matrix], dtype: jnp.dtype) -> Any:
        def wide(name: str) -> jax.Array:
            return tensors[name].astype(jnp.float32)

        projection = matrices.concatenate(self.projection_rows(tensors), dtype)
        taps = convolution.exact_taps(wide("conv1d.weight"), dtype)[:, 0].T
        return {
            # Whole tiles of the widest matmul, or of whole heads in a small model.
            "in": matrices.pad_rows(projection, 2 * self.heads.size),
            "gdn": gdn.Weights(
                taps=taps.reshape(TAPS, -1, self.heads.size),
                rate=-jnp.exp(wide("A_log")),
                bias=wide("dt_bias"),
                scale=wide("norm.weight"),
            ),
            "out": matrices.cast(tensors["out_proj.weight"], dtype),
        }

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> Any:
        heads = self.heads
        conv: Any = jax.ShapeDtypeStruct((rows, TAPS, heads.mixed, heads.size), dtype)
        rec: Any = jax.ShapeDtypeStruct((rows, heads.value, heads.size, heads.size), jnp.float32)
        return RecurrentState(conv, rec)

    def with_log(self, fixed: RecurrentState, backend: Backend) -> RecurrentState:
        if not backend.has_kernel(gdn.op(self.heads)):
            return fixed
        shape = (*fixed.rec.shape[:2], self.heads.size + gdn_log.ROWS, self.heads.size)
        return fixed.replace(rec=jax.ShapeDtypeStruct(shape, fixed.rec.dtype))

    def flush(self, fixed: RecurrentState, row: jax.Array, backend: Backend) -> RecurrentState:
        if not gdn_log.has_log(fixed.rec):
            return fixed
        return fixed.replace(rec=gdn_log.flush(fixed.rec, row, backend))

    def apply(
        self,
        params: Any,
        x: jax.Array,
        pool: jax.Array | None,
        fixed: RecurrentState,
        context: Context,
    ) -> tuple[jax.Array, jax.Array | None, RecurrentState]:
        meta, heads, weights = context.meta, self.heads, params["gdn"]
        ahead = None
        if isinstance(meta, DecodeMetadata) and matmul.projects_in_kernels(
            params["in"], meta.backend
        ):
            x, fixed, ahead = gdn_step.look_ahead(x, fixed, meta)
        projected = matmul.project(x, params["in"], meta)
        if isinstance(meta, PrefillMetadata):
            mixed, conv = convolution.convolve(projected, weights.taps, fixed.conv, meta, heads.key)
            out, rec = gdn_scan.scan(mixed, projected, weights, fixed.rec, meta, heads)
            out = norm.gated_norm(out, projected, heads.mixed, weights.scale, meta, self.eps)
            fixed = RecurrentState(conv, rec)
        else:
            out, fixed = gdn_step.step(projected, weights, fixed, meta, heads, self.eps, ahead)
        return matmul.project_parts(out, params["out"], meta), pool, fixed

    def commit(
        self, params: Any, fixed: RecurrentState, pending: Any, meta: VerifyMetadata
    ) -> RecurrentState:
        return gdn_step.commit(pending, params["gdn"], fixed, meta, self.heads, self.eps)


def configure(given: Mapping[str, Any]) -> Config:
    return build(given, decoder.dense_mlps(given))


def build(
    given: Mapping[str, Any], mlps: Sequence[Mixer], delta_net: type[GatedDeltaNet] = GatedDeltaNet
) -> Config:
    if given.get("output_gate_type") != "silu":  # The same function by another name.
        fields.expect(given, output_gate_type="swish")
    size = fields.count(given, "linear_key_head_dim")
    fields.expect(
        given,
        hidden_act="silu",
        attention_bias=False,
        attn_output_gate=True,
        linear_conv_kernel_dim=TAPS,
        linear_value_head_dim=size,
    )
    width, eps = fields.count(given, "hidden_size"), fields.number(given, "rms_norm_eps", 1e-6)
    key = fields.count(given, "linear_num_key_heads")
    value = fields.multiple(given, "linear_num_value_heads", of=key)
    heads = decoder.attention_heads(given, 256, gated=True)
    rope = read_rope(given, heads.size, default_share=0.25)
    mixers: dict[str, tuple[Mixer, str]] = {
        "linear_attention": (delta_net(width, gdn.Heads(key, value, size), eps), "linear_attn"),
        "full_attention": (Attention(width, heads, rope.columns, eps, 1.0), "self_attn"),
    }
    layers = decoder.with_mlps([mixers[kind] for kind in _layer_types(given, list(mixers))], mlps)
    return decoder.assemble(
        given, layers, eps=eps, default_context=32768, rope=rope, norm_offset=1.0
    )


def _layer_types(given: Mapping[str, Any], known: list[str]) -> list[str]:
    layers = decoder.depth(given)
    interval = fields.count(given, "full_attention_interval", 4)
    kinds = given.get("layer_types") or [known[(i + 1) % interval == 0] for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise StartupError(f"config.json needs layer_types to be {layers} of {' or '.join(known)}.")
    return kinds
