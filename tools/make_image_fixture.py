"""Writes a checkpoint with a vision tower, and what transformers makes of a prompt with images.

    python tools/make_image_fixture.py
    python tools/make_image_fixture.py --config=config.json --device=cuda --output=DIR

The first form rewrites tests/fixtures/qwen3.5-vision; the second writes a full-size shape. Needs
torch, Pillow and transformers 5.17 or later. `reference.npz` is as in make_fixtures.py, for a
prompt and its greedy reply, and also holds:

    prompt_length  []                  where the reply starts
    image_0, ...   [height, width, 3]  the prompt's images, before preprocessing
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import make_fixtures
import numpy as np
import PIL.Image
import torch
import transformers

CONFIG = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "image_token_id": 500,
    "video_token_id": 501,
    "vision_start_token_id": 502,
    "vision_end_token_id": 503,
    "text_config": make_fixtures.QWEN_TEXT
    | {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_value_heads": 2,
        "tie_word_embeddings": True,
        # Every axis gets frequencies that are fast enough to matter, and time gets the last ones.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [7, 5, 4],
        },
    },
    "vision_config": {
        "depth": 2,
        "hidden_size": 48,
        "intermediate_size": 56,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 49,
    },
}
LEAST_CELLS, MOST_CELLS = 6, 150
# Height and width in cells, each with the tokens of text before it. The images are scaled up, kept,
# rounded, one cell high and scaled down, and the second directly follows the first.
IMAGES = [(1.2, 1.6, 5), (8, 8, 0), (11.4, 3.7, 40), (1, 9, 3), (12.5, 17.2, 20)]
REPLY = 12


def random_model(settings: dict[str, Any], device: str) -> Any:
    model = make_fixtures.random_model(settings, device)
    for name, weight in model.model.visual.named_parameters():
        if "norm" in name and name.endswith("weight"):
            weight.copy_((weight + 1).bfloat16())  # These do not add one themselves.
        elif "patch_embed" in name and weight.ndim > 1:
            weight.copy_((weight * (weight.shape[-1] / weight[0].numel()) ** 0.5).bfloat16())
        elif "pos_embed" in name:
            weight.mul_(4)
    return model


def write(settings: dict[str, Any], folder: Path, device: str, scale: int) -> None:
    model, random = random_model(settings, device), np.random.default_rng(0)
    config, patch = model.config, model.config.vision_config.patch_size
    cell = 2 * patch
    area = (scale * cell) ** 2
    processor = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": LEAST_CELLS * area, "longest_edge": MOST_CELLS * area},
        patch_size=patch,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.25, 0.35],
    )
    images = [
        random.integers(256, size=(int(h * scale * cell), int(w * scale * cell), 3), dtype=np.uint8)
        for h, w, _ in IMAGES
    ]
    seen = processor(images=list(map(PIL.Image.fromarray, images)), return_tensors="pt").to(device)
    prompt = []
    for (_, _, text), grid in zip(IMAGES, seen["image_grid_thw"], strict=True):
        prompt += [*random.integers(500, size=text), config.vision_start_token_id]
        prompt += [config.image_token_id] * (int(grid.prod()) // 4) + [config.vision_end_token_id]
    prompt += list(random.integers(500, size=30))

    asked = torch.tensor([prompt], device=device)
    kinds = (asked == config.image_token_id).int()
    greedy = {"max_new_tokens": REPLY, "do_sample": False}
    tokens = model.generate(asked, mm_token_type_ids=kinds, **seen, **greedy)[0]
    kinds = torch.nn.functional.pad(kinds, (0, REPLY))
    model.forward = functools.partial(model.forward, mm_token_type_ids=kinds, **seen)
    make_fixtures.write_reference(model, tokens.cpu().numpy(), folder)
    arrays = dict(np.load(folder / "reference.npz"), prompt_length=len(prompt))
    np.savez(folder / "reference.npz", **arrays, **{f"image_{i}": a for i, a in enumerate(images)})
    config.text_config.dtype = torch.bfloat16
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config", type=Path, help="a config.json to write a checkpoint of")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    if args.config and not args.output:
        parser.error("--config needs --output")
    make_fixtures.use_plain_torch()
    settings = json.loads(args.config.read_bytes()) if args.config else CONFIG
    folder = args.output or make_fixtures.FIXTURES / "qwen3.5-vision"
    write(settings, folder, args.device, scale=3 if args.config else 1)  # Several tiles on a GPU.


if __name__ == "__main__":
    main()
