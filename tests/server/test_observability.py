"""Metrics, the log, explanations and the cache view."""

import json
import os
import re
import shutil
import subprocess
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.chat.samples import write_text_files
from tests.server.harness import wait_for

CHAT = "/v1/chat/completions"


def scrape(server):
    families = text_string_to_metric_families(server.send("/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def log_line(server, id):
    line = wait_for(lambda: re.search(f"^.* id={id} .*$", server.log, re.MULTILINE))[0]
    assert server.log.count(id) == 1
    return dict(pair.split("=") for pair in line.split())


def test_metrics_count_what_was_served(server):
    server.wait_idle()
    before, salt = scrape(server), str(uuid.uuid4())
    for _ in range(2):
        body = {"prompt": list(range(480)), "max_tokens": 5, "ignore_eos": True}
        server.post("/v1/completions", cache_salt=salt, **body)
    server.send("/v1/completions", {})
    after = scrape(server)
    gained = {key: value - before.get(key, 0) for key, value in after.items()}
    assert gained["kapitsa_reused_tokens_total", "device"] == 448
    assert gained["kapitsa_computed_tokens_total",] == 480 + 32
    assert gained["kapitsa_generated_tokens_total",] == 10
    assert gained["kapitsa_first_token_seconds_count",] == 2
    assert gained["kapitsa_inter_token_seconds_count",] == 8
    assert gained["kapitsa_requests_total", "/v1/completions", "200"] == 2
    assert gained["kapitsa_requests_total", "/v1/completions", "400"] == 1
    assert (
        gained["kapitsa_lookups_total", "new"] == gained["kapitsa_lookups_total", "complete"] == 1
    )
    assert after["kapitsa_cache_bytes", "device"] == server.stats()["device_bytes"] > 0
    assert after["kapitsa_sequences", "waiting"] == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_the_metrics(server):
    server.post(CHAT, messages=turns("Hi"))
    text = server.send("/metrics")[1]
    result = subprocess.run(["promtool", "check", "metrics"], input=text, text=True)
    assert "kapitsa_first_token_seconds_bucket" in text and result.returncode == 0


def ask_chat(server, messages, salt, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = server.openai().chat.completions.create(
        model="any", messages=messages, extra_body={"cache_salt": salt}, **options
    )
    last = list(answer)[-1] if stream else answer
    return last.id, last.cache


def ask_responses(server, messages, salt, stream):
    answer = server.openai().responses.create(
        model="any", input=messages, extra_body={"cache_salt": salt}, stream=stream
    )
    last = list(answer)[-1].response if stream else answer
    return last.id, last.cache


def ask_anthropic(server, messages, salt, stream):
    answer = server.anthropic().messages.create(
        model="any",
        messages=messages,
        max_tokens=99,
        extra_body={"cache_salt": salt},
        stream=stream,
    )
    if not stream:
        return answer.id, answer.cache
    events = list(answer)
    return events[0].message.id, events[-2].cache


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_anthropic])
def test_a_response_and_its_log_line_name_the_message_that_was_edited(server, ask, stream):
    texts, salt = [f"Text number {n}. " * 60 for n in range(5)], str(uuid.uuid4())
    _, cold = ask(server, turns(*texts), salt, stream)
    assert cold == {
        "matched_tokens": 0,
        "resumed_at": 0,
        "tier": None,
        "reason": "new",
        "diverged_in": [],
    }
    texts[2] = texts[2][:450] + "An edit. " + texts[2][450:]
    _, first = ask(server, turns(*texts), salt, stream)
    assert (first["reason"], first["resumed_at"]) == ("no_checkpoint", 0)
    texts[2] = texts[2].replace("An edit. ", "A change. ")
    id, second = ask(server, turns(*texts), salt, stream)
    assert (second["reason"], second["tier"]) == ("diverged", "device")
    assert second["resumed_at"] == second["matched_tokens"] == first["matched_tokens"] > 0
    assert first["diverged_in"] == second["diverged_in"] == [{"index": 2, "role": "user"}]
    line = log_line(server, id)
    assert (line["status"], line["reason"], line["diverged_in"]) == ("200", "diverged", "2")
    assert int(line["resumed_at"]) == second["resumed_at"] < int(line["prompt_tokens"])


def test_a_block_that_spans_messages_names_them_all(server):
    salt, rest = str(uuid.uuid4()), "And so on. " * 50
    ask_chat(server, turns("A", "B", rest), salt, False)
    _, cache = ask_chat(server, turns("A", "C", rest), salt, False)
    assert cache["reason"] == "diverged"
    assert [message["index"] for message in cache["diverged_in"]][:2] == [0, 1]


def test_a_client_that_leaves_is_logged_as_such(server):
    server.say("and on " * 3000, pause=0.01)
    client = server.openai()
    with client.chat.completions.create(model="any", messages=turns("Go"), stream=True) as stream:
        id = next(stream).id
    assert log_line(server, id)["status"] == "499"


def test_a_tenant_sees_only_its_own_cache(locked):
    def ask(key, prompt):
        return locked.send("/v1/completions", {"prompt": prompt}, {"X-Api-Key": key})[1]

    def positions(key):
        tiers = locked.send("/cache", headers={"X-Api-Key": key})[1]["tiers"]
        return [node["position"] for node in tiers["device"]["checkpoints"]]

    assert locked.send("/metrics")[0] == locked.send("/cache")[0] == 401
    assert locked.send("/metrics", headers={"Authorization": "Bearer sk-one"})[0] == 200
    prompt = [7] * 2500
    answer = ask("sk-ada-old", prompt)
    assert log_line(locked, answer["id"])["tenant"] == "ada"
    assert 2496 in positions("sk-ada-new") and 2496 not in positions("sk-two")
    assert ask("sk-two", prompt)["cache"]["matched_tokens"] == 0


@pytest.mark.skipif(not shutil.which("guidellm"), reason="needs guidellm")
def test_guidellm_runs_unchanged(server, tmp_path):
    server.say()
    tokenizer, report = write_text_files(tmp_path / "model"), tmp_path / "report.json"
    (tokenizer / "config.json").unlink()  # So that no model's code is loaded.
    options = {
        "backend": f"openai_http,target={server.url}",
        "tokenizer": f"huggingface_auto,model={tokenizer}",
        "data": "synthetic_text,prompt_tokens=256,output_tokens=32",
        "profile": "concurrent,streams=2",
        "constraint": "max_requests,count=20",
        "output": f"json,path={report}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    subprocess.run(["guidellm", "run", *flags], check=True, cwd=tmp_path, env=env)
    [benchmark] = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert len(requests["successful"]) == 20 and not requests["errored"]
    assert {request["output_tokens"] for request in requests["successful"]} == {32}
    assert benchmark["metrics"]["time_to_first_token_ms"]["successful"]["median"] > 0
