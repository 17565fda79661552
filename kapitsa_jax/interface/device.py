"""What the scheduler may ask of a device, in plain data.

The device has one pool of equal pages. A block of KV is one page and a snapshot's fixed-size
state is `Capacity.snapshot_pages` of them, so both share one budget and every tier moves pages.

Calls return at once and take effect in the order made. A page or a slot may therefore be given
to a new owner as soon as the last call that uses it has been made.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kapitsa_jax.interface.images import Cells
from kapitsa_jax.interface.requests import Sampling, Token, Tokens

# One page's bytes in host memory, aligned for direct I/O. Freed with its last reference.
type HostPage = npt.NDArray[np.uint8]
# The tokens that may be sampled: id i is bit i % 32 of word i // 32.
type Mask = npt.NDArray[np.uint32]
# Starts computing the mask after each draft. The function that it returns waits briefly, and
# may give fewer: a draft without one is not accepted.
type DraftMasks = Callable[[list[int]], Callable[[], list[Mask]]]


@dataclasses.dataclass(frozen=True)
class Capacity:
    pages: int  # Numbered from 0. On a CPU a page costs memory only once it is used.
    page_bytes: int
    snapshot_pages: int  # 0 for a model with no recurrent layer: every block ends a snapshot.
    slots: int  # Numbered from 0. A decode step takes them all.
    max_context: int  # Prompt and reply together. One such sequence always fits the pool.
    vocab_size: int
    step_tokens: int  # Most tokens in a prefill step, each span rounded up to the grid.
    step_spans: int  # Most spans in a prefill step.
    step_checkpoints: int  # Most checkpoints in a prefill step.
    transfer_pages: int  # Most pages in one `download` or `stage`.
    shares_host_memory: bool  # As on a CPU or with unified memory: a host tier would gain nothing.
    on_cpu: bool = True  # Where a step may take minutes.
    lookahead: int = 1  # Most decode steps that are worth leaving unread.
    least_mixed_rows: int = 0  # Fewest decode rows that a mixed step pays for; 0 if it has none.
    # The limits of a speculative cycle; 0 without a drafter.
    most_drafts: int = 0  # For one sequence.
    cycle_sequences: int = 0
    cycle_rows: int = 0  # Sequences and their drafts together.
    # The limits of a step of forced tokens.
    forced_rows: int = 32
    forced_run: int = 16  # For one sequence.
    # Both are 0 without a vision tower.
    image_tokens: int = 0  # Most of one image.
    embedding_rows: int = 0  # One a token. They hold all the images that one span can touch.
    # What a larger image is scaled down to, whatever the memory. 0 means `image_tokens`.
    resized_tokens: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class ImageInputs:
    """What a prompt's images change for the tokens of one span."""

    rows: npt.NDArray[np.int32]  # Where `encode` put each token's embedding, or -1 for text.
    rotary: npt.NDArray[np.int32]  # [tokens, 3]
    shift: int  # Added to the rotary position of every token that the slot is fed after the prompt.


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """A stretch of one prompt for a prefill step. It ends on the grid or at the prompt's end."""

    slot: int
    start: int  # On the grid. Unless it is 0, the slot holds the state at this position.
    tokens: Tokens
    pages: Sequence[int]  # From position 0 to the span's end. Those from `start` are overwritten.
    # Grid positions in (start, end], each with the pages that its snapshot is written to.
    checkpoints: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    sample: bool = False  # Sample the token that follows the span.
    forced: int = -1  # Unless negative, the token that `sample` gives.
    # Tokens to score: the last of them follows the span's last token, and so on backwards.
    # A negative id is skipped.
    scored: Tokens | None = None
    # Tokens to score, each as the one that follows the span. Their scores come last.
    candidates: tuple[int, ...] = ()
    mask: Mask | None = None
    image_inputs: ImageInputs | None = None  # None if the prompt has no image.


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One token of one sequence for a decode step."""

    slot: int
    position: int  # Of the token that is fed.
    pages: Sequence[int]  # From position 0 to `position` or beyond.
    token: int | None = None  # None feeds the slot's last sampled token, even if unread.
    sample: bool = True  # False replays a known token and leaves the sampler's state alone.
    mask: Mask | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class DraftRun:
    """One sequence in a speculative cycle, which feeds its last sampled token and then drafts."""

    slot: int
    drafts: int
    pages: Sequence[int]  # From position 0 to the last draft's, if all so far were accepted.
    mask: Mask | None = None  # For the first token, and without `draft_masks` for the rest too.
    draft_masks: DraftMasks | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ForcedRun:
    """Given tokens of one sequence. Each but the last is fed, and scores the one after it."""

    slot: int
    position: int  # Of the first token.
    tokens: Sequence[int]
    scored: int  # So many of the last tokens are reported. The others are replayed.
    pages: Sequence[int]  # From position 0 to the last that is fed, or beyond.


@dataclasses.dataclass(frozen=True)
class Result:
    """What a step gave for one span, row or run."""

    token: Token | None
    scores: tuple[Token, ...] = ()
    more: tuple[Token, ...] = ()  # The tokens after `token`, from accepted drafts or forced tokens.


class Step(Protocol):
    def ready(self) -> bool:
        """Whether `results` would return without waiting."""

    def results(self) -> Sequence[Result]:
        """Waits for the step, then gives one result for each span and then each row."""


class Forward(Protocol):
    def sample(self, masks: Mapping[int, Mask | None]) -> Step:
        """Launches the sampler for some rows, by index, under these masks in place of their own.

        A row is sampled at most once, before its slot's next step. It gets the bits of `decode`.
        """


class Encoding(Protocol):
    @property
    def done(self) -> bool:
        """Whether all of it has been launched."""

    def advance(self, tokens: int) -> Step:
        """Launches about as much work as prefilling so many tokens is. The step has no results."""


class Device(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def assign(self, slot: int, sampling: Sampling, prompt: Tokens, generated: Tokens) -> None:
        """Sets up a slot's sampler for a sequence that has already sampled `generated`."""

    def restore(self, slot: int, snapshot: Sequence[int]) -> None:
        """Copies a snapshot's pages into a slot."""

    def suspend(self, slot: int, snapshot: Sequence[int]) -> None:
        """Copies a slot's fixed-size state, at any position, into pages that no cache may share."""

    def resume(self, slot: int, snapshot: Sequence[int], shift: int) -> None:
        """Undoes `suspend`, into any slot. `shift` is as in `ImageInputs`."""

    def prefill(self, spans: Sequence[Span]) -> Step:
        """Launches a prefill step. A span reads no page that another span of the step writes."""

    def encode(self, cells: Cells, rows: npt.NDArray[np.int32]) -> Encoding:
        """Prepares to put an image's embeddings in `rows`. An unfinished encoding cannot go on."""

    def decode(self, rows: Sequence[Row]) -> Step:
        """Launches a decode step."""

    def mixed(self, spans: Sequence[Span], riders: Sequence[Row]) -> Step:
        """Launches `prefill` and `decode`, of different slots, as one step with the same bits."""

    def forward(self, rows: Sequence[Row]) -> Forward:
        """Launches a decode step but for its sampler. Other calls may come in between."""

    def sync_drafter(self, slot: int, tokens: Tokens, pages: Sequence[int], known: int) -> None:
        """Tells the drafter all tokens that a slot was fed. Cycles have followed it to `known`."""

    def speculate(self, runs: Sequence[DraftRun]) -> Step:
        """Launches a cycle, for slots whose last step was a cycle or whose drafter was synced.

        If a run has `draft_masks`, this waits for the drafts and then for their masks.
        """

    def force(self, runs: Sequence[ForcedRun]) -> Step:
        """Launches a step of forced tokens. It leaves the sampler's state and the drafter alone."""

    def download(self, pages: Sequence[int]) -> Future[list[HostPage]]:
        """Copies pages, as they stand after the calls so far, to the host.

        The copy holds spare device memory until it is done: keep at most two in flight. It
        may end in MemoryError.
        """

    def host_pages(self, count: int) -> list[HostPage]:
        """Allocates host pages to read into, or raises MemoryError. Any thread may call it."""

    def release_host_pages(self) -> None:
        """Gives back to the system the memory of all host pages so far, once they are dropped."""

    def stage(self, data: Sequence[HostPage]) -> Future[object]:
        """Copies host pages to spare device memory. Any thread may call it.

        That memory is held until `place`, or until the result is dropped: keep at most four.
        """

    def place(self, staged: object, pages: Sequence[int]) -> None:
        """Moves the result of `stage` into the pool."""
