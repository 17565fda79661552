"""What the cache keeps for one request. Only the cache manager changes it."""

import dataclasses
from collections.abc import Sequence

from kapitsa_jax.cache.index import ResumePlan
from kapitsa_jax.cache.keys import Key, Prefix
from kapitsa_jax.cache.nodes import Block
from kapitsa_jax.interface.requests import Request, Reuse
from kapitsa_jax.tiers.head import Head
from kapitsa_jax.tiers.loader import PageLoad


@dataclasses.dataclass(eq=False, slots=True)
class Lookup:
    """A request's prompt in the cache, from the request's arrival to its end."""

    request: Request
    prefix: Prefix
    arrived: float
    limit: int  # The deepest depth that it may resume at.
    read_limit: int  # Nothing deeper is read from a file or the bucket, since such a read failed.
    reuse: Reuse | None = None  # Known once it has first resumed.
    salvaged: ResumePlan | None = None  # The plan of a load that failed after some sound pages.
    # The blocks, by index, that it computed as a head. They never count as reused.
    recomputed: set[int] = dataclasses.field(default_factory=set)
    turns: int = 0  # How often its conversation has come back.
    awaited: Key | None = None  # The checkpoint that is kept for it while it is queued.
    deferred_since: float | None = None  # When it was first kept from evicting a live conversation.
    deferred_until: float = 0.0  # When that is looked at again.


@dataclasses.dataclass(eq=False, slots=True)
class BlockTable:
    """The device pages of a running request."""

    lookup: Lookup
    plan: ResumePlan
    pages: list[int]  # From position 0. Once decoding starts it only grows.
    held: Block[int] | None  # The last of its pages that is shared through the prefix tree.
    checkpoints: dict[int, bool]  # Depths still to checkpoint, each with whether it is an anchor.
    last_checkpoint: int  # The deepest depth that it could resume at.
    spare: list[int] = dataclasses.field(default_factory=list)  # For later positions, next last.
    load: PageLoad | None = None  # While its state is on its way from a lower tier.
    head: Head | None = None  # Until it meets that load.
    # The snapshot pages of the load, or of the sequence while it is suspended.
    incoming: list[int] = dataclasses.field(default_factory=list)
    snapshot: Sequence[int] = ()  # To restore into its slot at once, since it may be evicted.

    @property
    def sealed(self) -> int:
        """How many of its pages are shared."""
        return self.held.depth if self.held else 0

    @property
    def own_pages(self) -> list[int]:
        return [*self.pages[self.sealed :], *self.spare, *self.incoming]

    def extend(self, blocks: int) -> None:
        """Grows the page list out of the spare pages."""
        while len(self.pages) < blocks:
            self.pages.append(self.spare.pop())
