"""The tokenizer and template of the presets, which come with neither: one token a byte."""

from pathlib import Path

import tokenizers

from kapitsa_jax.chat.tokenizer import CALL, END_CALL, END_THINK, THINK, byte_alphabet

TEMPLATE = Path(__file__).with_suffix(".jinja")
END_OF_TURN = "<|im_end|>"


def byte_tokenizer() -> tokenizers.Tokenizer:
    vocabulary = {character: byte for byte, character in enumerate(byte_alphabet())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", END_OF_TURN])
    tags = [THINK, END_THINK, CALL, END_CALL, "<tool_response>", "</tool_response>"]
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    return backend
