"""A command line typed for vLLM."""

import shlex

import pytest

from kapitsa_jax.cli.vllm_flags import translate
from kapitsa_jax.errors import StartupError


def ours(line):
    valued = {"port", "api_key", "served_model_name", "gpu_memory_utilization"}
    return shlex.join(translate(shlex.split(line), {"allow_no_key"}, valued))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a-model --port 1 --allow-no-key", "a-model --port=1 --allow_no_key"),
        ("--api-key --a-b=", "--api_key=--a-b="),
        ("--no-allow-no-key", "--noallow_no_key"),
        ("--max-model-len 32K --max_model_len=1.5k", "--max_context=32768 --max_context=1500"),
        ("--max-model-len -1 --dtype float", "--dtype=float32"),
        ("-tp 2 --max-num-seqs 512", "--tensor_parallel=2 --max_sequences=256"),
        ("--kv-cache-dtype fp8_e4m3", "--kv_cache_dtype=fp8_e4m3"),
        ("-q modelopt --quantization fp8", "--quantization=fp8"),
        (
            "--served-model-name a b --port=1",
            "--served_model_name=a --served_model_name=b --port=1",
        ),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            "--drafter=mtp",
        ),
        ("""--speculative-config '{"method": "dflash", "model": "a/b"}'""", "--drafter=a/b"),
        ("--language-model-only m --mm-encoder-tp-mode data", "--max_image_tokens=0 m"),
        ("--api-key ada sk-1", "--api_key=ada sk-1"),
        ("""--allowed-origins '["http://a"]'""", "--allowed_origins=http://a"),
    ],
)
def test_spellings(line, expected):
    assert ours(line) == expected


def test_a_needless_flag_gets_a_line(capsys):
    assert ours("--enable-prefix-caching m --tool-call-parser hermes --load-format=auto") == "m"
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(" is not needed: ")[0] for line in lines] == [
        *("--enable-prefix-caching", "--tool-call-parser", "--load-format")
    ]


@pytest.mark.parametrize(
    "line",
    [
        *("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype=nvfp4"),
        *("-pp 2", "--enable-lora", "--port", "--allowed-origins=*"),
        """--speculative-config '{"method": "eagle3"}'""",
    ],
)
def test_what_cannot_be_honoured_is_refused(line):
    with pytest.raises(StartupError):
        ours(line)
