"""Constrains replies with llguidance. Masks are computed on other threads than the steps."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Protocol

import numpy as np

from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.device import Mask
from kapitsa_jax.interface.requests import Output, Request

if TYPE_CHECKING:
    import llguidance

# Drafts' masks are computed while the device verifies the drafts, which takes about this long.
# The batch waits no longer for a slow grammar, which only loses drafts by it.
DRAFT_MASK_SECONDS = 0.004


class Constraint(Protocol):
    """The state of one reply in its grammar. Only `wait` blocks."""

    @property
    def mask(self) -> Mask | None:
        """A bit for each token that may come next. None until it is computed, or on an error."""

    @property
    def error(self) -> str | None: ...

    def wait(self, seconds: float) -> None:
        """Until there is a mask or an error, or at most so long."""

    def advance(self, token: int) -> None:
        """Takes the token that was sampled under `mask`, and starts on the next mask."""

    def draft_masks(self, drafts: list[int]) -> Callable[[], list[Mask]]:
        """A `DraftMasks` for tokens that may follow, once `mask` is ready. It changes no state."""

    def close(self) -> None:
        """Drops work that has not begun. Nothing else may be called afterwards."""


type Compiler = Callable[[str, int], Constraint]  # Takes a grammar and the model's vocabulary size.


class Constraints:
    """The life cycle of an engine's grammars, from a request's arrival to its end."""

    def __init__(self, vocab_size: int) -> None:
        self.compiler: Compiler | None = None
        self.compiling: dict[int, Request] = {}  # Not scheduled yet, so that they hold no slot.
        self._vocab_size = vocab_size
        self._by_request: dict[int, Constraint] = {}

    def add(self, request: Request, grammar: str) -> None:
        if self.compiler is None:
            raise RequestError("the request has a grammar, and the engine has no tokenizer")
        self._by_request[request.id] = self.compiler(grammar, self._vocab_size)
        self.compiling[request.id] = request

    def take_compiled(self) -> list[tuple[Request, Constraint]]:
        """The requests whose first mask has become ready."""
        ready = [id for id in self.compiling if self._by_request[id].mask is not None]
        return [(self.compiling.pop(id), self._by_request[id]) for id in ready]

    def failures(self) -> list[Output]:
        """A grammar can fail while it compiles, or at any token of the reply."""
        return [
            Output(id, error=RequestError(f"The grammar cannot be enforced: {error}"))
            for id, constraint in self._by_request.items()
            if (error := constraint.error) is not None
        ]

    def remove(self, id: int) -> None:
        self.compiling.pop(id, None)
        if constraint := self._by_request.pop(id, None):
            constraint.close()

    def clear(self) -> None:
        for id in list(self._by_request):
            self.remove(id)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    stop_tokens: tuple[int, ...]


class Grammars:
    """The `Compiler` for one tokenizer. It starts to index the vocabulary at once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Compiling is slow, so it has threads of its own and never delays a running reply.
        self.compilers = ThreadPoolExecutor(2, "grammar")
        self.maskers = ThreadPoolExecutor(thread_name_prefix="mask")
        self._tokenizer = self.compilers.submit(_index, vocabulary)

    def __call__(self, lark: str, vocab_size: int) -> Constraint:
        return GrammarConstraint(self, lark, vocab_size)

    def compile(self, lark: str) -> "llguidance.LLMatcher":
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return llguidance.LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)


def _index(vocabulary: Vocabulary) -> "llguidance.LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer(vocabulary.tokenizer_json, eos_token=list(vocabulary.stop_tokens))


class GrammarConstraint:
    """A `Constraint` on llguidance's matcher."""

    def __init__(self, grammars: Grammars, lark: str, vocab_size: int) -> None:
        self._grammars = grammars
        self._words = -(-vocab_size // 32)
        self._matcher: llguidance.LLMatcher
        self._lock = threading.Lock()  # Guards the matcher.
        self._unseen: collections.deque[int] = collections.deque()
        self._next: Future[Mask] = grammars.compilers.submit(self._start, lark)

    @property
    def mask(self) -> Mask | None:
        return self._next.result() if self._next.done() and not self._next.exception() else None

    @property
    def error(self) -> str | None:
        error = self._next.exception() if self._next.done() else None
        return None if error is None else " ".join(str(error).split())[:300]

    def wait(self, seconds: float) -> None:
        wait([self._next], seconds)

    def advance(self, token: int) -> None:
        self._next.cancel()  # A cycle's tokens come together, and only the last needs a mask.
        self._unseen.append(token)
        self._next = self._grammars.maskers.submit(self._follow)

    def draft_masks(self, drafts: list[int]) -> Callable[[], list[Mask]]:
        masks: list[Mask] = []
        deadline = time.monotonic() + DRAFT_MASK_SECONDS
        work = self._grammars.maskers.submit(
            self._try, drafts, self._next.result(), masks, deadline
        )

        def result() -> list[Mask]:
            wait([work], max(deadline - time.monotonic(), 0))
            work.cancel()
            return masks.copy()

        return result

    def close(self) -> None:
        self._next.cancel()

    def _start(self, lark: str) -> Mask:
        self._matcher = self._grammars.compile(lark)
        return self._compute(self._matcher)

    def _follow(self) -> Mask:
        with self._lock:
            while self._unseen:
                self._matcher.consume_token(self._unseen.popleft())
            return self._compute(self._matcher)

    def _try(self, drafts: list[int], mask: Mask, masks: list[Mask], deadline: float) -> None:
        """Works on a copy, so that an error on a path that is not taken fails no reply."""
        matcher = None
        for token in drafts:
            if not mask[token // 32] >> token % 32 & 1 or time.monotonic() > deadline:
                return
            if matcher is None:
                with self._lock:
                    matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            masks.append(mask := self._compute(matcher))

    def _compute(self, matcher: "llguidance.LLMatcher") -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._words]
        if matcher.is_error():
            raise ValueError(matcher.get_error().strip().partition("\n")[0])
        mask = np.zeros(self._words, np.uint32)  # The model may have more ids.
        mask[: len(bits)] = bits
        return mask
