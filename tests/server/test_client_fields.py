"""Budgets, stops, formats and log-probabilities, in each protocol that has them."""

import json

import pytest

from tests.chat.samples import xml_call
from tests.server.test_tool_calls import HELLO, clients

CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{path}" for path in ("chat/completions", "completions", "responses", "messages")
)
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}


def ids_of(server, text):
    return server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]


def events(server, path, **body):
    lines = server.post(path, stream=True, **body).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def said_in_all_protocols(server, effort="none", **extra):
    """The reasoning and the content, on which all agree, plain and streamed."""
    [said] = {client.ask(effort=effort, extra_body=extra)[:2] for client in clients(server)}
    return said


@pytest.mark.parametrize("schema", [None, {"regex": "Done."}])
def test_a_budget_closes_the_reasoning_and_an_answer_follows(server, schema):
    thought = ids_of(server, "one two three " * 30)
    # The model would go on, in the places of the forced tokens too.
    server.say([*thought[: 20 + len(ids_of(server, "\n</think>"))], *ids_of(server, "\n\nDone.")])
    kept = server.post("/detokenize", tokens=thought[:20])["prompt"].strip()
    said = said_in_all_protocols(
        server, "high", thinking_token_budget=20, structured_outputs=schema
    )
    assert said == (kept, "Done.")
    own = {"type": "enabled", "budget_tokens": 20}
    blocks = server.post(MESSAGES, messages=HELLO, max_tokens=99, thinking=own)["content"]
    assert (blocks[0]["thinking"], blocks[1]["text"]) == said
    for fields in ({"thinking": own}, {"reasoning": {"max_tokens": 20}}):
        message = server.post(CHAT, messages=HELLO, **fields)["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == said


def test_a_budget_leaves_an_answer_alone(server):
    answer = "one two three " * 9 + "end"
    server.say(f"Hm.\n</think>\n\n{answer}")
    assert said_in_all_protocols(server, "high", thinking_token_budget=12) == ("Hm.", answer)
    server.say(answer)
    assert said_in_all_protocols(server, thinking_token_budget=0) == ("", answer)


def test_the_switches_for_reasoning_in_chat(server):
    def prompt(**fields):
        return server.rendered(HELLO, **fields)

    on, off = prompt(reasoning_effort="high"), prompt(reasoning_effort="none")
    assert on != off
    for switch, expected in ((True, on), (False, off)):
        assert expected == prompt(enable_thinking=switch) == prompt(thinking=switch)
        assert expected == prompt(thinking={"type": "enabled" if switch else "disabled"})
        assert expected == prompt(reasoning={"enabled": switch}) == prompt(reasoning=switch)
        assert expected == prompt(reasoning={"effort": "low" if switch else "none"})
    server.say("Hm.\n</think>\n\nYes.")
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        [hidden] = {
            client.ask(effort="high", extra_body=fields)[:2] for client in clients(server)[:2]
        }
        assert hidden == ("", "Yes.")


def test_stop_token_ids_and_min_tokens(server):
    [comma] = ids_of(server, ",")
    server.say("Yes, and no")
    assert said_in_all_protocols(server, stop_token_ids=[comma]) == ("", "Yes")
    assert server.send(CHAT, {"messages": HELLO, "stop_token_ids": [10**6]})[0] == 400

    def completed(**fields):
        return server.post(TEXT, prompt="a", max_tokens=40, return_token_ids=True, **fields)[
            "choices"
        ][0]

    assert len(completed()["token_ids"]) < 20 < len(completed(min_tokens=20)["token_ids"])
    assert completed(stop="Yes")["text"] == ""
    assert completed(stop="Yes", min_tokens=4)["text"] == "Yes, and no"


@pytest.mark.parametrize("ending", ["invalid", "limit", "stop token"])
def test_a_broken_call_is_never_handed_over_as_sound(server, ending):
    call = xml_call("shell", cmd="rm a,b")
    fields = {"max_tokens": 99, "enable_thinking": False}
    if ending == "invalid":
        server.say(call.replace("</parameter>", "</parameter>\n<parameter="))
    else:
        server.say(call)
        fields["max_tokens"] = (
            len(ids_of(server, call.partition(",")[0])) if ending == "limit" else 99
        )
        fields["stop_token_ids"] = ids_of(server, ",") if ending == "stop token" else []
    schema = {"properties": {"cmd": {"type": "string"}}}
    tools = [{"name": "shell", "input_schema": schema}]
    message = server.post(MESSAGES, messages=HELLO, tools=tools, **fields)
    block = message["content"][0]
    assert all(each["type"] == "text" for each in message["content"])
    assert "rm a" in block["text"] and message["stop_reason"] != "tool_use"
    fields |= {
        "input": HELLO,
        "tools": [{"type": "function", "name": "shell", "parameters": schema}],
    }
    done = [e["item"] for e in events(server, RESPONSES, **fields) if "item.done" in e["type"]]
    for item in (done[0], server.post(RESPONSES, **fields)["output"][0]):
        assert (item["type"], item["status"]) == ("function_call", "incomplete")


@pytest.mark.parametrize(
    ("format", "allowed"),
    [
        ({"choice": ["yes", "yes, é"]}, {"yes", "yes, é"}),
        ({"regex": "a[bc]"}, {"ab", "ac"}),
        ({"grammar": 'root ::= "x" | "y"'}, {"x", "y"}),
        ({"json": '{"enum": [1, 2]}'}, {"1", "2"}),
    ],
)
def test_structured_outputs(server, format, allowed):
    server.say("Whatever")
    assert said_in_all_protocols(server, structured_outputs=format, seed=1, tools=[])[1] in allowed
    assert server.post(TEXT, prompt="a", structured_outputs=format)["choices"][0]["text"] in allowed


def test_response_format_in_completions_and_with_llama_cpps_schema(server):
    server.say("Whatever")
    schema = {"const": {"a": 1}}
    for format in (
        {"type": "json_object", "schema": schema},
        {"type": "json_schema", "json_schema": {"schema": schema}},
    ):
        assert (
            server.post(TEXT, prompt="a", response_format=format)["choices"][0]["text"]
            == '{"a": 1}'
        )
        chat = server.post(CHAT, messages=HELLO, response_format=format, enable_thinking=False)
        assert chat["choices"][0]["message"]["content"] == '{"a": 1}'
    both = {"prompt": "a", "response_format": format, "structured_outputs": {"regex": "a"}}
    assert server.send(TEXT, both)[0] == 400


def test_a_custom_tools_grammar_is_enforced(server):
    server.say(xml_call("pick", input="green"))
    format = {"type": "grammar", "syntax": "regex", "definition": "red|blue"}
    tools = [{"type": "custom", "name": "pick", "format": format}]
    choice = {"type": "custom", "name": "pick"}
    answer = server.post(
        RESPONSES, input=HELLO, tools=tools, tool_choice=choice, enable_thinking=False
    )
    assert answer["output"][0]["input"] in ("red", "blue")


def test_the_prompts_ids_and_log_probabilities(server):
    ids = server.post("/tokenize", messages=HELLO)["tokens"]
    echoed = server.post(TEXT, prompt=ids, echo=True, logprobs=0, max_tokens=0)["choices"][0]
    asked = {"prompt_logprobs": 0, "return_token_ids": True}
    for found in (
        server.post(CHAT, messages=HELLO, **asked),
        events(server, CHAT, messages=HELLO, **asked)[0],
        server.post(TEXT, prompt=[[5], ids], **asked)["choices"][1],
        events(server, TEXT, prompt=ids, **asked)[0]["choices"][0],
    ):
        assert found["prompt_token_ids"] == ids
        scores = zip(found["prompt_logprobs"], ids, strict=True)
        assert [s and s[str(id)]["logprob"] for s, id in scores] == echoed["logprobs"][
            "token_logprobs"
        ]


def test_log_probabilities_in_responses_are_those_of_the_text(server):
    server.say("Hm.\n</think>\n\nYes,  café.")
    fields = {"enable_thinking": True, "seed": 3}
    chat = server.post(CHAT, messages=HELLO, logprobs=True, **fields)["choices"][0]["logprobs"]
    fields |= {"input": HELLO, "include": ["message.output_text.logprobs"]}
    found = server.post(RESPONSES, **fields)["output"][1]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in found).decode() == "Yes,  café."
    assert found == chat["content"][-len(found) - 1 : -1]
    deltas = (e for e in events(server, RESPONSES, **fields) if "output_text.delta" in e["type"])
    assert [entry for delta in deltas for entry in delta["logprobs"]] == found


