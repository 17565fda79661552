"""Reads text that arrives in pieces as if it were all there.

A parser is a generator that uses these methods with `yield from`, and so is suspended whenever the
answer depends on text to come. That is why its result cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator, Sequence

type Waits[T] = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # Arrived and not yet taken.
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def more(self) -> Waits[bool]:
        """Whether any text is left."""
        while not (self.text or self.ended):
            yield
        return bool(self.text)

    def sees(self, *words: str) -> Waits[str]:
        """The word that comes next, if any. No word may be a prefix of another."""
        while True:
            for word in words:
                if self.text.startswith(word):
                    return word
            if self.ended or not any(word.startswith(self.text) for word in words):
                return ""
            yield

    def accept(self, *words: str) -> Waits[str]:
        """Like `sees`, and takes the word."""
        return self.take(len((yield from self.sees(*words))))

    def space(self) -> Waits[str]:
        """Takes white space."""
        taken = ""
        while (yield from self.more()) and self.text[0].isspace():
            taken += self.take(len(self.text) - len(self.text.lstrip()))
        return taken

    def until(self, words: Sequence[str], sink: Callable[[str], object]) -> Waits[str]:
        """Passes on the text before the first word to be completed, and takes that word.

        Gives the word, or nothing if the text ends first.
        """
        while True:
            found = [(at + len(w), at, w) for w in words if (at := self.text.find(w)) >= 0]
            if found:
                _, start, word = min(found)
                sink(self.take(start))
                return self.take(len(word))
            held = 0 if self.ended else max((_overlap(self.text, w) for w in words), default=0)
            sink(self.take(len(self.text) - held))
            if self.ended:
                return ""
            yield


def _overlap(text: str, word: str) -> int:
    """The length of the longest end of `text` that starts `word`."""
    start = text.find(word[0], max(len(text) - len(word) + 1, 0))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return 0 if start < 0 else len(text) - start
