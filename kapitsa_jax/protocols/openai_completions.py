"""OpenAI Completions."""

import array
import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, PlainValidator, model_validator

from kapitsa_jax.chat.grammars import text_grammar
from kapitsa_jax.chat.jobs import GenerationSettings, Job, Replies, Update
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.prompts import Prompt
from kapitsa_jax.chat.replies import Reply
from kapitsa_jax.chat.tokenizer import Detokenizer
from kapitsa_jax.interface.requests import MAX_TOP_LOGPROBS, Token, Tokens
from kapitsa_jax.protocols import openai_common
from kapitsa_jax.protocols.body import Invalid, integer
from kapitsa_jax.protocols.common import LIMIT_NAMES, CacheOptions, Caller, TokenLimit
from kapitsa_jax.protocols.errors import FieldError
from kapitsa_jax.protocols.formats import FormatOptions, PlainFormat, ResponseFormat

_MAX_SEQUENCES = 256
_TOO_MANY = f"times n may come to at most {_MAX_SEQUENCES} completions"
_MAX_ECHOED = 1 << 20  # Log-probabilities, or without any, tokens.
_TOO_LARGE = (
    "makes too large a reply: prompt tokens times n, and times logprobs + 2 if that is set, "
    f"may come to at most {_MAX_ECHOED}"
)


def _prompts(value: Any) -> list[str | Tokens]:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = value if is_batch else [value]
    if len(prompts) > _MAX_SEQUENCES:
        raise ValueError(_TOO_MANY)
    return [prompt if isinstance(prompt, str) else _ids(prompt) for prompt in prompts]


def _ids(value: Any) -> Tokens:
    if isinstance(value, list):
        with contextlib.suppress(TypeError, OverflowError):
            ids = np.frombuffer(array.array("I", value), np.int32)
            # True and false would pass for 1 and 0.
            small = map(value.__getitem__, np.flatnonzero(ids <= 1).tolist())
            if ids.min(initial=0) >= 0 and bool not in map(type, small):
                return ids
        if set(map(type, value)) <= {int}:
            raise ValueError("holds a token id outside the vocabulary")
    raise ValueError("must be a string, an array of token ids, or an array of those")


class TextInput(CacheOptions):
    """How a prompt that is no conversation becomes tokens."""

    add_special_tokens: bool = True

    def encode(self, model: ChatModel, prompt: str | list[int] | Tokens, salt: str = "") -> Tokens:
        if not isinstance(prompt, str):
            return np.asarray(prompt, np.int32)
        if self.add_special_tokens:
            return model.tokenizer.encode_document(prompt, salt)
        return model.tokenizer.encode(prompt, salt)


class CompletionRequest(TextInput, FormatOptions, openai_common.ChoicesOptions):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"suffix": ""}

    prompt: Annotated[Sequence[str | Tokens], PlainValidator(_prompts)]
    max_tokens: TokenLimit = Field(default=16, validation_alias=LIMIT_NAMES)
    response_format: ResponseFormat = PlainFormat()
    logprobs: Annotated[int, integer(0, MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: Any = None

    @model_validator(mode="after")
    def _fits_n(self) -> Self:
        if self.best_of not in (None, self.n):
            raise Invalid("best_of", "is not supported")
        if len(self.prompt) * self.n > _MAX_SEQUENCES:
            raise Invalid("prompt", _TOO_MANY)
        return self

    @property
    def is_quick(self) -> bool:
        """Whether `job` has no text to tokenise and no grammar to write."""
        formatted = self.structured_outputs or self.response_format.output_schema is not None
        return not (formatted or any(isinstance(prompt, str) for prompt in self.prompt))

    def settings(self, caller: Caller) -> GenerationSettings:
        scored = (self.echo and self.logprobs is not None) or self.prompt_logprobs is not None
        top = max(self.logprobs or 0, self.prompt_logprobs or 0)
        return self._settings(caller, top, n=self.n, score_prompt=scored)

    def job(self, model: ChatModel, caller: Caller) -> Job:
        settings = self.settings(caller)
        grammar = text_grammar(model, self.content_format(self.response_format.output_schema))
        prompts, room = [], _MAX_ECHOED
        each = self.echo * self.n * (1 if self.logprobs is None else self.logprobs + 2)
        for prompt in self.prompt:
            prompts.append(Prompt(self.encode(model, prompt, settings.salt)))
            if (room := room - each * len(prompts[-1].tokens)) < 0:
                raise FieldError("echo", _TOO_LARGE)
        return Job(prompts, settings, grammar=grammar)


class _Offsets:
    """Where each token of a choice starts in its text."""

    def __init__(self, model: ChatModel) -> None:
        self._detokenizer = Detokenizer(model.tokenizer)
        self._length = 0

    def next(self, id: int) -> int:
        start = self._length
        self._length += len(self._detokenizer.feed(id))
        return start


class TextAnswer(openai_common.ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    one_prompt = False

    def __init__(self, model: ChatModel, generation: Replies, request: CompletionRequest) -> None:
        super().__init__(model, generation, request)
        self._echo = request.echo
        self._with_logprobs = request.logprobs is not None
        self._top_count = request.logprobs
        self._offsets: dict[int, _Offsets] = collections.defaultdict(lambda: _Offsets(model))

    def whole_choice(self, reply: Reply) -> dict[str, Any]:
        return self._fields(reply, reply.text("content"), reply.tokens, self._echo)

    def chunk_choice(self, update: Update) -> dict[str, Any] | None:
        if self.is_silent(update) and not self._with_logprobs:
            return None
        text = "".join(delta.text for delta in update.deltas)
        tokens = [update.token] if update.token else []
        return self._fields(update.reply, text, tokens, self._echo and update.is_first)

    def _fields(
        self, reply: Reply, text: str, tokens: Sequence[Token], echo: bool
    ) -> dict[str, Any]:
        ids = [token.id for token in tokens]
        scored: list[Token | None] = [*tokens]
        if echo:
            generation = self.generation
            prompt = generation.prompts[reply.index // generation.settings.n].tokens.tolist()
            pieces = b"".join(map(self.model.tokenizer.visible_piece, prompt))
            text = pieces.decode(errors="replace") + text
            # A prompt's first token has no log-probability.
            ids, scored = prompt + ids, [None, *reply.scores, *scored]
        logprobs = self._logprobs(reply, ids, scored) if self._with_logprobs else None
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, reply: Reply, ids: list[int], scored: list[Token | None]) -> dict[str, Any]:
        return {
            "tokens": [openai_common.token_name(self.model, id) for id in ids],
            "token_logprobs": [token and openai_common.finite(token.logprob) for token in scored],
            "top_logprobs": [token and self._top(token) for token in scored],
            "text_offset": [self._offsets[reply.index].next(id) for id in ids],
        }

    def _top(self, token: Token) -> dict[str, float]:
        return {
            openai_common.token_name(self.model, id): openai_common.finite(logprob)
            for id, logprob in (*token.top[: self._top_count], (token.id, token.logprob))
        }