def test_a_documents_title_and_context_reach_the_model(server):
    server.say("No.", cued={"Title: Plan\nContext: A draft\n\nDig.": "Yes."})
    source = {"type": "text", "data": "Dig."}
    document = {"type": "document", "source": source, "title": "Plan", "context": "A draft"}
    body = {"max_tokens": 9, "messages": [{"role": "user", "content": [document]}]}
    assert server.post(MESSAGES, **body)["content"][0]["text"] == "Yes."
    document["citations"] = {"enabled": True}
    assert "citations is not supported" in server.send(MESSAGES, body)[1]["error"]["message"]


def test_a_system_message_may_be_cleared_by_the_next_user_message(server):
    server.say("Gone.", cued={"Hurry": "There."})
    messages = [*HELLO, {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}]
    for more, answer in (
        ([], "There."),
        ([{"role": "assistant", "content": "a"}, *HELLO], "Gone."),
    ):
        reply = server.post(MESSAGES, max_tokens=9, messages=messages + more)
        assert reply["content"][0]["text"] == answer


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (MESSAGES, {"type": "document", "source": PDF}),
        (MESSAGES, {"type": "image", "source": PDF}),
        (CHAT, {"type": "file", "file": {"file_data": "JVBERg=="}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (CHAT, {"type": "image_url", "image_url": {"url": "photo.png"}}),
        (RESPONSES, {"type": "input_file", "file_data": "JVBERg=="}),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
    ],
)
def test_an_unreadable_attachment_is_refused_only_when_the_user_has_just_sent_it(
    server, path, part
):
    server.say("Missed.", cued={"left out: this server cannot read it]": "Told."})
    sent = {"role": "user", "content": [part]}
    beside_a_result = {
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, part]},
        ],
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "a", "content": ""},
            sent,
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": ""},
            sent,
        ],
    }[path]

    def send(*messages):
        key = "input" if path == RESPONSES else "messages"
        return server.send(path, {key: messages, "max_tokens": 9, "enable_thinking": False})

    status, answer = send(sent)
    assert status == 400 and "[0].content[0]" in answer["error"]["message"]
    for status, answer in (send(sent, *HELLO), send(*HELLO, *beside_a_result)):
        assert status == 200 and '"Told."' in json.dumps(answer)


def test_a_checkpoint_without_sampling_gets_its_makers_and_a_preset_does_not(server, locked):
    assert "Default sampling: temperature 0.6, top_k 20, top_p 0.95 (as" in server.log
    answer = server.post(RESPONSES, input=HELLO)
    assert (answer["temperature"], answer["top_p"]) == (0.6, 0.95)
    assert "Default sampling: greedy\n" in locked.log


def test_each_streamed_choice_has_its_own_prompts_ids_once(server):
    server.say('"prompt_token_ids":null')
    prompts = [[0, 1, 300], [7] * 200, list(b'"prompt_token_ids":null')]
    chunks = events(server, TEXT, prompt=prompts, n=2, echo=True, return_token_ids=True)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index in range(6):
        first, *rest = (choice for choice in choices if choice["index"] == index)
        assert first["prompt_token_ids"] == prompts[index // 2]
        assert rest and not any("prompt_token_ids" in choice for choice in rest)
