"""What the sampler is told about each row."""

import enum
from typing import NamedTuple

import jax

# Below this temperature the scaled logits would overflow, and sampling is greedy anyway.
COLDEST = 1e-6
FEW = 64  # Up to this top-k, the candidates are selected once and the rest is done on them.
PENALISED, BIASED = 1, 2  # The bits of `Field.ADJUSTED`.


class Field(enum.IntEnum):
    """The columns of a row of settings, all int32. Those from TEMPERATURE on hold float32 bits."""

    SLOT = 0  # The slot that records the token; negative for none.
    POSITION = enum.auto()  # Of the token that is sampled.
    FORCED = enum.auto()  # A token to score instead of sampling one; else negative.
    ADJUSTED = enum.auto()  # Whether the slot's counts apply, and whether its bias does.
    SEED_LOW = enum.auto()
    SEED_HIGH = enum.auto()
    CHOICE = enum.auto()
    TOP_K = enum.auto()
    TOP_LOGPROBS = enum.auto()
    TEMPERATURE = enum.auto()
    TOP_P = enum.auto()
    MIN_P = enum.auto()
    PRESENCE = enum.auto()
    FREQUENCY = enum.auto()
    REPETITION = enum.auto()


NOISE_KEY = (Field.SEED_HIGH, Field.SEED_LOW, Field.CHOICE, Field.POSITION)


class Rows(NamedTuple):
    settings: jax.Array  # int32[rows, len(Field)]
    mask: jax.Array  # uint32[rows, vocabulary / 32]: a bit for each token allowed.
    # int32[rows, any]: tokens that count as generated too, and after them ids past the vocabulary.
    drafted: jax.Array | None = None


class Tables(NamedTuple):
    """Each is [slots, vocabulary or more]."""

    counts: jax.Array  # int32: twice the times generated, plus 1 if prompted.
    bias: jax.Array  # float32
