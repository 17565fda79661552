"""A `Device` with no model: state is a hash of the tokens. It refuses any breach of contract.

A page holds the running hash at its last token, so a page or a snapshot from another prefix is
noticed where it is used. Prefill and decode hash differently, as their arithmetics differ.
"""

import dataclasses
import struct
import weakref
import zlib
from concurrent.futures import Future

import numpy as np

from kapitsa_jax.interface.device import Capacity, Result, Row
from kapitsa_jax.interface.images import digest_of, rotary_positions
from kapitsa_jax.interface.requests import Request, Sampling, Token
from kapitsa_jax.store.files import aligned

GRID = 64
CAPACITY = Capacity(
    pages=512,
    page_bytes=64,
    snapshot_pages=3,
    slots=4,
    max_context=16384,
    vocab_size=1000,
    step_tokens=512,
    step_spans=4,
    step_checkpoints=4,
    transfer_pages=8,
    shares_host_memory=True,
)
DRAFTING = {"most_drafts": 15, "cycle_sequences": 4, "cycle_rows": 32}
SEEING = {"image_tokens": 400, "embedding_rows": 2 * 400 + 512}
_CONTENT = struct.Struct("<qqq")  # Which page of a snapshot (-1 for KV), position, hash.
_KV = -1
_SAMPLER_SECONDS = 0.0004  # Of a decode step's 0.003.
RIDER_SECONDS = 0.002  # What decode rows add to a prefill step.


def tokens(seed, count):
    return np.random.default_rng(seed).integers(0, 1000, count, dtype=np.int32)


def join(*parts):
    return np.concatenate(parts).astype(np.int32)


def _prefill_hash(state, block):
    return zlib.crc32(block.tobytes(), state)


def _decode_hash(state, token):
    return zlib.crc32(b"decode%d" % token, state)


def _pick(state, sampling, picked, vocab_size, allowed=None):
    value = zlib.crc32(b"%d %d" % (sampling.seed, picked), state)
    id = value % vocab_size
    if allowed is not None:  # The next id that is allowed.
        id = int(allowed[np.searchsorted(allowed, id) % len(allowed)])
    return Token(id, -value / 2**32)


def _forced(state, sampling, picked, vocab_size, id):
    """A token that is given has the log-probability that it would have if it were picked."""
    return _pick(state, sampling, picked, vocab_size, [id])


def _allowed(request, ids, vocab_size):
    """The ids that may follow a reply's `ids`, worked out from scratch; None for all."""
    budget = request.thinking_budget
    if request.forced:
        return [request.forced[len(ids)]]
    if request.grammar not in GRAMMARS and not (request.min_tokens or budget):
        return None
    allowed = narrowed = np.arange(vocab_size)
    if request.grammar in GRAMMARS:
        allowed = narrowed = allowed[allowed % 2 == GRAMMARS[request.grammar](ids)]
    if len(ids) < request.min_tokens:
        narrowed = np.setdiff1d(allowed, list(request.stop_tokens))
    if budget and len(ids) >= budget.tokens and not budget.pieces.keys() & set(ids):
        closing = list(budget.closing)
        for id in ids[budget.tokens :]:
            closing = closing[id == closing[0] :]
        narrowed = np.intersect1d(allowed, closing[:1])
    return narrowed if len(narrowed) else allowed


def _score(state, before, token):
    return Token(int(token), -_decode_hash(_prefill_hash(state, before), token) / 2**32)


def _embedded(digest, count):
    return np.random.default_rng(list(digest)).integers(1000, 2**30, count, dtype=np.int32)


def _placed(embedded, start, rotary):
    """What prefill hashes: text's tokens and images' embeddings, and any turn of the positions."""
    turned = rotary - np.arange(start, start + len(rotary))[:, None]
    return join(embedded + turned @ [1, 41, 1681])


def _content(request):
    embedded = request.prompt.copy()
    for image in request.images:
        embedded[image.start : image.end] = _embedded(image.digest, image.tokens)
    return _placed(embedded, 0, rotary_positions(request.images, 0, len(embedded)))


def expected(request: Request, capacity: Capacity = CAPACITY) -> list[Token]:
    """The reply of an engine with no cache, no batch and no pauses."""
    state, reply, ids = _prefill_hash(0, _content(request)), [], []
    while len(reply) < min(request.max_tokens, capacity.max_context - len(request.prompt)):
        allowed = _allowed(request, ids, capacity.vocab_size)
        reply.append(_pick(state, request.sampling, len(reply), capacity.vocab_size, allowed))
        ids.append(reply[-1].id)
        if reply[-1].id in request.stop_tokens:
            break
        state = _decode_hash(state, reply[-1].id)
    return reply


