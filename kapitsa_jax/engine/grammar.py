"""Holds a reply to an llguidance grammar. Masks are computed beside the step loop, not in it."""

import dataclasses
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    import llguidance

# One bit for each token id, lowest bit first.
type Mask = npt.NDArray[np.uint32]


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    size: int  # The model's, which may exceed the tokenizer's.
    stop_tokens: tuple[int, ...]


class Grammars:
    """Compiles grammars for one vocabulary. It costs nothing until the first one comes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # Compiling is slow, so it has threads of its own and never delays a running reply.
        self.compilers = ThreadPoolExecutor(2, "grammar")
        self.maskers = ThreadPoolExecutor(thread_name_prefix="mask")
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, lark: str) -> "llguidance.LLMatcher":
        import llguidance

        with self._lock:
            self._tokenizer = self._tokenizer or llguidance.LLTokenizer(
                self.vocabulary.tokenizer_json,
                n_vocab=self.vocabulary.size,
                eos_token=list(self.vocabulary.stop_tokens),
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, grammars: Grammars, lark: str) -> None:
        self._grammars = grammars
        self._matcher: llguidance.LLMatcher
        self.mask: Future[Mask] = grammars.compilers.submit(self._start, lark)

    def advance(self, token: int) -> None:
        """Takes the token that was picked under `mask`, and starts on the next mask."""
        self.mask = self._grammars.maskers.submit(self._follow, token)

    def _start(self, lark: str) -> Mask:
        self._matcher = self._grammars.compile(lark)
        return self._next_mask()

    def _follow(self, token: int) -> Mask:
        self._matcher.consume_token(token)
        return self._next_mask()

    def _next_mask(self) -> Mask:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error().strip().partition("\n")[0])
        return np.frombuffer(bits, np.uint32)
