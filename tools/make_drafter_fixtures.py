"""Writes tiny drafters for a fixture of make_fixtures.py, each with what its reference drafts.

    python tools/make_drafter_fixtures.py

Needs dflash 0.1.0 with the torch and transformers that it pins, and nothing of this project.
DFlash and DFlash2 are written and run by that package. transformers has no MTP head, so that one is
its Qwen3.5 layers, wired as in vLLM's qwen3_5_mtp.py and fed as in its llm_base_proposer.py.

Each `reference.npz` holds, in float32:

    tokens  [n]                  the sequence
    ends    [cases]              where the newest token stands; the target has read those before it
    drafts  [cases, most]        what the drafter proposes after it, greedily
    logits  [cases, most, 32]    its logits for the first 32 ids
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
TARGET = FIXTURES / "qwen3.5-text"
WINDOW = 64
ENDS = (1, 5, 16, 17, 50, 63, 64, 65, 100, 128, 129, 290)
KEPT = 32

SHARED = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_target_layers": 4,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "use_sliding_window": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
DFLASH = SHARED | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 500, "target_layer_ids": [0, 2]},
}
# As in the published ones, a short block that sees all of itself. The rest is the rarer options.
DFLASH2 = SHARED | {
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 50,
    "is_causal": False,
    "dflash_config": {
        "block_size": 8,
        "mask_token_id": 0,
        "target_layer_ids": [3, 1],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 8,
        "selector_top_k": 16,
        "input_embedding_scale": 2.0,
        "output_multiplier": 0.5,
        "final_logit_softcapping": 3.0,
    },
}


def randomise(model: torch.nn.Module, norm_offset: float) -> None:
    """Seeded weights that bfloat16 holds exactly, sized so that a fault in any of them shows."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        values = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            values = values * 0.2 + (1.5 if "self_attn" in name else 1.0) - norm_offset
        elif name.endswith(("base_kernel", "codebook.weight")):
            values *= 0.5
        else:
            values *= weight.shape[-1] ** -0.5
        weight.copy_(values.bfloat16())


def write_reference(folder: Path, tokens: torch.Tensor, cases: list[Any]) -> None:
    drafts, logits = (torch.cat(column).numpy() for column in zip(*cases, strict=True))
    arrays = {"tokens": tokens[0].numpy(), "ends": ENDS, "drafts": drafts}
    arrays = {name: np.array(values, np.int32) for name, values in arrays.items()}
    np.savez(folder / "reference.npz", logits=logits[..., :KEPT], **arrays)


def write_dflash(kind: Any, given: Any, target: Any, tokens: torch.Tensor, folder: Path) -> None:
    written = kind(transformers.Qwen3Config(**given))
    randomise(written, norm_offset=0)
    written.bfloat16().save_pretrained(folder)
    # Given the codebooks' names, the package's loader would add ".weight" to them a second time.
    model = kind.from_pretrained(folder, dtype=torch.float32, key_mapping={}).eval()
    states = target(tokens, output_hidden_states=True).hidden_states
    context = extract_context_feature(states, model.target_layer_ids)
    scale = given["dflash_config"].get("input_embedding_scale", 1.0)
    cases = []
    for end in ENDS:
        start = max(end - WINDOW, 0)  # Here, unlike in the package, full attention has a window.
        block = torch.full((1, model.block_size), model.mask_token_id)
        block[0, 0] = tokens[0, end]
        hidden = model(
            target_hidden=context[:, start:end],
            noise_embedding=target.get_input_embeddings()(block) * scale,
            position_ids=torch.arange(start, end + model.block_size)[None],
        )[:, 1:]
        drafts = model.compute_logits(hidden, target.lm_head).argmax(-1)
        if kind is DFlash2DraftModel:
            likeliest, drafts = drafts, model.propose(hidden, block[:, 0], target.lm_head, 0.0)[0]
            print(f"The selector changed {(likeliest != drafts).sum()} drafts.")
        cases.append((drafts, target.lm_head(hidden)))
    write_reference(folder, tokens, cases)


class Mtp(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        layer = qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))
        self.layers = torch.nn.ModuleList([layer])
        self.norm, self.pre_fc_norm_hidden, self.pre_fc_norm_embedding = (
            qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, angles: Any) -> torch.Tensor:
        halves = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        causal = torch.full((hidden.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        x = self.fc(torch.cat(halves, dim=-1))
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=causal))


def write_mtp(target: Any, tokens: torch.Tensor, folder: Path) -> None:
    """Writes the head alone: a shard to put beside the target's."""
    model = Mtp(target.config).eval()
    randomise(model, norm_offset=1)
    folder.mkdir(parents=True)
    tensors = {f"mtp.{name}": weight.bfloat16() for name, weight in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "mtp.safetensors")
    final = target.model(tokens).last_hidden_state
    cases = []
    for end in ENDS:
        start = max(end - WINDOW, 0)
        # The tokens move one place to the left; positions and hidden states stay.
        ids, hidden, logits = tokens[:, start + 1 : end + 1], final[:, start:end], []
        for _ in range(3):
            positions = torch.arange(start, start + ids.shape[1]).expand(3, 1, -1)
            angles = target.model.rotary_emb(hidden, positions)
            last = model(target.get_input_embeddings()(ids), hidden, angles)[:, -1:]
            logits.append(target.lm_head(last))
            ids, hidden = torch.cat([ids, logits[-1].argmax(-1)], 1), torch.cat([hidden, last], 1)
        cases.append((ids[:, -3:], torch.cat(logits, 1)))
    write_reference(folder, tokens, cases)


def main() -> None:
    torch.set_grad_enabled(False)
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).eval()
    tokens = torch.tensor(np.random.default_rng(0).integers(512, size=(1, max(ENDS) + 1)))
    output = FIXTURES / "drafters"
    shutil.rmtree(output, ignore_errors=True)
    write_dflash(DFlashDraftModel, DFLASH, target, tokens, output / "dflash")
    write_dflash(DFlash2DraftModel, DFLASH2, target, tokens, output / "dflash2")
    write_mtp(target, tokens, output / "mtp")


if __name__ == "__main__":
    main()
