"""Runs prompts and conversations on the engine, and streams their replies."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Self

from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.chat import grammars
from kapitsa_jax.chat.conversation import Conversation, Message
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.parser import Syntax
from kapitsa_jax.chat.prompts import Prompt, build_next_prefix, build_prompt
from kapitsa_jax.chat.replies import Growth, Reply
from kapitsa_jax.chat.tokenizer import CALL
from kapitsa_jax.engine.checks import check_request
from kapitsa_jax.engine.link import EngineLink, Inbox
from kapitsa_jax.engine.requests import Request, Reuse, Sampling, Token
from kapitsa_jax.errors import RequestError

_BANNED = -100.0
_TIERS = ("device", "host", "disk", "remote")


class OverloadedError(Exception):
    """The queue is full."""


def draw_seed() -> int:
    return secrets.randbits(53)  # The most that a JavaScript number holds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None = None  # None goes on to the end of the context.
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    score_prompt: bool = False
    salt: str = ""


@dataclasses.dataclass(frozen=True)
class Update:
    """What one output of the engine changed."""

    reply: Reply
    growths: list[Growth]
    token: Token | None
    is_first: bool
    is_last: bool


class Generation:
    """The replies to one request, `n` for each prompt. Leaving it as a context cancels the rest."""

    def __init__(self, link: EngineLink, prompts: Sequence[Prompt], settings: Settings) -> None:
        self.prompts = prompts
        self.settings = settings
        self.replies: list[Reply] = []
        self.when_done: Callable[[], None] = lambda: None
        self.messages: Sequence[Message] = ()  # Those of the prompt, if it is a conversation.
        self.diverged_in: list[dict[str, Any]] = []
        self._link = link
        self._inbox: Inbox = asyncio.Queue()
        self._running: dict[int, Reply] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.cancel(list(self._running))

    @property
    def done(self) -> bool:
        return not self._running

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def output_tokens(self) -> int:
        return sum(len(reply.tokens) for reply in self.replies)

    @property
    def cached_tokens(self) -> dict[str, int]:
        """By tier."""
        found = [self._reuse(prompt) for prompt in range(len(self.prompts))]
        return {tier: sum(getattr(reuse, tier) for reuse in found) for tier in _TIERS}

    def cache_report(self) -> dict[str, Any]:
        """How the first prompt fared. `find_divergence` fills in the messages."""
        reuse = self._reuse(0)
        return {
            "matched_tokens": reuse.explanation.matched,
            "resumed_at": reuse.total,
            "tier": reuse.explanation.tier,
            "reason": reuse.explanation.reason,
            "diverged_in": self.diverged_in,
        }

    async def find_divergence(self) -> None:
        """Finds the messages in the first block that differs from a cached prompt's."""
        explanation, messages = self._reuse(0).explanation, self.messages
        if not (explanation.diverged and messages):
            return
        span = (explanation.matched, explanation.matched + BLOCK_TOKENS)
        with contextlib.suppress(RequestError):  # A template may refuse a variation.
            found = await asyncio.to_thread(self.prompts[0].messages_within, *span, len(messages))
            self.diverged_in = [{"index": index, "role": messages[index].role} for index in found]

    def add(self, request: Request, reply: Reply, grammar: str | None) -> None:
        self._running[self._link.submit(request, self._inbox, grammar)] = reply
        self.replies.append(reply)

    async def next_update(self) -> Update:
        """May be cancelled and called again."""
        while True:
            output = await self._inbox.get()
            if isinstance(output, Exception):
                raise output
            # The engine may have gone on past a stop string before it heard of it.
            if reply := self._running.get(output.request):
                break
        growths = reply.take(output)
        if reply.finish is not None:
            del self._running[output.request]
            self._link.cancel([output.request])
            if self.done:
                self.when_done()
        is_first, is_last = output.reuse is not None, reply.finish is not None
        return Update(reply, growths, output.token, is_first, is_last)

    def _reuse(self, prompt: int) -> Reuse:
        """A prompt counts once, as the choice that computed most of it found it."""
        n = self.settings.n
        return min(
            (r.reuse for r in self.replies[prompt * n : prompt * n + n]), key=lambda r: r.total
        )


