"""Cuts streamed text at a stop string."""

from collections.abc import Sequence

from kapitsa_jax.chat.scanner import Scanner


class StopFilter:
    """Lets text through up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._has_stops = bool(stops)
        self._passed: list[str] = []
        self._scanner = Scanner()
        self._reader = self._scanner.until(stops, self._passed.append)

    def feed(self, text: str) -> str:
        if not self._has_stops:
            return text
        if self.found is not None:
            return ""
        self._scanner.feed(text)
        try:
            next(self._reader)
        except StopIteration as end:
            self.found = end.value
        passed = "".join(self._passed)
        self._passed.clear()
        return passed

    def flush(self) -> str:
        """Gives up what was held back."""
        return "" if self.found is not None else self._scanner.take(len(self._scanner.text))
