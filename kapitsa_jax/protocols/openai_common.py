"""What OpenAI's three protocols have in common."""

import abc
import math
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import pydantic_core

from kapitsa_jax.chat.jobs import Replies, Update
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.replies import Reply
from kapitsa_jax.interface.requests import MAX_TOP_LOGPROBS, Token
from kapitsa_jax.protocols.answers import event
from kapitsa_jax.protocols.body import Body, Object, integer
from kapitsa_jax.protocols.common import GenerationOptions
from kapitsa_jax.protocols.errors import ApiError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}
_LOWEST_LOGPROB = -9999.0
_PROMPT_IDS = "prompt_token_ids"


def error_body(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def thinking_for(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


class _StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesOptions(GenerationOptions):
    """Of a completion or a chat completion."""

    n: Annotated[int, integer(1, 16)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: Annotated[int, integer(0, MAX_TOP_LOGPROBS)] | None = None


def finish_reason(reply: Reply) -> str | None:
    return _FINISH_REASONS.get(reply.finish or "")


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LOWEST_LOGPROB


def token_name(model: ChatModel, id: int) -> str:
    """A token's text. A token that is empty or no valid UTF-8 gets a unique name instead."""
    piece = model.tokenizer.piece(id)
    try:
        return piece.decode() or f"token_id:{id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def logprob_entries(model: ChatModel, tokens: Sequence[Token], top: int) -> list[Object]:
    """In the form of Chat and Responses, each with so many of the likeliest tokens."""

    def entry(id: int, logprob: float) -> Object:
        piece = list(model.tokenizer.piece(id))
        return {"token": token_name(model, id), "logprob": finite(logprob), "bytes": piece}

    return [
        {**entry(t.id, t.logprob), "top_logprobs": [entry(*other) for other in t.top[:top]]}
        for t in tokens
    ]


class ChoicesAnswer(abc.ABC):
    """The envelope of a completion or a chat completion."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    one_prompt: ClassVar[bool]  # Then the envelope tells of the prompt, and not each choice.

    def __init__(self, model: ChatModel, generation: Replies, options: ChoicesOptions) -> None:
        self.model = model
        self.generation = generation
        self._with_usage = options.stream_options.include_usage
        self._usage_always = options.stream_options.continuous_usage_stats
        self._with_ids = options.return_token_ids
        self._written_ids: dict[int, str] = {}  # The latest prompt's, in JSON, by its index.
        self._prompt_top = options.prompt_logprobs
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": model.name,
            "seed": generation.settings.sampling.seed,
        }

    @abc.abstractmethod
    def whole_choice(self, reply: Reply) -> dict[str, Any]: ...

    @abc.abstractmethod
    def chunk_choice(self, update: Update) -> dict[str, Any] | None:
        """None if the update needs no chunk."""

    def whole(self) -> dict[str, Any]:
        replies = self.generation.replies
        choices = [self._choice(r, self.whole_choice(r), [t.id for t in r.tokens]) for r in replies]
        if not self.one_prompt:
            choices = [c | self._of_whole_prompt(r) for c, r in zip(choices, replies, strict=True)]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            **(self._of_whole_prompt(replies[0]) if self.one_prompt else {}),
            "usage": self._usage(),
            "cache": self.generation.cache_report(),
        }

    def prepare(self) -> None:
        if self._with_ids:
            self._write_ids(0)

    def start(self) -> str:
        return ""

    def update(self, update: Update) -> str:
        choice = self.chunk_choice(update)
        if choice is None:
            return ""
        ids = [update.token.id] if update.token else []
        choice = self._choice(update.reply, choice, ids)
        if not update.is_first:
            return self._chunk([choice], self._usage_always)
        prompt = self._of_prompt(update.reply, None)
        if self.one_prompt:
            chunk = self._chunk([choice], self._usage_always, **prompt)
        else:
            chunk = self._chunk([choice | prompt], self._usage_always)
        if not self._with_ids:
            return chunk
        # A model's text cannot spell this: its quotes are escaped, and as a key it has a number.
        written = self._write_ids(update.reply.index // self.generation.settings.n)
        return chunk.replace(f'"{_PROMPT_IDS}":null', f'"{_PROMPT_IDS}":{written}', 1)

    def is_silent(self, update: Update) -> bool:
        return not (update.deltas or update.is_first or update.is_last or self._with_ids)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self) -> str:
        last = self._chunk([], True, cache=self.generation.cache_report())
        return (last if self._with_usage else "") + "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        return event(error_body(error))

    def _choice(self, reply: Reply, fields: dict[str, Any], ids: list[int]) -> dict[str, Any]:
        extra = {"token_ids": ids} if self._with_ids else {}
        return {"index": reply.index, **fields, "finish_reason": finish_reason(reply), **extra}

    def _write_ids(self, prompt: int) -> str:
        if prompt not in self._written_ids:
            ids = self.generation.prompts[prompt].tokens.tolist()
            self._written_ids = {prompt: pydantic_core.to_json(ids).decode()}
        return self._written_ids[prompt]

    def _of_whole_prompt(self, reply: Reply) -> Object:
        tokens = self.generation.requests[reply.index].prompt
        return self._of_prompt(reply, tokens.tolist() if self._with_ids else None)

    def _of_prompt(self, reply: Reply, ids: list[int] | None) -> Object:
        fields: Object = {_PROMPT_IDS: ids} if self._with_ids else {}
        if self._prompt_top is not None:  # The first token has no log-probability.
            fields["prompt_logprobs"] = [None, *map(self._ranked, reply.scores)]
        return fields

    def _ranked(self, token: Token) -> Object:
        """In vLLM's form. A token's rank is known only among the likeliest."""
        ranks = {id: rank for rank, (id, _) in enumerate(token.top, 1)}
        return {
            str(id): {
                "logprob": finite(logprob),
                "rank": ranks.get(id),
                "decoded_token": token_name(self.model, id),
            }
            for id, logprob in ((token.id, token.logprob), *token.top[: self._prompt_top])
        }

    def _chunk(self, choices: list[dict[str, Any]], counted: bool, **extra: Any) -> str:
        if self._with_usage:
            extra["usage"] = self._usage() if counted else None
        return event({**self._head, "object": self.chunk_object, "choices": choices, **extra})

    def _usage(self) -> dict[str, Any]:
        generation = self.generation
        cached = generation.cached_tokens
        reasoning = sum(reply.reasoning_tokens for reply in generation.replies)
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.output_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(cached.values()),
                "cached_by_tier": cached,
            },
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
