"""Speeds measured at run time. They choose how work is done, and so never change a bit."""

import math

from kapitsa_jax.cache.keys import BLOCK_TOKENS

_MIB = 1 << 20
_BAND_TOKENS = 4096
_GROWTH = 1.3  # Assumed cost of a token in the next band of positions, until that is measured.


class Meter:
    """Seconds per unit of work, over about the last `window` units."""

    def __init__(self, window: float, units: float = 0.0, seconds: float = 0.0) -> None:
        self._window = window
        self._units = units
        self._seconds = seconds
        self._busy_until = -math.inf

    def add(self, units: float, start: float, end: float) -> None:
        """Records work as it ends. Time that overlaps earlier work counts once."""
        keep = math.exp(-units / self._window)
        self._units = self._units * keep + units
        self._seconds = self._seconds * keep + max(end - max(start, self._busy_until), 0.0)
        self._busy_until = max(self._busy_until, end)

    def seconds(self, units: float) -> float:
        return units * self._seconds / self._units if self._units else 0.0

    def decay(self) -> None:
        """Raises the estimated speed, so that one slow period does not rule a tier out for ever."""
        self._seconds *= 0.98


class Rates:
    def __init__(self, step_tokens: int, page_bytes: int) -> None:
        # Bytes. Each starts from a typical speed, so that a few small copies say little.
        self.upload = Meter(1024 * _MIB, 32 * _MIB, 32 * _MIB / 20e9)
        self.read = Meter(1024 * _MIB, 32 * _MIB, 32 * _MIB / 2e9)
        # Pages from the shared tier, where each costs a request however small it is.
        self.fetch = Meter(512, 4, 4 * page_bytes / 1e9)
        self.decode = Meter(16)  # Steps.
        self._step_tokens = step_tokens
        # Attention makes a token dearer the later it stands, so each band has its own meter.
        self._prefill: dict[int, Meter] = {}
        # A mixed step's time includes its replies', so it says only how long the next will take.
        self._mixed: dict[int, Meter] = {}

    def add_prefill(
        self, tokens: int, position: int, start: float, end: float, mixed: bool = False
    ) -> None:
        meters = self._mixed if mixed else self._prefill
        meters.setdefault(_band(position), Meter(2 * self._step_tokens)).add(tokens, start, end)

    def token_seconds(self, position: int, mixed: bool = False) -> float | None:
        """What a prompt token costs at a position; None until a prefill step has been timed."""
        if not (meters := self._mixed if mixed and self._mixed else self._prefill):
            return None
        band = _band(position)
        nearest = min(meters, key=lambda known: abs(known - band))
        return meters[nearest].seconds(1) * _GROWTH ** max(band - nearest, 0)

    def prefill_seconds(self, start: int, end: int) -> float | None:
        """The time to compute the blocks between two depths."""
        if not self._prefill:
            return None
        position, stop, total = start * BLOCK_TOKENS, end * BLOCK_TOKENS, 0.0
        while position < stop:
            edge = min(_BAND_TOKENS << _band(position), stop)
            total += (edge - position) * (self.token_seconds(position) or 0.0)
            position = edge
        return total


def _band(position: int) -> int:
    return (position // _BAND_TOKENS).bit_length()
