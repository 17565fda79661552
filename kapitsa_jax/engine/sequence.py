"""A request on its way through the engine."""

import dataclasses
from collections.abc import Callable

from kapitsa_jax.cache.keys import BLOCK_TOKENS, blocks_for
from kapitsa_jax.engine.grammar import Constraint
from kapitsa_jax.engine.reply_limits import ReplyLimits
from kapitsa_jax.interface.device import Mask
from kapitsa_jax.interface.requests import Request, Token
from kapitsa_jax.tiers.block_table import BlockTable, Lookup


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """What a sequence has while it runs. A pause gives it all up."""

    slot: int
    table: BlockTable
    position: int  # Tokens that the steps launched so far put into the slot.
    replay_until: int = 0  # Tokens before this position were sampled before a pause.
    drafter_position: int = 0  # The position up to which the drafter has followed.
    deferred: bool = False  # Its last row has yet to be sampled.
    head_blocks: int = 0  # While it loads, the most blocks that this step may compute for it.

    @property
    def room(self) -> int:
        """Tokens that its pages can still take."""
        return len(self.table.pages) * BLOCK_TOKENS - self.position


@dataclasses.dataclass(frozen=True)
class Suspension:
    """What a sequence keeps when it gives up only its slot."""

    table: BlockTable
    position: int  # Drafts that were pending count as accepted.


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    rank: tuple[bool, int]  # Lower is served first and paused last.
    tenant: str
    group: int
    lookup: Lookup
    length: int  # Of the prompt.
    max_tokens: int
    unscored: int  # The first prompt position whose score no step has been asked for.
    limits: ReplyLimits
    constraint: Constraint | None = None
    allocation: Allocation | None = None
    suspension: Suspension | None = None
    since: float = 0.0  # When it last began to wait, or to run.
    generated: list[int] = dataclasses.field(default_factory=list)
    sampled: int = 0  # Tokens that launched steps sample, read or not.
    pending_drafts: int = 0  # Not yet read. Until then they count as accepted.
    in_flight: int = 0  # Steps with a result for it that are yet to be read.
    scores: list[Token] = dataclasses.field(default_factory=list)
    # A running sequence that is computing their common prefix, and the depth of that.
    follows: tuple[Allocation, int] | None = None
    finished: bool = False

    @property
    def blocks(self) -> int:
        """The pages that it needs to start, or to go on after a pause."""
        return blocks_for(self.length + len(self.generated))

    @property
    def is_loading(self) -> bool:
        return self.allocation is not None and self.allocation.table.load is not None

    @property
    def is_deferred(self) -> bool:
        """Whether its state is ahead of its tokens, so that it cannot be suspended yet."""
        return self.allocation is not None and self.allocation.deferred

    @property
    def awaits_load(self) -> bool:
        """Whether it is loading, and has nothing to compute meanwhile."""
        return self.allocation is not None and self.is_loading and not self.allocation.head_blocks

    @property
    def mask(self) -> Mask | None:
        return self.limits.narrow(self.constraint.mask if self.constraint else None)

    @property
    def awaits_mask(self) -> bool:
        """Whether the next token's mask depends on tokens that are unread, or is being computed."""
        if self.constraint is None:
            return self.sampled >= self.limits.holds_until
        return self.sampled > len(self.generated) or self.constraint.mask is None

    def wanted_drafts(self, drafts: int) -> int:
        return min(drafts, min(self.max_tokens, self.limits.holds_until) - self.sampled - 1)

    def draft_masks(self, drafts: list[int]) -> Callable[[], list[Mask]]:
        """A `DraftMasks`, for a sequence with a grammar."""
        assert self.constraint is not None
        result = self.constraint.draft_masks(drafts)
        return lambda: [own for mask in result() if (own := self.limits.narrow(mask)) is not None]

    def advance(self, token: int) -> None:
        """Takes a token that has been read, and does not end the reply."""
        self.limits.advance(token)
        if self.constraint:
            self.constraint.advance(token)


def resume_limit(length: int, unscored: int) -> int:
    """The most blocks that a prompt may reuse. The cache holds no logits."""
    return (min(unscored, length) - 1) // BLOCK_TOKENS


@dataclasses.dataclass(frozen=True)
class StateLocation:
    """Where a running request's state is, once the steps launched so far have run."""

    slot: int
    position: int
    pages: tuple[int, ...]