def expected_scores(request: Request) -> tuple[Token, ...]:
    prompt = request.prompt
    start = len(prompt) if request.score_from is None else request.score_from
    content = _content(request)
    scores = tuple(_score(0, content[:i], prompt[i]) for i in range(start, len(prompt)))
    return scores + tuple(_score(0, content, token) for token in request.candidates)


# Whether the token after some ids must be odd.
GRAMMARS = {"even": lambda ids: 0, "varying": lambda ids: (len(ids) + sum(ids[-1:]) // 2) % 2}


class Parity:
    """Stands for a grammar, by its name in `GRAMMARS`. The masks of later drafts come too late."""

    error = None

    def __init__(self, grammar, vocab_size, clock=None, seconds=None):
        """With a `clock`, each mask after the first takes `seconds()` on it."""
        self._is_odd, self._words, self._ids = GRAMMARS[grammar], -(-vocab_size // 32), []
        self._clock, self._seconds, self._ready_at = clock, seconds, 0.0

    @property
    def mask(self):
        return None if self._left() else self._after([])

    def wait(self, seconds):
        self._clock.sleep(min(seconds, self._left()))

    def _left(self):
        left = self._ready_at - self._clock.monotonic() if self._clock else 0
        return left if left > 1e-9 else 0

    def draft_masks(self, drafts):
        return lambda: [self._after(drafts[: i + 1]) for i in range(min(len(drafts), 5))]

    def _after(self, drafts):
        return np.full(self._words, 0x55555555 << self._is_odd(self._ids + drafts), np.uint32)

    def advance(self, token):
        self._ids.append(token)
        if self._clock:
            self._ready_at = self._clock.monotonic() + self._seconds()

    def close(self):
        pass


@dataclasses.dataclass
class _Slot:
    sampling: Sampling
    prompt: np.ndarray
    generated: np.ndarray  # Before it took the slot.
    picked: int
    resumed: bool = False  # From a suspension, and not fed since.
    position: int = 0
    state: int = 0
    last: int | None = None
    fed: list = dataclasses.field(default_factory=list)  # After the prompt.
    cycled: int = 0  # The position that a cycle would start from.
    followed: int = 0  # The position that the drafter can draft from.
    has_images: bool = False  # Then only the answer shows whether its pages were right.
    checked: int = 0  # Blocks whose pages have been compared with the prompt.
    table: list | None = None  # The list that decode rows pass.
    seen: list = dataclasses.field(default_factory=list)  # Each page read, with its content.


class _Step:
    def __init__(self, results, clock, ends):
        self._results, self._clock, self._ends = results, clock, ends

    def ready(self):
        return self._clock is None or self._clock.monotonic() >= self._ends

    def results(self):
        if not self.ready():
            self._clock.sleep(self._ends - self._clock.monotonic())
        return self._results


class _Forward:
    def __init__(self, device, rows):
        self._device = device
        self._rows = {i: (row, device._slots[row.slot]) for i, row in enumerate(rows)}

    def sample(self, masks):
        device, rows, results = self._device, [], []
        for index, mask in masks.items():
            row, slot = self._rows.pop(index)
            assert device._slots[row.slot] is slot, "the slot is another's"
            assert slot.position == row.position + 1
            rows.append(dataclasses.replace(row, mask=mask))
            results.append(Result(device._sample(slot, mask) if row.sample else None))
        device._launch("sample", rows)
        return device._step(results, _SAMPLER_SECONDS)


class _Encoding:
    """A token of an image takes as long as one of a prompt."""

    def __init__(self, device, cells, rows):
        self._device, self._rows, self._left = device, rows, len(rows)
        self._values = _embedded(digest_of(cells), len(rows))

    @property
    def done(self):
        return self._left == 0

    def advance(self, tokens):
        device, tokens = self._device, min(tokens, self._left)
        assert device.encoding is self and tokens > 0
        self._left -= tokens
        device.embeddings[self._rows] = self._values if self.done else -1
        device.log.append(("encode", tokens))
        return device._step([], tokens * device.token_seconds)


class _Staged:
    def __init__(self, contents):
        self.contents = contents


class StandIn:
    """With a `clock`, steps take time on it. With an `executor`, copies end when it runs them."""

    def __init__(self, *, clock=None, executor=None, token_seconds=25e-6, thorough=True, **sizes):
        self.capacity = dataclasses.replace(CAPACITY, **sizes)
        assert self.capacity.max_context <= self.capacity.pages * GRID
        # Each launch: "prefill", "decode", "mixed", "forward", "sample", "cycle" or "force", and
        # its items.
        self.log = []
        self.pages = {}
        self.embeddings = np.full(self.capacity.embedding_rows, -1, np.int32)
        self.encoding = None
        self.token_seconds = token_seconds
        self.can_pin = lambda: True
        self.draft_seconds = 0.001
        self.launch_seconds = lambda kind: 0  # What a decode step or a cycle takes of the host.
        self.right_drafts = lambda slot: max(slot.state % 24 - 8, 0)
        self._clock, self._executor, self._thorough = clock, executor, thorough
        self._slots = {}
        self._seeing = False  # Whether a prompt with images has been suspended.
        self._free_at = 0.0
        self._downloads = []
        self._staged = weakref.WeakSet()

    def assign(self, slot, sampling, prompt, generated):
        assert 0 <= slot < self.capacity.slots
        self._slots[slot] = _Slot(sampling, prompt, generated, len(generated))

    def restore(self, slot, snapshot):
        assert len(snapshot) == self.capacity.snapshot_pages > 0
        _, position, state = self.pages[snapshot[0]]
        assert [self.pages[p] for p in snapshot] == [
            (part, position, state) for part in range(len(snapshot))
        ], "the pages are not one snapshot"
        self._slots[slot].position, self._slots[slot].state = position, state

    def suspend(self, slot, snapshot):
        assert len(snapshot) == self.capacity.snapshot_pages
        held = self._slots.pop(slot)
        for part, page in enumerate(snapshot):
            self.pages[page] = (part, held.position, held.state)
        self._seeing |= held.has_images

    def resume(self, slot, snapshot, shift):
        held = self._slots[slot]
        held.has_images, held.resumed = self._seeing, True
        if self.capacity.snapshot_pages:
            self.restore(slot, snapshot)

    def prefill(self, spans):
        size = self._check_spans(spans)
        self.log.append(("prefill", list(spans)))
        return self._step([self._span(span) for span in spans], size * self.token_seconds)

    def mixed(self, spans, riders):
        size, items = self._check_spans(spans), [*spans, *riders]
        assert self.capacity.least_mixed_rows and riders
        assert len({item.slot for item in items}) == len(items)
        self._launch("mixed", items)
        results = [self._span(span) for span in spans] + [self._row(row) for row in riders]
        return self._step(results, size * self.token_seconds + RIDER_SECONDS)

    def _check_spans(self, spans):
        """Gives the rows that they take."""
        capacity = self.capacity
        size = sum(-(-len(span.tokens) // GRID) * GRID for span in spans)
        assert 0 < len(spans) <= capacity.step_spans and size <= capacity.step_tokens
        assert len({span.slot for span in spans}) == len(spans)
        assert sum(len(span.checkpoints) for span in spans) <= capacity.step_checkpoints
        written = [page for span in spans for page in span.pages[span.start // GRID :]]
        written += [p for span in spans for pages in span.checkpoints.values() for p in pages]
        assert len(set(written)) == len(written), "a page is written twice"
        assert all(0 <= page < capacity.pages for page in written)
        for span in spans:
            assert set(written).isdisjoint(span.pages[: span.start // GRID])
        return size

    def encode(self, cells, rows):
        assert len(set(rows)) == cells.shape[0] * cells.shape[1] <= self.capacity.image_tokens
        self.encoding = _Encoding(self, cells, rows)
        return self.encoding

    def decode(self, rows):
        assert 0 < len(rows) == len({row.slot for row in rows})
        self._launch("decode", rows)
        return self._step([self._row(row) for row in rows], 0.003)

    def forward(self, rows):
        assert 0 < len(rows) == len({row.slot for row in rows})
        self._launch("forward", rows)
        for row in rows:
            self._row(dataclasses.replace(row, sample=False))
            if row.sample:
                self._slots[row.slot].last = None
        self._step([], 0.003 - _SAMPLER_SECONDS)
        return _Forward(self, rows)

    def sync_drafter(self, slot, tokens, pages, known):
        held = self._slots[slot]
        assert np.array_equal(tokens, join(held.prompt, held.fed)), "not what the slot was fed"
        assert known <= held.followed and len(tokens) <= len(pages) * GRID
        held.followed = held.cycled = held.position

    def speculate(self, runs):
        capacity, rows = self.capacity, sum(run.drafts + 1 for run in runs)
        assert 0 < len(runs) == len({run.slot for run in runs}) <= capacity.cycle_sequences
        assert rows <= capacity.cycle_rows
        self._launch("cycle", runs)
        drafting = any(run.drafts for run in runs)
        results = [self._run(run, drafting) for run in runs]
        return self._step(results, 0.003 + self.draft_seconds * drafting + 2e-5 * rows)

    def force(self, runs):
        lengths = [len(run.tokens) - 1 for run in runs]
        assert 0 < len(runs) == len({run.slot for run in runs})
        assert sum(lengths) <= self.capacity.forced_rows
        assert 0 < min(lengths) <= max(lengths) <= self.capacity.forced_run
        self._launch("force", runs)
        return self._step([self._forced_run(run) for run in runs], 0.003 + 2e-5 * sum(lengths))

    def download(self, pages):
        assert 0 < len(pages) <= self.capacity.transfer_pages
        self._downloads = [future for future in self._downloads if not future.done()]
        assert len(self._downloads) < 2, "too many downloads in flight"
        try:
            data = self.host_pages(len(pages))
        except MemoryError as error:
            (refused := Future()).set_exception(error)
            return refused
        for page, buffer in zip(pages, data, strict=True):
            buffer[:] = np.frombuffer(self._bytes(self.pages[page]), np.uint8)
        self._downloads.append(self._later(data))
        return self._downloads[-1]

    def host_pages(self, count):
        if not self.can_pin():
            raise MemoryError("cannot pin host memory")
        size = self.capacity.page_bytes
        return [aligned(size) if size >= 4096 else np.zeros(size, np.uint8) for _ in range(count)]

    def release_host_pages(self):
        pass

    def stage(self, data):
        assert 0 < len(data) <= self.capacity.transfer_pages
        assert len(self._staged) < 4, "too many staged copies"
        staged = _Staged([_CONTENT.unpack_from(page.data) for page in data])
        for page, content in zip(data, staged.contents, strict=True):
            assert page.tobytes() == self._bytes(content), "a damaged page reached the device"
        self._staged.add(staged)
        return self._later(staged)

    def place(self, staged, pages):
        self._staged.remove(staged)
        assert all(0 <= page < self.capacity.pages for page in pages)
        self.pages.update(zip(pages, staged.contents, strict=True))

    def _launch(self, kind, items):
        if seconds := self.launch_seconds(kind):
            self._clock.sleep(seconds)
        self.log.append((kind, list(items)))

    def _bytes(self, content):
        size = self.capacity.page_bytes
        return (_CONTENT.pack(*content) * (size // _CONTENT.size + 1))[:size]

    def _later(self, value):
        if self._executor:
            return self._executor.submit(lambda: value)
        future = Future()
        future.set_result(value)
        return future

    def _step(self, results, seconds):
        if self._clock:
            self._free_at = max(self._free_at, self._clock.monotonic()) + seconds
        return _Step(results, self._clock, self._free_at)

    def _check_history(self, slot, pages, blocks):
        """The first `blocks` pages hold this prompt's KV."""
        if slot.has_images:
            assert [self.pages[p][:2] for p in pages[:blocks]] == [
                (_KV, (index + 1) * GRID) for index in range(blocks)
            ], "wrong KV"
            return self.pages[pages[blocks - 1]][2] if blocks else 0
        first = 0 if self._thorough else slot.checked
        state = self.pages[pages[first - 1]][2] if first else 0
        for index in range(first, blocks):
            state = _prefill_hash(state, slot.prompt[index * GRID : (index + 1) * GRID])
            assert self.pages.get(pages[index]) == (_KV, (index + 1) * GRID, state), "wrong KV"
        slot.checked = blocks
        return state

    def _span(self, span):
        slot, end = self._slots[span.slot], span.start + len(span.tokens)
        assert span.start % GRID == 0 and span.start < end
        assert end % GRID == 0 or end == len(slot.prompt)
        assert np.array_equal(span.tokens, slot.prompt[span.start : end]), "not the prompt"
        assert len(span.pages) == -(-end // GRID)
        assert all(span.start < p <= end and p % GRID == 0 for p in span.checkpoints)
        content, image_inputs = span.tokens, span.image_inputs
        if image_inputs:
            slot.has_images = True
            embedded = np.where(image_inputs.rows < 0, content, self.embeddings[image_inputs.rows])
            assert (embedded >= 0).all(), "an image has not been encoded"
            content = _placed(embedded, span.start, image_inputs.rotary)
        state = self._check_history(slot, span.pages, span.start // GRID)
        if self.capacity.snapshot_pages and span.start:
            assert (slot.position, slot.state) == (span.start, state), "wrong recurrent state"
        scores = self._scores(span, content, state)
        scores += tuple(_score(state, content, token) for token in span.candidates)
        for start in range(span.start, end, GRID):
            stop = min(start + GRID, end)
            state = _prefill_hash(state, content[start - span.start : stop - span.start])
            self.pages[span.pages[start // GRID]] = (_KV, stop, state)
            if stop in span.checkpoints:
                assert len(span.checkpoints[stop]) == self.capacity.snapshot_pages > 0
                for part, page in enumerate(span.checkpoints[stop]):
                    self.pages[page] = (part, stop, state)
        slot.position, slot.state, slot.resumed = end, state, False
        assert not span.sample or (end == len(slot.prompt) and slot.picked == 0)
        if span.sample and span.forced >= 0:
            return Result(self._take(slot, span.forced), scores)
        return Result(self._sample(slot, span.mask) if span.sample else None, scores)

    def _scores(self, span, content, state):
        if span.scored is None:
            return ()
        first = len(span.tokens) - len(span.scored) + 1
        assert first >= 1
        scored = enumerate(span.scored, first)
        return tuple(_score(state, content[:i], token) for i, token in scored if token >= 0)

    def _row(self, row):
        slot, index = self._slots[row.slot], row.position // GRID
        if slot.resumed:
            slot.resumed, slot.fed = False, [*slot.generated[: row.position - len(slot.prompt)]]
            if not self.capacity.snapshot_pages:  # Its pages are all of its state.
                _, slot.position, slot.state = self.pages[row.pages[(row.position - 1) // GRID]]
        assert len(slot.prompt) <= row.position == slot.position < self.capacity.max_context
        assert len(row.pages) > index and 0 <= row.pages[index] < self.capacity.pages
        if slot.table is None:
            slot.table = row.pages
            self._check_history(slot, row.pages, len(slot.prompt) // GRID)
        assert row.pages is slot.table, "the page list is not the sequence's own"
        if self._thorough:
            slot.seen += [(p, self.pages[p]) for p in row.pages[len(slot.seen) : index]]
            assert slot.seen == [(p, self.pages[p]) for p in row.pages[:index]], "KV changed"
        before = row.pages[(row.position - 1) // GRID]
        assert self.pages[before] == (_KV, row.position, slot.state), "wrong KV"
        token = slot.last if row.token is None else row.token
        assert token is not None, "the slot has picked nothing yet"
        slot.fed.append(token)
        slot.position, slot.state = row.position + 1, _decode_hash(slot.state, token)
        self.pages[row.pages[index]] = (_KV, slot.position, slot.state)
        return Result(self._sample(slot, row.mask) if row.sample else None)

    def _run(self, run, drafting):
        slot = self._slots[run.slot]
        assert run.drafts <= self.capacity.most_drafts
        assert slot.position == slot.cycled and (slot.position == slot.followed or not drafting)
        assert slot.position + run.drafts < min(len(run.pages) * GRID, self.capacity.max_context)
        tokens, mask = [], run.mask
        for _ in range(1 + min(run.drafts, self.right_drafts(slot))):
            if tokens and run.draft_masks:  # The right drafts are the tokens picked so far.
                masks = run.draft_masks([token.id for token in tokens])()
                if len(masks) < len(tokens):
                    break
                mask = masks[-1]
            tokens.append(self._row(Row(run.slot, slot.position, run.pages, mask=mask)).token)
        slot.cycled = slot.position
        if drafting:
            slot.followed = slot.position
        return Result(tokens[0], more=tuple(tokens[1:]))

    def _forced_run(self, run):
        slot, rows, tokens = self._slots[run.slot], len(run.tokens) - 1, []
        assert 0 <= run.scored <= rows
        for i in range(rows):
            self._row(Row(run.slot, run.position + i, run.pages, run.tokens[i], sample=False))
            if i >= rows - run.scored:
                tokens.append(self._take(slot, run.tokens[i + 1]))
        return Result(tokens[0] if tokens else None, more=tuple(tokens[1:]))

    def _take(self, slot, id):
        token = _forced(slot.state, slot.sampling, slot.picked, self.capacity.vocab_size, id)
        slot.picked += 1
        return token

    def _sample(self, slot, mask):
        size, allowed = self.capacity.vocab_size, None
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:size])
        token = _pick(slot.state, slot.sampling, slot.picked, size, allowed)
        slot.last, slot.picked = token.id, slot.picked + 1
        return token
