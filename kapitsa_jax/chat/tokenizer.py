"""Text to token ids and back.

Text that a user wrote is *shielded* before it enters a template: a mark is put inside each control
token that it spells. `encode` removes the marks and tokenises those spellings as plain text.
"""

import bisect
import codecs
import functools
import itertools
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterable

import cachetools
import numpy as np
import tokenizers

from kapitsa_jax.cache.keys import salt_tenant
from kapitsa_jax.chat.cancellation import check_cancelled
from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.requests import Tokens

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# The parser must see these in a reply, even if the tokenizer calls them special.
REPLY_TAGS = (THINK, END_THINK, CALL, END_CALL, "<TOOLCALL>", "</TOOLCALL>")

# The mark is digits, which survive any escaping by a template, and too many to occur by chance.
_SHIELD = str(10**23 + secrets.randbelow(9 * 10**23))
_ENTRY_BYTES = 256
_CACHE_BYTES = 64 << 20
_CACHED_PIECES = 1 << 15
_SLICE_CHARACTERS = 1 << 17
_CHARACTERS_PER_TOKEN = 8  # Twice what prose has.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


_BYTE_OF = {character: byte for byte, character in enumerate(byte_alphabet())}


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, backend: tokenizers.Tokenizer, template_source: str = "") -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._added_ids = {token.content: id for id, token in self._added.items()}
        added = self._added.values()
        special = {token.content for token in added if token.special} - {*REPLY_TAGS}
        tags = {t.content for t in added if t.content[0] in "<[" and t.content in template_source}
        self._hidden = {self._added_ids[content] for content in special}
        self._control = {content for content in special | tags if len(content) > 1}
        self._special_pattern = _any_of(special & self._control)
        self._control_pattern = _any_of(self._control)
        self._added_pattern = _any_of(self._added_ids)
        # Text can be split before these tokens and tokenised in segments, with the same result.
        self._cuts = special & {
            t.content for t in added if not (t.lstrip or t.single_word or t.normalized)
        }
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["Ġa"]) == " a"
        self._cache_lock = threading.Lock()
        self.limit_cache(_CACHE_BYTES)
        self.piece = functools.lru_cache(_CACHED_PIECES)(self._piece)
        self.limit = 1 << 18  # `encode` gives up beyond this many tokens.

    @property
    def opening(self) -> Tokens:
        """What the tokenizer puts before a text, such as BOS."""
        return self._frame[0]

    @property
    def most_characters(self) -> int:
        """A longer text is refused unread."""
        return self.limit * _CHARACTERS_PER_TOKEN

    def limit_cache(self, size: int) -> None:
        """From now on keeps only so many bytes of recent texts and their tokens."""
        # Values are tokens and the entry's bytes. Keys have the salt, so tenants share no timing.
        self._cache = cachetools.LRUCache[tuple[str, str], tuple[Tokens, int]](size, lambda v: v[1])

    def erase(self, tenant: str) -> None:
        with self._cache_lock:
            for key in [key for key in self._cache if salt_tenant(key[0]) == tenant]:
                del self._cache[key]

    def to_json(self) -> str:
        return self._backend.to_str()

    def added_id(self, content: str) -> int | None:
        return self._added_ids.get(content)

    def leading_added_id(self, text: str) -> int | None:
        """The added token that `text` starts with."""
        match = self._added_pattern.match(text)
        return self._added_ids[match[0]] if match else None

    def token_id(self, content: str) -> int | None:
        return self._backend.token_to_id(content)

    def shield(self, text: str) -> str:
        """Keeps every control token in `text` as text."""
        self._check_length(text)
        return _shield(self._control_pattern, text)

    def shield_turns(self, text: str) -> str:
        """Keeps special tokens as text, but not tags such as `<think>`."""
        self._check_length(text)
        return _shield(self._special_pattern, text)

    def encode(self, text: str, salt: str = "") -> Tokens:
        """Tokenises only the segments that no recent text with this salt had."""
        self._check_length(text)
        starts = [0, *self._segment_starts(text, len(text))]
        segments, room = [], self.limit
        for start, end in itertools.pairwise([*starts, len(text)]):
            segments.append(self._segment(text[start:end], salt, room))
            room = self._spend(room, len(segments[-1]))
        return np.concatenate(segments)

    def locator(self, text: str, salt: str = "") -> Callable[[int], int]:
        """Counts the tokens before any offset, at the cost of the segment that it is in."""
        starts = [0, *self._segment_starts(text, len(text))]
        whole = (self._segment(text[a:b], salt, self.limit) for a, b in itertools.pairwise(starts))
        counts = [0, *itertools.accumulate(map(len, whole))]

        def position(offset: int) -> int:
            index = bisect.bisect(starts, offset) - 1
            return counts[index] + len(
                self._segment(text[starts[index] : offset], salt, self.limit)
            )

        return position

    def encode_document(self, text: str, salt: str = "") -> Tokens:
        """Like `encode`, inside the tokens that the tokenizer puts around a text, such as BOS."""
        before, after = self._frame
        return np.concatenate([before, self.encode(text, salt), after])

    def segment_start(self, text: str, offset: int) -> int:
        """Where the last special token that ends by `offset` starts, or `offset` if none does."""
        return max(self._segment_starts(text, offset), default=offset)

    def _piece(self, id: int) -> bytes:
        """A token's bytes. A model may have more ids than its tokenizer: those have none."""
        if id in self._added:
            return self._added[id].content.encode()
        token = self._backend.id_to_token(id) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in token)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()

    @functools.cached_property
    def reasoning_pieces(self) -> dict[int, bytes]:
        """The tokens that the tags around reasoning are written with, and their bytes."""
        own = {self._added_ids.get(tag): tag.encode() for tag in (THINK, END_THINK)}
        if None not in own:
            return {id: piece for id, piece in own.items() if id is not None}
        pieces = ((id, self.piece(id)) for id in range(self._backend.get_vocab_size()))
        inside = END_THINK.encode()
        return {id: p for id, p in pieces if p in inside or b"<" in p or b">" in p}

    def visible_piece(self, id: int) -> bytes:
        return b"" if id in self._hidden else self.piece(id)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode_batch([list(ids)], skip_special_tokens=False)[0]

    def _segment_starts(self, text: str, end: int) -> list[int]:
        matches = self._added_pattern.finditer(text, 0, end)
        return [match.start() for match in matches if match[0] in self._cuts]

    def _segment(self, text: str, salt: str, room: int) -> Tokens:
        with self._cache_lock:
            tokens, _ = self._cache.get((salt, text), (None, 0))
        if tokens is None:
            if len(text) > max(room, _SLICE_CHARACTERS):
                # Tokenising takes some 400 bytes a token, so first count in slices.
                plain = text.replace(_SHIELD, "")
                for at in range(0, len(plain), _SLICE_CHARACTERS):
                    check_cancelled()
                    piece = plain[at : at + _SLICE_CHARACTERS]
                    room = self._spend(room, len(_ids(self._backend, piece)))
            ids = self._encode_shielded(text) if _SHIELD in text else _ids(self._backend, text)
            tokens = np.array(ids, np.int32)
            size = _ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(text) + tokens.nbytes
            check_cancelled()
            if size <= self._cache.maxsize:
                with self._cache_lock:
                    self._cache[salt, text] = tokens, size
        return tokens

    def _check_length(self, text: str) -> None:
        if len(text) > self.most_characters:
            message = f"prompt is too long: over {self.most_characters} characters"
            raise RequestError(message, "context_length_exceeded")

    def _spend(self, room: int, count: int) -> int:
        if count > room:
            message = f"prompt is too long: over {self.limit} tokens"
            raise RequestError(message, "context_length_exceeded")
        return room - count

    def _encode_shielded(self, text: str) -> list[int]:
        twin, aliases, true_ids = self._twin
        aliased = self._control_pattern.sub(lambda match: aliases[match[0]], text)
        return [true_ids.get(id, id) for id in _ids(twin, aliased.replace(_SHIELD, ""))]

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A copy whose control tokens have random names, so that their spellings are plain text."""
        twin = tokenizers.Tokenizer(self._backend.model)
        twin.normalizer = self._backend.normalizer
        twin.pre_tokenizer = self._backend.pre_tokenizer
        aliases = {content: f"<{secrets.token_hex(16)}>" for content in self._control}
        true_ids = {}
        for id, token in self._added.items():
            alias = tokenizers.AddedToken(
                aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            twin.add_tokens([alias])
            true_ids[_ids(twin, alias.content)[0]] = id
        return twin, aliases, true_ids

    @functools.cached_property
    def _frame(self) -> tuple[Tokens, Tokens]:
        probe = self._backend.encode("a")
        ids = np.array(probe.ids, np.int32)
        inside = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        return ids[: inside[0]], ids[inside[-1] + 1 :]


class Detokenizer:
    """Turns tokens into text one by one, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, id: int) -> str:
        return self._decoder.decode(self._tokenizer.visible_piece(id))

    def close(self) -> str:
        return self._decoder.decode(b"", final=True)


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # The batch form skips offsets and lets other threads run.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _shield(pattern: re.Pattern[str], text: str) -> str:
    count = 1
    while count:  # Spellings may overlap.
        text, count = pattern.subn(lambda match: match[0][0] + _SHIELD + match[0][1:], text)
    return text
