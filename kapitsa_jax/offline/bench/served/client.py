"""An HTTP client that notes when each token arrives."""

import asyncio
import dataclasses
import json
import time
import uuid
from collections.abc import Callable
from typing import Any

import aiohttp

from kapitsa_jax.interface.requests import Sampling
from kapitsa_jax.offline.bench.workload import TOP_P, Prompts

_BYTES = 256  # Every vocabulary has these ids, and the server does not say how large its own is.
_WORDS = ["the", "ferry", "leaves", "when", "wind", "falls", "and", "bread", "comes", "late"]
# Overrides the model's own sampling defaults, and has the server send an event for each token.
_FIELDS = {
    "temperature": 0,
    "top_k": 0,
    "ignore_eos": True,
    "return_token_ids": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class RefusedError(Exception):
    pass


@dataclasses.dataclass
class Stream:
    start: float = 0.0
    arrivals: list[float] = dataclasses.field(default_factory=list)
    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # If they were asked for.
    usage: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """To the first token."""
        return self.arrivals[0] - self.start

    @property
    def cached(self) -> int:
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    def same_as(self, other: "Stream") -> bool:
        return (self.ids, self.logprobs) == (other.ids, other.logprobs)

    def take(self, line: bytes) -> None:
        # Not after parsing, which takes milliseconds for the event that echoes a long prompt.
        arrived, event = time.perf_counter(), _checked(json.loads(line.removeprefix(b"data: ")))
        self.usage = event.get("usage") or self.usage
        for choice in event["choices"]:
            ids, logprobs = choice.get("token_ids", ()), choice.get("logprobs") or {}
            self.arrivals += [arrived] * len(ids)
            self.ids += ids
            self.logprobs += logprobs.get("token_logprobs", ())
            self.logprobs += [token["logprob"] for token in logprobs.get("content") or ()]


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._prompts = Prompts(_BYTES)

    def ids(self, length: int) -> list[int]:
        return self._prompts.draw(length).tolist()

    async def text(self, length: int) -> str:
        """Random words, cut to `length` tokens."""
        words = " ".join(_WORDS[index % len(_WORDS)] for index in self.ids(length))
        found = await self._ask("/tokenize", {"prompt": words, "add_special_tokens": False})
        return (await self._ask("/detokenize", {"tokens": found["tokens"][:length]}))["prompt"]

    async def complete(
        self,
        prompt: list[int],
        max_tokens: int = 1,
        stream: Stream | None = None,
        enough: Callable[[], bool] = lambda: False,
        **fields: Any,
    ) -> Stream:
        """Cold unless it is given a `cache_salt`. Hangs up as soon as `enough` says so."""
        body = {"prompt": prompt, "max_tokens": max_tokens, **fields}
        return await self._stream("/v1/completions", body, stream or Stream(), enough)

    async def chat(self, messages: list[dict[str, str]], **fields: Any) -> Stream:
        body = {"messages": messages, "max_tokens": 8, "logprobs": True, **fields_of(TOP_P)}
        return await self._stream("/v1/chat/completions", body | fields, Stream(), lambda: False)

    async def stats(self) -> dict[str, int]:
        async with self._session.get("/stats") as response:
            return _checked(await response.json())

    async def settle(self) -> None:
        """Waits out cancelled requests, and the server's prefill of a chat's reply."""
        while (stats := await self.stats())["running"] + stats["waiting"]:
            await asyncio.sleep(0.01)

    async def _ask(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._session.post(path, json=body) as response:
            return _checked(await response.json())

    async def _stream(
        self, path: str, body: dict[str, Any], stream: Stream, enough: Callable[[], bool]
    ) -> Stream:
        data = json.dumps(_FIELDS | {"cache_salt": fresh_salt()} | body).encode()
        headers = {"Content-Type": "application/json"}
        stream.start = time.perf_counter()
        async with self._session.post(path, data=data, headers=headers) as response:
            if response.status != 200:
                _checked(await response.json())
            async for line in response.content:
                if line.startswith(b"data: {"):
                    stream.take(line)
                    if enough():
                        response.close()
                        break
        return stream


def fields_of(sampling: Sampling, seed: int | None = None) -> dict[str, Any]:
    fields = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")}
    return fields | {"seed": sampling.seed if seed is None else seed}


def fresh_salt() -> str:
    return uuid.uuid4().hex


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    if "error" in answer:
        raise RefusedError(answer["error"]["message"])
    return answer
