"""The multi-token prediction head that some checkpoints hold: one more attention and MLP.

At position p it reads the target's final hidden state there and the token at p + 1, and predicts
the token at p + 2. For each further draft it reads its own output and its own draft.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.config import Config, Context, Mixer
from kapitsa_jax.models.drafters import draft_head
from kapitsa_jax.models.drafters.drafter import DraftInputs, Target
from kapitsa_jax.models.drafters.parts import (
    DEFAULT_WINDOW,
    Linear,
    RingLayout,
    add_norm,
    normed,
    ring_metadata,
    row_metadata,
    with_logits,
)
from kapitsa_jax.models.experts import Experts
from kapitsa_jax.models.loading import fields
from kapitsa_jax.models.loading.packing import Part
from kapitsa_jax.models.loading.weights import Norm
from kapitsa_jax.models.mixers import Attention, Mlp
from pallas_kernels import matmul, sampling
from pallas_kernels import ring as rings
from pallas_kernels.backend import Op
from pallas_kernels.collectives import embed
from pallas_kernels.metadata import DecodeMetadata, Metadata

ROOT = "mtp."
HEAD_COPY = "head_copy"  # Where its parameters hold a `draft_head`, if they are given one.
_FEWEST_ROWS = 8  # The smallest input of a decode kernel.


class Names(NamedTuple):
    """What a family calls the head's tensors, below `ROOT`."""

    fc: str
    attention: str
    mlp: str
    token_norm: str
    hidden_norm: str
    attention_norm: str
    mlp_norm: str
    head_norm: str

    @property
    def norms(self) -> dict[str, str]:
        named = self._asdict().items()
        return {role.removesuffix("_norm"): name for role, name in named if "_norm" in role}


_QWEN = Names(
    fc="fc.weight",
    attention="layers.0.self_attn.",
    mlp="layers.0.mlp.",
    token_norm="pre_fc_norm_embedding.weight",
    hidden_norm="pre_fc_norm_hidden.weight",
    attention_norm="layers.0.input_layernorm.weight",
    mlp_norm="layers.0.post_attention_layernorm.weight",
    head_norm="norm.weight",
)
_NEMOTRON = Names(
    fc="layers.0.eh_proj.weight",
    attention="layers.0.mixer.",
    mlp="layers.1.mixer.",
    token_norm="layers.0.enorm.weight",
    hidden_norm="layers.0.hnorm.weight",
    attention_norm="layers.0.norm.weight",
    mlp_norm="layers.1.norm.weight",
    head_norm="layers.1.final_layernorm.weight",
)
# By how a `model_type` starts.
_FAMILIES = {"qwen3_5": _QWEN, "qwen3_next": _QWEN, "nemotron_h": _NEMOTRON}


