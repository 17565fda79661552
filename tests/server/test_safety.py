"""Keys, origins, limits, and clients that misbehave."""

import contextlib
import gzip
import hashlib
import http.client
import json
import socket

import anthropic
import openai
import pytest

from tests.server.harness import Server, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
ENDLESS = {"prompt": "Go", "max_tokens": 100_000, "ignore_eos": True}


@contextlib.contextmanager
def opened(server, path, body):
    """A request whose answer has not been read."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", path, json.dumps(body))
        yield connection


def cached(server, key):
    messages = [{"role": "user", "content": "A secret prompt. " * 20}]
    completion = server.openai(key).chat.completions.create(
        model="any", messages=messages, max_tokens=1
    )
    return completion.usage.prompt_tokens_details.cached_tokens


def test_every_route_but_health_and_the_page_needs_a_key(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.openai("sk-wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="key"):
        locked.anthropic("sk-wrong").messages.count_tokens(model="any", messages=HELLO)
    assert (
        locked.anthropic("sk-one").messages.count_tokens(model="any", messages=HELLO).input_tokens
    )
    statuses = {
        path: locked.send(path)[0]
        for path in ("/", "/health", "/stats", "/tokenize", "/v1/responses/a")
    }
    assert list(statuses.values()) == [200, 200, 401, 401, 401]


def test_each_key_has_its_own_cache_unless_it_names_a_tenant(locked):
    keys = ["sk-one", "sk-two", "sk-env", "sk-env2", "sk-file", "sk-ada-old"]
    assert [cached(locked, key) for key in keys] == [0] * 6
    assert cached(locked, "sk-one") == cached(locked, "sk-ada-new") == 320


def test_a_stored_response_is_its_tenants_alone(locked):
    id = locked.openai("sk-ada-old").responses.create(model="any", input="Hello").id
    stranger = locked.openai("sk-one").responses
    for attempt in (
        stranger.retrieve,
        stranger.delete,
        lambda id: stranger.create(input="Hi", previous_response_id=id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(id)
    assert locked.openai("sk-ada-new").responses.retrieve(id).id == id


def test_the_log_holds_no_key_and_no_prompt(locked):
    key = {"Authorization": "Bearer sk-one"}
    assert locked.send(f"{CHAT}?secret", b'{"messages": "secret', key)[0] == 400
    assert locked.send(CHAT, b"secret", {**key, "Content-Encoding": "gzip"})[0] == 400
    with socket.create_connection(("127.0.0.1", locked.port)) as raw:
        raw.sendall(b"POST / HTTP/1.1\r\nAuthorization Bearer sk-one secret\r\n\r\n")
        assert b"400" in raw.recv(100)
    assert locked.send("/secret", headers=key)[0] == 404
    assert locked.send("/v1/responses/secret", headers=key)[0] == 404
    assert locked.send(CHAT, {"messages": [{"role": "user", "content": "secret"}]}, key)[0] == 200
    sampling, first, *requests = locked.log.splitlines()
    assert sampling == "Default sampling: greedy"
    assert first == f"Serving tiny-hybrid at {locked.url}"
    assert requests and all(line.startswith("time=") for line in requests)
    assert "secret" not in locked.log and "sk-" not in locked.log
    assert hashlib.sha256(b"sk-one").hexdigest()[:12] not in locked.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_another_origin_or_a_rebound_name_is_refused(server, headers, status):
    assert server.send(CHAT, {"messages": HELLO}, headers)[0] == status


@pytest.fixture(scope="module")
def _small(tmp_path_factory):
    flags = ["--max_queue=3", "--max_sequences=1", "--patience=0.05,0.5"]
    allowed = ["--allowed_hosts=llm.internal", "--allowed_origins=http://localhost:3000"]
    with Server(tmp_path_factory.mktemp("small"), *flags, *allowed) as server:
        yield server


@pytest.fixture
def small(_small):
    _small.say("Hi.")
    yield _small
    _small.wait_idle()
    assert "Traceback" not in _small.log


def test_named_hosts_and_origins_are_let_in(small):
    assert small.send("/v1/models", headers={"Host": "LLM.internal:80"})[0] == 200
    connection = http.client.HTTPConnection("127.0.0.1", small.port)
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "authorization"}
    connection.request("OPTIONS", CHAT, headers=asking)
    headers = connection.getresponse().headers
    assert headers["Access-Control-Allow-Origin"] == "http://localhost:3000"
    assert headers["Access-Control-Allow-Headers"] == "authorization"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"temperature": NaN}', "not a finite number"),
        (b'{"temperature": 1e999}', "not a finite number"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "more than 64 deep"),
        (b"[" * 40_000, "more than 64 deep"),
    ],
    ids=lambda value: value[:12],
)
def test_a_malformed_body_is_a_400(server, body, cause):
    status, answer = server.send(CHAT, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_half_a_surrogate_pair_becomes_a_replacement_character(server):
    assert "a\ufffdb\ufffd👋" in server.rendered([{"role": "user", "content": "a\ud83db\ud800👋"}])


def test_a_huge_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, headers={"Content-Length": str(33 << 20)})
    assert connection.getresponse().status == 413


def test_a_body_that_inflates_past_the_limit_is_refused(server):
    body = gzip.compress(b" " * (33 << 20), 1)
    assert server.send(CHAT, body, {"Content-Encoding": "gzip"})[0] == 413


def test_a_huge_text_is_not_tokenised_to_its_end(server):
    status, answer = server.send(
        CHAT, {"messages": [{"role": "user", "content": "a 1 " * 500_000}]}
    )
    assert (status, answer["error"]["message"]) == (400, "prompt is too long: over 262144 tokens")


def test_a_body_that_never_comes_times_out(small):
    connection = http.client.HTTPConnection("127.0.0.1", small.port)
    connection.request("POST", CHAT, headers={"Content-Length": "10"})
    assert connection.getresponse().status == 408


def test_a_full_queue_is_a_429(small):
    small.say(pause=0.01)
    with opened(small, "/v1/completions", {**ENDLESS, "n": 3}):
        wait_for(lambda: small.stats()["sequences"] == 3)
        with pytest.raises(openai.RateLimitError):
            small.openai().chat.completions.create(model="any", messages=HELLO)
        with pytest.raises(anthropic.RateLimitError):
            small.anthropic().messages.create(model="any", messages=HELLO, max_tokens=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot(small, stream):
    small.say(pause=0.01)
    with opened(small, "/v1/completions", {**ENDLESS, "stream": stream}):
        wait_for(lambda: small.stats()["running"])
    assert small.post("/v1/completions", prompt="Next", max_tokens=1)["choices"]


def test_a_client_that_stops_reading_loses_its_slot(small):
    small.say(pause=0.001)
    before = small.stats()["tokens_generated"]
    # Echoed scores make each first chunk bigger than the sockets' buffers.
    body = {**ENDLESS, "stream": True, "logprobs": 0, "echo": True}
    with opened(small, "/v1/completions", {**body, "prompt": [300] * 100_000}):
        wait_for(lambda: small.stats()["tokens_generated"] > before)
        small.wait_idle()
        assert small.stats()["tokens_generated"] - before < 30_000


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        (CHAT, {"messages": HELLO}, b": keep-alive"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}, b"event: ping"),
        ("/v1/responses", {"input": "Hello"}, b"event: response.in_progress"),
    ],
)
def test_a_stream_with_nothing_to_say_sends_keep_alives(small, path, body, sign):
    small.say(pause=0.01)
    with opened(small, "/v1/completions", ENDLESS):
        wait_for(lambda: small.stats()["running"])
        with opened(small, path, {**body, "stream": True}) as waiting:
            signs = (line for line in waiting.getresponse() if line.startswith(sign))
            assert [next(signs) for _ in range(3)]
