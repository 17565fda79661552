"""A tenant's part of a tier's prefix tree, without tokens or keys, at a bounded cost."""

import dataclasses
from collections.abc import Callable

from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.cache.nodes import Checkpoint
from kapitsa_jax.cache.tree import Tree

MAX_NODES = 200


@dataclasses.dataclass(frozen=True)
class Node:
    parent: int | None  # The index of the nearest checkpoint before it, which comes earlier.
    position: int
    idle_seconds: float
    anchor: bool


@dataclasses.dataclass(frozen=True)
class Outline:
    checkpoints: list[Node]
    truncated: bool


def outline[P](
    tree: Tree[P], tag: bytes, now: float, shown: Callable[[P], bool] = lambda page: True
) -> Outline:
    """The tenant's most recently used checkpoints, each with those before it."""
    held = list(tree.tenants.get(tag, ()))  # In one go, since the disk's thread may change it.
    recent = reversed(held[-MAX_NODES:])
    numbers: dict[Checkpoint[P], int] = {}
    nodes: list[Node] = []
    for checkpoint in (each for each in recent if shown(each.block.page)):
        lineage, parent = [], None
        for earlier in checkpoint.lineage():
            if (parent := numbers.get(earlier)) is not None:
                break
            lineage.append(earlier)
            if len(nodes) + len(lineage) == MAX_NODES:
                break
        for each in reversed(lineage):
            idle = round(max(now - each.usage.used, 0.0), 1)
            nodes.append(Node(parent, each.depth * BLOCK_TOKENS, idle, each.usage.anchor))
            parent = numbers[each] = len(nodes) - 1
        if len(nodes) == MAX_NODES:
            break
    return Outline(nodes, len(held) > MAX_NODES)
