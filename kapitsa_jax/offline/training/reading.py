"""Reads files of conversations once, so that they may be pipes."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tqdm

from kapitsa_jax.chat.conversation import Conversation
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.errors import RequestError, StartupError
from kapitsa_jax.offline.jsonl import Line, read_lines
from kapitsa_jax.offline.training.examples import Example, make_examples

type Parser = Callable[[dict[str, Any]], Conversation]  # Raises RequestError.


class Reader:
    def __init__(self, model: ChatModel, parse: Parser, row_tokens: int) -> None:
        self._model, self._parse, self._row_tokens = model, parse, row_tokens
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Of the objects read so far, however they were saved."""
        return self._hash.hexdigest()

    def skim(self, path: Path) -> None:
        for _ in self._lines(path):
            pass

    def examples(self, path: Path) -> Iterator[Example]:
        """Reports each line that it cannot use, and goes on."""
        used = skipped = 0
        for line in self._lines(path):
            try:
                if line.error:
                    raise RequestError(line.error)
                yield from make_examples(self._model, self._parse(line.value), self._row_tokens)
                used += 1
            except RequestError as error:
                # A template's refusal may quote the data.
                reason = json.dumps(str(error), ensure_ascii=False)[1:-1].replace('\\"', '"')
                tqdm.tqdm.write(f"{path}, line {line.number}: {reason}", sys.stderr)
                skipped += 1
        if not used:
            raise StartupError(f"{path} holds no conversation that can be used.")
        print(f"{path}: {used} conversations; {skipped} lines skipped", file=sys.stderr)

    def _lines(self, path: Path) -> Iterator[Line]:
        for line in tqdm.tqdm(read_lines(path), "Reading", unit=" lines", delay=2):
            if not line.error:
                self._hash.update(json.dumps(line.value).encode())
            yield line
        self._hash.update(b"\n")
