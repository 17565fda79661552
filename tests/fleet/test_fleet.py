"""The recipe of docs/fleet.md: SeaweedFS, HAProxy and two replicas of the tiny hybrid."""

import contextlib
import os
import shutil
import signal
import types

import anthropic
import openai
import pytest

from tests.chat.samples import ROOT
from tests.fleet.programs import Router, Seaweed
from tests.server.harness import Server, wait_for
from tests.server.test_conversations import TINY_FLAGS

pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated"),
    pytest.mark.skipif(
        not (shutil.which("weed") and shutil.which("haproxy")), reason="needs weed and haproxy"
    ),
]

KEYS = {"ada": "sk-ada", "bob": "sk-bob"}
PROTOCOLS = ["chat", "responses", "anthropic"]
SAMPLING = {"temperature": 1, "seed": 7, "ignore_eos": True}


class Replica(Server):
    def stats(self):
        return self.send("/stats", headers={"X-Api-Key": KEYS["ada"]})[1]

    def checkpoints(self, key, tier):
        tiers = self.send("/cache", headers={"X-Api-Key": key})[1]["tiers"]
        return {node["position"] for node in tiers[tier]["checkpoints"]}

    def served(self, id):
        return f" id={id} " in self.log


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(Seaweed(tmp_path, monkeypatch))
        # The recipe's flags come first, so that the later ones can move them to this folder.
        recipe = (ROOT / "configs" / "replica.flags").read_text()
        recipe = recipe.replace("~/.config/kapitsa", str(tmp_path))
        (tmp_path / "replica.flags").write_text(recipe)
        flags = [f"--flagfile={tmp_path / 'replica.flags'}", "--model=tiny-hybrid", *TINY_FLAGS]
        # What a busy test machine measures must not decide whether the bucket is read.
        flags += [f"--remote_cache={s3.url}", "--cache_reading=always"]
        replicas = [stack.enter_context(Replica(tmp_path / n, *flags, device=None)) for n in "ab"]
        router = stack.enter_context(Router(tmp_path, [replica.port for replica in replicas]))
        s3.wait_ready()
        assert {address.ip for address in s3.listening() | router.listening()} == {"127.0.0.1"}
        yield types.SimpleNamespace(s3=s3, router=router, replicas=replicas)
    for replica in replicas:
        assert "dummy" not in replica.log and "Traceback" not in replica.log


class Talk:
    """One conversation through the router."""

    def __init__(self, router, protocol, key, session):
        self.protocol, self.key, self.messages = protocol, key, []
        header = {"anthropic": "X-Claude-Code-Session-Id", "responses": "Session-Id"}
        options = {"api_key": key, "max_retries": 0, "timeout": 240}
        options["default_headers"] = {header.get(protocol, "X-Session-Id"): session}
        if protocol == "anthropic":
            self.client = anthropic.Anthropic(base_url=router.url, **options)
        else:
            self.client = openai.OpenAI(base_url=f"{router.url}/v1", **options)

    def say(self, text):
        self.messages += [{"role": "assistant", "content": "Go on."}] * bool(self.messages)
        self.messages.append({"role": "user", "content": text})
        self.last = self.ask()
        return self.last

    def ask(self, salt=""):
        """Gives the answer's id, what it says, and its `cache` field."""
        common = {"model": "any", "extra_body": {**SAMPLING, "cache_salt": salt}}
        if self.protocol == "chat":
            answer = self.client.chat.completions.create(
                messages=self.messages, max_tokens=12, logprobs=True, top_logprobs=3, **common
            )
            said = answer.choices[0].logprobs
        elif self.protocol == "responses":
            answer = self.client.responses.create(
                input=self.messages, max_output_tokens=12, **common
            )
            said = [item.content for item in answer.output]
        else:
            answer = self.client.messages.create(messages=self.messages, max_tokens=12, **common)
            said = answer.content
        assert said
        return types.SimpleNamespace(id=answer.id, said=said, cache=answer.cache)


def talk_on(fleet, replica, protocol, key):
    """A conversation whose session the router sends to this replica."""
    for session in range(30):
        talk = Talk(fleet.router, protocol, key, f"{protocol}-{session}")
        id = talk.say("Hi").id
        wait_for(lambda id=id: any(each.served(id) for each in fleet.replicas))
        if replica.served(id):
            talk.messages.clear()
            return talk
    raise AssertionError("the router uses one replica only")


def test_conversations_outlive_their_replica(fleet):
    doomed, survivor = fleet.replicas
    talks = [talk_on(fleet, doomed, p, key) for p in PROTOCOLS for key in KEYS.values()]
    for talk in talks:
        # Both tenants say the same. Each protocol's checkpoints lie at positions of their own.
        length = 200 + 300 * PROTOCOLS.index(talk.protocol)
        assert talk.say((f"{talk.protocol} " * 200)[:length]).cache["matched_tokens"] == 0
        assert talk.say("And what else? " * 4).cache["tier"] == "device"
    private, prying = (talk_on(fleet, doomed, "chat", key) for key in KEYS.values())
    private.say("Ada's own. " * 100)
    saved = {talk: talk.ask().cache["resumed_at"] for talk in (*talks, private)}
    stored = next(talk for talk in talks if talk.protocol == "responses")
    follow_up = {"model": "any", "input": "Hm", "previous_response_id": stored.last.id}
    stored.client.responses.create(max_output_tokens=1, **follow_up)
    assert all(doomed.served(talk.last.id) for talk in saved)
    wait_for(lambda: all(at in doomed.checkpoints(t.key, "remote") for t, at in saved.items()))

    os.killpg(doomed.process.pid, signal.SIGKILL)
    doomed.process.wait()

    assert prying.say("Ada's own. " * 100).cache["matched_tokens"] == 0
    for talk, position in saved.items():
        again = talk.ask()
        assert (again.cache["tier"], again.cache["reason"]) == ("remote", "complete")
        assert again.cache["resumed_at"] == position and again.said == talk.last.said
    for talk in talks[::2]:
        warm, cold = talk.say("And then? " * 10), talk.ask(salt="cold")
        assert warm.cache["resumed_at"] > 0 == cold.cache["resumed_at"] and warm.said == cold.said
    with pytest.raises(openai.NotFoundError) as caught:
        stored.client.responses.create(max_output_tokens=1, **follow_up)
    assert caught.value.code == "previous_response_not_found"
    assert survivor.stats()["reused_remote"] == sum(saved.values())


def test_no_request_fails_while_a_replica_drains(tmp_path):
    flags = [f"--api_key={KEYS['ada']}", "--disk_cache_gib=0"]
    with (
        Replica(tmp_path / "a", *flags) as leaving,
        Replica(tmp_path / "b", *flags) as staying,
        Router(tmp_path, [leaving.port, staying.port]) as router,
    ):
        fleet = types.SimpleNamespace(router=router, replicas=[leaving, staying])
        talk = talk_on(fleet, leaving, "chat", KEYS["ada"])
        leaving.say(pause=0.01)
        options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}, "stream": True}
        stream = talk.client.completions.create(model="any", prompt="Go", **options)
        leaving.engine.suspend()  # So that the drain lasts until the checks are done.
        try:
            leaving.process.terminate()
            wait_for(lambda: "Draining" in leaving.log)
            id = talk.say("A long document. " * 5000).id
        finally:
            leaving.engine.resume()
        wait_for(lambda: staying.served(id))
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert leaving.process.wait(60) == 0
        staying.url = f"http://127.0.0.1:{router.metrics_port}"
        assert 'server="replica2"' in staying.send("/metrics")[1]
