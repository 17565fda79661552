"""Replays the model's steps from CUDA graphs of our own.

XLA visits every kernel on the host at each launch of its own graphs, which takes about as long as
a small step does on the device. And before JAX 0.12 they keep kernels from overlapping.

A graph has fixed addresses. The weights and the state keep theirs, since all that changes them is
donated. Each graph has its own inputs and outputs, and all share one workspace.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kapitsa_jax.console import say
from kapitsa_jax.runner import capture, streams

_TRIES = 3
_SLACK = 8 << 20  # For the tables of tuples, which XLA keeps in and beside the temporaries.


def lower(
    step: Callable[..., Any], arguments: Sequence[Any], donated: Sequence[int], workspace_bytes: int
) -> Any:
    """For `Replay`, a step that gives its `donated` arguments and then its outputs."""
    jitted = jax.jit(step)
    held, others = _part(arguments, donated)
    outputs = _as_tuple(jax.eval_shape(jitted, *arguments))[len(donated) :]

    def replayed(held: tuple[Any, ...], *others: Any) -> Any:
        given = list(others)
        for index, value in zip(donated, held, strict=False):
            given.insert(index, value)
        return capture.finish(_as_tuple(jitted(*given)), workspace_bytes)

    return jax.jit(replayed, donate_argnums=0, keep_unused=True).lower((*held, *outputs), *others)


class Replay:
    """Called as the step is. An input that was given to `prepare` must stay where it is.

    Others are copied, but a read-only NumPy array only if it is not the one that the last call had.

    A graph changes arrays without JAX's knowing, so only a program or its stream may read what was
    donated. That holds for the outputs too, which last until the next call.
    """

    def __init__(self, program: Any, donated: Sequence[int]) -> None:
        self.misses = 0  # Calls that the graph could not serve.
        self._program, self._donated = program, donated
        self.graph: streams.Graph | None = None
        self.outputs = _zeros(program.out_info[len(donated) :])
        self._buffers: list[Any] = []  # For each argument that is copied; else None.
        self._addresses: list[list[int]] = []
        # For each argument, one that needs no second look: it is in place, or in its buffer.
        self._seen: list[Callable[[], Any]] = []

    def memory_analysis(self) -> Any:
        return self._program.memory_analysis()

    def __call__(self, *arguments: Any) -> Any:
        fresh = [i for i, seen in enumerate(self._seen) if seen() is not arguments[i]]
        if self.graph and all(self._is_in_place(i, arguments[i]) for i in fresh):
            for index in fresh:
                self._take(index, arguments[index], self.graph.stream)
            self.graph.stream.launch(self.graph)
            results = *_part(arguments, self._donated)[0], *self.outputs
        else:
            if self.graph:
                say("A step's arrays have moved, so it has lost its CUDA graph and is slower.")
            # For good, since a later array at the old address may still be on its way there.
            self.graph, self.misses = None, self.misses + 1
            results = self._run(arguments, _blank(self.outputs))  # JAX may still read the last.
        return results if len(results) > 1 else results[0]

    def prepare(self, arguments: Sequence[Any]) -> None:
        """Takes the step's arguments, with None in place of each that is to be copied."""
        self.graph = None
        shapes = list(self._program.in_avals[0][1:])
        for index in self._donated:
            shapes.insert(index, None)
        each = zip(arguments, shapes, strict=True)
        self._buffers = [_zeros(shape) if given is None else None for given, shape in each]
        placed, _ = jax.block_until_ready((self._placed(arguments), self.outputs))
        self._addresses = list(map(_addresses, placed))
        self._seen = [_nothing] * len(arguments)

    def capture[T](
        self, arguments: Sequence[Any], state: T, size: int
    ) -> tuple[T, capture.Capture]:
        """Gives a graph that is not in use, and `state` with new arrays for those it donated.

        Their contents are undefined.
        """
        old = jax.tree.leaves(_part(arguments, self._donated)[0])
        before = _addresses((old, self.outputs))
        found, results = capture.capture(lambda: self._run(self._placed(arguments), self.outputs))
        held, self.outputs = results[: len(self._donated)], results[len(self._donated) :]
        if found.graph and not before == list(found.results) == _addresses(results):
            found.fault = "XLA moves its results"
        if self.memory_analysis().temp_size_in_bytes > size + _SLACK // 4:
            found.fault = "its temporaries do not fit the workspace"
        new = dict(zip(map(id, old), jax.tree.leaves(held), strict=True))
        return jax.tree.map(lambda leaf: new.get(id(leaf), leaf), state), found

    def _run(self, arguments: Sequence[Any], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        held, others = _part(arguments, self._donated)
        return self._program((*held, *outputs), *others)

    def _take(self, index: int, given: Any, stream: streams.Stream) -> None:
        if self._buffers[index] is None:  # It is in place.
            self._seen[index] = weakref.ref(given)
        elif isinstance(given, np.ndarray):
            stream.write(self._addresses[index][0], given)
            self._seen[index] = _nothing if given.flags.writeable else weakref.ref(given)
        else:
            stream.copy(self._addresses[index][0], given.unsafe_buffer_pointer(), given.nbytes)
            self._seen[index] = _nothing

    def _placed(self, arguments: Sequence[Any]) -> list[Any]:
        each = zip(self._buffers, arguments, strict=True)
        return [given if own is None else own for own, given in each]

    def _is_in_place(self, index: int, given: Any) -> bool:
        if (own := self._buffers[index]) is not None:
            alike = isinstance(given, jax.Array) or given.flags.c_contiguous
            return alike and (given.shape, given.dtype) == (own.shape, own.dtype)
        return _addresses(given) == self._addresses[index]


def capture_all(
    replays: Mapping[Any, Replay], arguments: Callable[[Any, Any], Any], state: Any, size: int
) -> tuple[Any, list[jax.Array]]:
    """Gives the state, and the workspace, which must be held.

    `state` has all that any step is donated, and `arguments` takes a key and such a state.
    XLA frees a program's temporaries as it returns, so each capture is given the same block for
    them, and we then take that. Should a block be freed elsewhere meanwhile, it is tried again.
    """
    for key, replay in replays.items():
        replay.prepare(arguments(key, state))
    allocate = jax.jit(lambda: jnp.zeros((size + _SLACK) // 4, jnp.uint32)).lower().compile()
    failed = []
    for _ in range(_TRIES):
        found = {}
        for key, replay in replays.items():
            state, found[key] = replay.capture(arguments(key, state), state, size)
        jax.block_until_ready(state)  # By then XLA holds nothing more of those runs.
        workspace = allocate()
        start = workspace.unsafe_buffer_pointer()
        sound = {key: each for key, each in found.items() if not each.fault}
        if all(0 <= each.workspace - start <= _SLACK // 2 for each in sound.values()):
            for key, each in found.items():
                if each.fault:
                    say(f"The step {key} has no CUDA graph, and is slower: {each.fault}.")
                else:
                    replays[key].graph = each.graph
            return state, [workspace] if sound else []
        failed.append(workspace)
    say("The steps have no CUDA graphs, and are slower: their workspace could not be kept.")
    return state, []


@jax.jit
def _blank(outputs: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, outputs)


def _part(arguments: Sequence[Any], donated: Sequence[int]) -> tuple[list[Any], list[Any]]:
    others = [given for i, given in enumerate(arguments) if i not in donated]
    return [arguments[i] for i in donated], others


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _nothing() -> None:
    """Stands for a reference to no argument."""


def _zeros(shapes: Any) -> Any:
    return jax.device_put(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))


def _addresses(tree: Any) -> list[int]:
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]
