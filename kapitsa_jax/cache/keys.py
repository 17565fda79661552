"""Content addresses. A block's key covers every token before it, so keys form chains."""

import dataclasses
from collections.abc import Iterable
from hashlib import sha256, sha512

import numpy as np
import numpy.typing as npt

from pallas_kernels import GRID

type Key = bytes

BLOCK_TOKENS = GRID
BLOCK_BYTES = 4 * BLOCK_TOKENS
TAG_BYTES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """The whole blocks of a prompt. A depth counts blocks: `keys[depth - 1]` ends at it."""

    root: Key
    keys: list[Key]
    tokens: bytes  # Little-endian int32.

    def block(self, index: int) -> bytes:
        return self.tokens[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]


def root_key(namespace: bytes, salt: str) -> Key:
    salted = sha256(salt.encode("utf-8", "surrogatepass")).digest()
    tag = tenant_tag(salt_tenant(salt))
    return tag + sha256(b"root" + sha256(namespace).digest() + salted).digest()[len(tag) :]


def salt_tenant(salt: str) -> str:
    return salt.partition("/")[0]


def tenant_tag(tenant: str) -> bytes:
    """Starts each of a tenant's roots, so that its entries can be found without their salts."""
    return sha256(b"tenant" + tenant.encode("utf-8", "surrogatepass")).digest()[:TAG_BYTES]


def snapshot_key(block: Key) -> Key:
    return sha256(b"snapshot" + block).digest()


def with_contents(
    tokens: npt.NDArray[np.int32], contents: Iterable[tuple[int, bytes]]
) -> npt.NDArray[np.int32]:
    """The tokens as they are hashed, when some stand for other content, such as an image.

    `contents` has each one's first position and hash. A token id leaves its top byte zero, so a
    block has 64 bytes to spare. They take a hash of the contents that start in it, which keeps the
    keys a function of what entries on disk hold.
    """
    marked = tokens.astype("<i4")
    spare = marked.view(np.uint8)[3::4]
    for position, content in contents:
        block, offset = divmod(position, BLOCK_TOKENS)
        tops = spare[block * BLOCK_TOKENS :][:BLOCK_TOKENS]
        digest = sha512(tops.tobytes() + bytes([offset]) + content).digest()
        tops[:] = np.frombuffer(digest, np.uint8)[: len(tops)]
    return marked


def whole_blocks(tokens: npt.NDArray[np.int32]) -> bytes:
    return tokens[: len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS].astype("<i4", copy=False).tobytes()


def block_key(before: Key, block: bytes) -> Key:
    return sha256(before + block).digest()


def hash_prefix(root: Key, tokens: npt.NDArray[np.int32]) -> Prefix:
    data, key = whole_blocks(tokens), root
    keys = [
        key := block_key(key, data[start : start + BLOCK_BYTES])
        for start in range(0, len(data), BLOCK_BYTES)
    ]
    return Prefix(root, keys, data)


def common_depth(first: Prefix, second: Prefix) -> int:
    """How many blocks two prompts share."""
    low, high = 0, min(len(first.keys), len(second.keys))
    while low < high:
        middle = (low + high) // 2
        if first.keys[middle] == second.keys[middle]:
            low = middle + 1
        else:
            high = middle
    return low


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