@dataclasses.dataclass(frozen=True)
class Mtp:
    vocab_size: int
    eps: float
    ring_layout: RingLayout
    mlp: Mixer
    names: Names

    tag = "mtp"
    max_drafts = 3
    taps = ()

    @property
    def window(self) -> int:
        return self.ring_layout.window

    def ops(self) -> list[Op]:
        width = self.ring_layout.attention.width
        return [matmul.op(width, 2 * width), *self.ring_layout.ops(), *self.mlp.ops()]

    def parts(self) -> Iterator[tuple[str, Part]]:
        attention = self.ring_layout.attention
        yield self.names.fc, Linear(attention.width, 2 * attention.width)
        yield self.names.attention, attention
        yield self.names.mlp, self.mlp
        for name in self.names.norms.values():
            yield name, Norm(attention.width, attention.norm_offset)

    def assemble(self, packed: Mapping[str, Any]) -> Any:
        return {
            "fc": packed[self.names.fc],
            "attention": packed[self.names.attention],
            "context_kv": self.ring_layout.merge([packed[self.names.attention]]),
            "mlp": packed[self.names.mlp],
            "norms": {role: packed[name] for role, name in self.names.norms.items()},
        }

    def feature(
        self, params: Any, tapped: Sequence[jax.Array], hidden: jax.Array, meta: Metadata
    ) -> jax.Array:
        return hidden

    def ring(self, slots: int, dtype: jnp.dtype) -> Any:
        return self.ring_layout.shape(slots, dtype)

    def ingest(self, params: Any, target: Target, ring: Any, inputs: DraftInputs) -> Any:
        assert inputs.features is not None
        _, length, width = inputs.features.shape
        following = jnp.maximum(inputs.end[:, None] + jnp.arange(1 - length, 1), 0)
        tokens = inputs.history[inputs.slot[:, None], following].reshape(-1)
        hidden, meta = inputs.features.reshape(-1, width), row_metadata(inputs, length)
        _, x = self._enter(params, embed(target.embedding, tokens, meta.backend), hidden, meta)
        return self.ring_layout.write(params["context_kv"], ring, x, inputs)

    def draft(
        self, params: Any, target: Target, ring: Any, inputs: DraftInputs
    ) -> tuple[Any, jax.Array]:
        ring = self.ingest(params, target, ring, inputs)
        return ring, self.predict(params, target, ring, inputs)[0]

    def predict(
        self, params: Any, target: Target, ring: Any, inputs: DraftInputs
    ) -> tuple[jax.Array, jax.Array]:
        """From a full ring: the drafts, and the head's input, [sequences, max_drafts, width]."""
        assert inputs.features is not None
        sequences, ring_meta = len(inputs.slot), ring_metadata(inputs)
        rows = jnp.minimum(jnp.arange(sequences + -sequences % _FEWEST_ROWS), sequences - 1)
        slot, end = inputs.slot[rows], inputs.end[rows]
        token, hidden = inputs.history[slot, end], inputs.features[rows, -1]
        heads = self.ring_layout.attention.heads
        # The rotated and the projected rows of the positions past the ring's end.
        widths = ((heads.query + heads.kv) * heads.size, params["attention"]["in"].shape[0])
        own = tuple(jnp.zeros((sequences, self.max_drafts - 1, n), hidden.dtype) for n in widths)
        drafts, states = [], []
        for turn in range(self.max_drafts):
            meta = DecodeMetadata(inputs.live, inputs.backend, slot, end - 1 + turn, slot[:, None])
            token, hidden, own = self._draft_one(
                params, target, ring, token, hidden, own, jnp.int32(turn), ring_meta, meta
            )
            drafts.append(token[:sequences])
            states.append(hidden[:sequences])
        return jnp.stack(drafts, axis=1), jnp.stack(states, axis=1)

    def _enter(
        self, params: Any, embedded: jax.Array, hidden: jax.Array, meta: Metadata
    ) -> tuple[jax.Array, jax.Array]:
        """The residual stream's start, and its norm."""
        norms = params["norms"]
        halves = [
            normed(embedded, norms["token"], meta, self.eps),
            normed(hidden, norms["hidden"], meta, self.eps),
        ]
        residual = matmul.project(jnp.concatenate(halves, axis=1), params["fc"], meta)
        return residual, normed(residual, norms["attention"], meta, self.eps)

    @functools.partial(jax.jit, static_argnums=0)
    def _draft_one(
        self,
        params: Any,
        target: Target,
        ring: jax.Array,
        token: jax.Array,
        hidden: jax.Array,
        own: tuple[jax.Array, ...],
        turn: jax.Array,
        ring_meta: rings.RingMetadata,
        meta: DecodeMetadata,
    ) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
        weights, norms, sequences = params["attention"], params["norms"], len(ring_meta.slot)
        residual, x = self._enter(
            params, embed(target.embedding, token, meta.backend), hidden, meta
        )
        cos, sin = self.ring_layout.angles(meta.position, meta)
        projected = matmul.project(x, weights["in"], meta)
        attention, heads = self.ring_layout.attention, self.ring_layout.attention.heads
        rotated = attention.rotate(weights, projected, (cos, sin), heads.rotating, meta)
        # The first turn's position is the ring's last, so it brings a query and no key.
        row = jnp.maximum(turn - 1, 0)
        rotated, projected = (
            held.at[:, row].set(new[:sequences])
            for held, new in zip(own, (rotated, projected), strict=True)
        )
        mask_spec = rings.mask_spec(0, turn)
        mixed = rings.attend(rotated, projected, ring, mask_spec, ring_meta, heads)[:, row]
        mixed = jnp.pad(mixed, ((0, len(x) - sequences), (0, 0)))
        parts = matmul.project_parts(mixed, weights["out"], meta)
        residual, x = add_norm(residual, parts, norms["mlp"], meta, self.eps)
        context = Context(meta, cos, sin, jnp.zeros(1, jnp.int32))
        parts, _, _ = self.mlp.apply(params["mlp"], x, None, None, context)
        _, hidden = add_norm(residual, parts, norms["head"], meta, self.eps)
        if HEAD_COPY in params:
            token = draft_head.choose(params[HEAD_COPY], target.head, self.vocab_size, hidden, meta)
        else:
            token = with_logits(self._choose, target.head, meta, hidden)
        return token, hidden, (rotated, projected)

    def _choose(self, meta: Metadata, logits: jax.Array, hidden: jax.Array) -> jax.Array:
        return sampling.likeliest(logits[:, : self.vocab_size], 1, meta)[:, 0]


def names_of(model_type: object) -> Names | None:
    return next((n for start, n in _FAMILIES.items() if str(model_type).startswith(start)), None)


def is_declared(given: Mapping[str, Any]) -> bool:
    return bool(given.get("mtp_num_hidden_layers") or given.get("num_nextn_predict_layers"))


def configure(given: Mapping[str, Any], target: Config, names: Names) -> Mtp:
    """`given` is the target's own config. The head's layers have the shapes of the target's."""
    fields.expect(given, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    fields.expect(given, mtp_hybrid_override_pattern="*E")
    if given.get("num_nextn_predict_layers"):
        fields.expect(given, num_nextn_predict_layers=1)
    if given.get("mtp_layers_block_type") != ["full_attention", "moe"]:
        fields.expect(given, mtp_layers_block_type=["attention", "moe"])
    mixers = {type(layer.mixer): layer.mixer for layer in target.layers}
    attention, mlp = mixers[Attention], mixers.get(Experts) or mixers.get(Mlp)
    assert isinstance(attention, Attention)
    if mlp is None:
        raise StartupError("The model has no experts and no MLP for its head's to be like.")
    sliding_window = fields.count(given, "sliding_window", DEFAULT_WINDOW)
    ring_layout = RingLayout(attention, 1, target.rope, sliding_window)
    return Mtp(target.vocab_size, target.eps, ring_layout, mlp, names)
