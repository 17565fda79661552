"""Completions, `/tokenize` and `/detokenize`."""

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK, about Completions.


def complete(server, prompt="Once upon", **options):
    return server.openai().completions.create(model="any", prompt=prompt, **options)


def test_text_and_its_ids_are_the_same_prompt(server):
    server.say()
    ids = server.post("/tokenize", prompt="<|im_start|>Grüße")["tokens"]
    assert server.post("/detokenize", tokens=ids)["prompt"] == "<|im_start|>Grüße"
    options = {"seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    by_text, by_ids = (complete(server, prompt, **options) for prompt in ("<|im_start|>Grüße", ids))
    assert by_text.choices == by_ids.choices
    assert (by_ids.usage.prompt_tokens, by_ids.usage.completion_tokens) == (len(ids), 16)


def test_tags_are_plain_text(server):
    server.say(" <think>a</think> <tool_call>\n")
    assert complete(server).choices[0].text == " <think>a</think> <tool_call>\n"


def test_a_batch_of_prompts_with_n(server):
    server.say(cued={"one": "1", "two": "2"})
    choices = complete(server, ["one", "two"], n=2, echo=True).choices
    assert [(choice.index, choice.text) for choice in choices] == list(
        enumerate(["one1", "one1", "two2", "two2"])
    )


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("prompt", ["a", "the quick brown fox " * 40])
def test_echo_scores_the_prompt_the_same_streamed_or_not(server, prompt, max_tokens):
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 0}
    completion = complete(server, prompt, **options)
    [whole] = completion.choices
    logprobs = whole.logprobs
    assert whole.text.startswith(prompt)
    assert len(logprobs.token_logprobs) == len(logprobs.tokens) == completion.usage.total_tokens
    assert logprobs.token_logprobs[0] is None and None not in logprobs.token_logprobs[1:]
    assert all(
        whole.text.startswith(t, at)
        for t, at in zip(logprobs.tokens, logprobs.text_offset, strict=True)
    )
    chunks = [chunk.choices[0] for chunk in complete(server, prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for field, values in logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, field)] == values


def test_ignore_eos_goes_past_the_stop_token(server):
    assert complete(server, max_tokens=40).usage.completion_tokens < 40
    assert (
        complete(server, max_tokens=40, extra_body={"ignore_eos": True}).usage.completion_tokens
        == 40
    )


def test_a_prompt_of_480_tokens_reuses_448(server):
    prompt = list(range(1000, 1480))
    reused = [complete(server, prompt).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert reused == [0, 448]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [4096]}, "outside the vocabulary"),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"prompt": [2**31]}, "outside the vocabulary"),
        ({"prompt": [2**40]}, "outside the vocabulary"),
        ({"prompt": [5, True]}, "an array of token ids"),
        ({"prompt": [-1, False]}, "an array of token ids"),
        ({"prompt": [5, 1.0]}, "an array of token ids"),
        ({"prompt": [1, "a"]}, "prompt must be"),
        ({"prompt": [1] * 8192}, "too long"),
        ({"prompt": ["a"] * 257}, "at most 256"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"best_of": 3}, "best_of is not supported"),
    ],
)
def test_bad_requests_name_their_cause(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(server, **options)