class Generator:
    def __init__(self, model: ChatModel, link: EngineLink, max_queue: int) -> None:
        self.model = model
        self.link = link
        self._max_queue = max_queue
        self._tasks: set[asyncio.Task[None]] = set()
        # With room to spare, so that a prompt just over the context is told its exact length.
        model.tokenizer.limit = max(model.tokenizer.limit, 2 * link.capacity.max_context)

    async def prompt(self, conversation: Conversation, salt: str) -> Prompt:
        return await asyncio.to_thread(build_prompt, self.model, conversation, salt)

    def complete(self, prompts: Sequence[Prompt], settings: Settings) -> Generation:
        """Continues plain prompts."""
        return self._start(prompts, settings, Syntax(), None)

    async def chat(self, conversation: Conversation, settings: Settings) -> Generation:
        _check_tool_choice(conversation)
        prompt = await self.prompt(conversation, settings.salt)
        grammar = await asyncio.to_thread(
            grammars.reply_grammar, self.model, conversation, prompt.reasoning
        )
        if grammar is not None and (settings.ignore_eos or not self.model.stop_tokens):
            raise RequestError("A schema needs a stop token to end on, so ignore_eos must be off.")
        syntax = Syntax.of(conversation, prompt.reasoning)
        if conversation.tools and not syntax.tools:
            settings = self._without_calls(settings)
        generation = self._start([prompt], settings, syntax, grammar)
        generation.messages = conversation.messages
        if settings.n == 1 and conversation.ending == "reply":
            generation.when_done = lambda: self._prepare_next_turn(conversation, generation)
        return generation

    def _start(
        self, prompts: Sequence[Prompt], settings: Settings, syntax: Syntax, grammar: str | None
    ) -> Generation:
        requests = [self._request(p, settings, c) for p in prompts for c in range(settings.n)]
        for request in requests[:: settings.n]:
            check_request(request, self.link.capacity)
        if self.link.load + len(requests) > self._max_queue:
            raise OverloadedError
        generation = Generation(self.link, prompts, settings)
        for index, request in enumerate(requests):
            generation.add(
                request, Reply(index, self.model.tokenizer, syntax, settings.stop), grammar
            )
        return generation

    def _request(self, prompt: Prompt, settings: Settings, choice: int) -> Request:
        context = self.link.capacity.max_context
        return Request(
            id=0,
            prompt=prompt.tokens,
            max_tokens=context
            if settings.max_tokens is None
            else min(settings.max_tokens, context),
            sampling=dataclasses.replace(settings.sampling, choice=choice),
            stop_tokens=frozenset() if settings.ignore_eos else self.model.stop_tokens,
            salt=settings.salt,
            stable_length=prompt.stable_length,
            hints=prompt.hints,
            score_from=1 if settings.score_prompt else None,
        )

    def _without_calls(self, settings: Settings) -> Settings:
        """The tools stay in the prompt, which keeps it cached, and their tag is banned instead."""
        tag = self.model.tokenizer.added_id(CALL)
        if tag is None:
            return settings
        bias = tuple({**dict(settings.sampling.logit_bias), tag: _BANNED}.items())
        sampling = dataclasses.replace(settings.sampling, logit_bias=bias)
        return dataclasses.replace(settings, sampling=sampling)

    def _prepare_next_turn(self, conversation: Conversation, generation: Generation) -> None:
        reply = generation.replies[0].as_message()
        task = asyncio.create_task(
            self._prefill(conversation, reply, generation.prompts[0], generation.settings.salt)
        )
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _prefill(
        self, conversation: Conversation, reply: Message, last: Prompt, salt: str
    ) -> None:
        with contextlib.suppress(RequestError):  # Then the next turn computes it.
            tokens = await asyncio.to_thread(
                build_next_prefix, self.model, conversation, reply, salt
            )
            kept = (*last.hints, last.stable_length or 0)
            self.link.prefill_when_idle(tokens, salt, tuple(h for h in kept if 0 < h < len(tokens)))


def _check_tool_choice(conversation: Conversation) -> None:
    known = {tool.name for tool in conversation.tools}
    if unknown := set(conversation.tool_choice.names or ()) - known:
        raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among the tools.")
    if conversation.tool_choice.mode == "required" and not conversation.callable_tools:
        raise RequestError("tool_choice demands a call, and there are no tools to call.")
