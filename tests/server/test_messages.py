"""Anthropic Messages, through the official SDK."""

import uuid

import anthropic
import pytest

from tests.chat.samples import WRITE, xml_call

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "write", "description": "Writes a file.", "input_schema": WRITE}]
FILE = {"content": "    indented\n\n", "path": "007", "mode": 420}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def ask(messages=HELLO, **options):
        options = {"model": "claude-any", "max_tokens": 500, "messages": messages, **options}
        if request.param == "whole":
            return server.anthropic().messages.create(**options)
        with server.anthropic().messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def count(server, messages, **options):
    return (
        server.anthropic()
        .messages.count_tokens(model="any", messages=messages, **options)
        .input_tokens
    )


def long_text():
    return f"{uuid.uuid4()} " + "and so on " * 200


def test_a_reply_and_its_usage(server, ask):
    system = long_text()
    cold, warm = ask(system=system), ask(system=system)
    assert [(block.type, block.text) for block in cold.content] == [("text", "Hello there.")]
    assert (cold.role, cold.stop_reason, cold.usage.cache_read_input_tokens) == (
        "assistant",
        "end_turn",
        0,
    )
    assert cold.usage.input_tokens == count(server, HELLO, system=system)
    assert warm.usage.input_tokens + warm.usage.cache_read_input_tokens == cold.usage.input_tokens
    assert warm.usage.input_tokens < 128


def test_thinking_text_and_calls_come_as_blocks_and_go_back_as_they_came(server, ask):
    server.say(
        f"Plan.\n</think>\n\nOn it.\n{xml_call('write', **FILE)}\n{xml_call('write', path='b')}"
    )
    message = ask(tools=TOOLS, thinking=THINKING)
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Plan.", "On it.", "tool_use")
    assert thinking.signature
    assert (first.name, list(first.input.items()), second.input) == (
        "write",
        list(FILE.items()),
        {"path": "b"},
    )
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": c.input["path"]}
        for c in (second, first)
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    cue = "Plan.\n</think>\n\nOn it.\n" + xml_call("write", **FILE)
    server.say("Not as sent.", cued={cue: "As sent."})
    assert ask(history, tools=TOOLS).content[0].text == "As sent."
    server.say(cued={">007</tool_response>": "Out of order.", ">b</tool_response>": "In order."})
    assert ask(history, tools=TOOLS).content[0].text == "In order."


def test_stop_reasons(server, ask):
    stopped = ask(stop_sequences=["there"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello ",
        "stop_sequence",
        "there",
    )
    assert ask(max_tokens=1).stop_reason == "max_tokens"
    full = ask(
        [{"role": "user", "content": "the " * 8100}],
        max_tokens=9000,
        extra_body={"ignore_eos": True},
    )
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_last_assistant_message_is_continued(server, ask):
    server.say(cued={"<|im_end|>": "A new turn.", "It is": " four."})
    assert ask([*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == " four."


def test_a_billing_header_is_left_out(server, ask):
    text = {"type": "text", "text": long_text()}

    def usage(number):
        return ask(
            system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}, text]
        ).usage

    assert usage(1).input_tokens == count(server, HELLO, system=[text])
    assert usage(2).input_tokens < 128


def test_a_late_system_message_keeps_what_came_before_it(server, ask):
    history = [{"role": "user", "content": long_text()}, {"role": "assistant", "content": "Yes."}]
    before = ask(history[:1]).usage.input_tokens
    after = ask([*history, {"role": "system", "content": "Hurry."}, *HELLO])
    assert after.usage.cache_read_input_tokens > before - 128


def test_cache_control_places_a_checkpoint(server, ask):
    def reused(control):
        fixed = {"type": "text", "text": long_text(), **control}
        for _ in range(2):
            message = ask(system=[fixed, {"type": "text", "text": long_text()}])
        return message.usage.cache_read_input_tokens

    assert reused({"cache_control": {"type": "ephemeral"}}) >= 576
    assert reused({}) == 0


def test_a_reminder_beside_a_result_keeps_the_reasoning_and_a_users_words_do_not(server, ask):
    thought = {"type": "thinking", "thinking": "An old thought.", "signature": "s"}
    call = {"type": "tool_use", "id": "a", "name": "write", "input": {}}
    picture = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:1/a.png"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [picture]}
    server.say("dropped", cued={"An old thought.": "kept"})
    for text, fate in (("<system-reminder>Hi</system-reminder>", "kept"), ("Stop!", "dropped")):
        beside = [result, {"type": "text", "text": text}]
        history = [
            *HELLO,
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": beside},
        ]
        assert ask(history, tools=TOOLS).content[0].text == fate


def test_hosted_tools_and_context_management_are_passed_over(server, ask):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    extra = {"context_management": {"edits": []}, "output_config": {"effort": "high"}}
    usage = ask(tools=[*TOOLS, hosted], extra_body=extra).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == count(server, HELLO, tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long"),
        ({"messages": []}, "messages must not be empty"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "audio"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
                ]
            },
            "Nobody asked",
        ),
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
    ],
)
def test_errors_have_anthropics_shape(ask, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        ask(**options)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("way", ["search result", "reference", "definition"])
def test_a_tool_that_comes_later_is_announced_there_and_keeps_the_cache(server, ask, way):
    late = {"name": "late", "input_schema": {"properties": {"code": {"type": "string"}}}}
    system, search = long_text(), {"type": "tool_use", "id": "a", "name": "write", "input": {}}
    before = ask(system=system, tools=TOOLS).usage.input_tokens
    found = [{"type": "tool_reference", "tool_name": "late"}] if way == "search result" else "None."
    history = [
        *HELLO,
        {"role": "assistant", "content": [search]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}],
        },
    ]
    if way != "search result":
        tool = {
            "type": f"tool_{way}",
            **({"name": "late"} if way == "reference" else {"definition": late}),
        }
        history.append({"role": "system", "content": [{"type": "tool_addition", "tool": tool}]})
    server.say("Unseen.", cued={'{"code": {"type": "string"}}': xml_call("late", code="7")})
    deferred = [{**late, "defer_loading": True}] * (way != "definition")
    message = ask(history, system=system, tools=[*deferred, *TOOLS])
    assert message.content[0].input == {"code": "7"}
    assert message.usage.cache_read_input_tokens > before - 128
