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
from kapitsa_jax.runner import capture, cuda

_TRIES = 3
_SLACK = 8 << 20  # For the tables of tuples, which XLA keeps in and beside the temporaries.


def lower(step: Callable[..., Any], arguments: Sequence[Any], workspace_bytes: int) -> Any:
    """For `Replay`, a step `(params, state, *inputs) -> (state, *outputs)`."""
    params, state, *inputs = arguments
    jitted = jax.jit(step)
    _, *outputs = jax.eval_shape(jitted, *arguments)

    def replayed(donated: tuple[Any, ...], params: Any, *inputs: Any) -> Any:
        return capture.finish(jitted(params, donated[0], *inputs), workspace_bytes)

    program = jax.jit(replayed, donate_argnums=0, keep_unused=True)
    return program.lower((state, *outputs), params, *inputs)


class Replay:
    """Called as the step is. An input that is a JAX array must stay where it is; others are copied.

    Without `copy`, the outputs hold until the next call, and only a program may read them.
    """

    def __init__(self, program: Any, copy: Callable[..., Any] | None) -> None:
        self.misses = 0  # Calls that the graph could not serve.
        self._program, self._copy = program, copy
        self.graph: cuda.Graph | None = None
        self._outputs = _zeros(program.out_info[1:])
        self._buffers: list[Any] = []  # For each argument that is copied; else None.
        self._addresses: list[list[int]] = []
        self._checked: list[Callable[[], Any]] = []

    def memory_analysis(self) -> Any:
        return self._program.memory_analysis()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        params, state, *inputs = arguments
        if self.graph and all(map(self._is_in_place, range(len(arguments)), arguments)):
            each = zip(self._buffers, self._addresses, arguments, strict=True)
            copied = ((at[0], given) for own, at, given in each if own is not None)
            cuda.driver(0).write(self.graph.stream, copied)
            cuda.driver(0).launch(self.graph)
        else:
            if self.graph:
                say("A step's arrays have moved, so it has lost its CUDA graph and is slower.")
            # For good, since a later array at the old address may still be on its way there.
            self.graph, self.misses = None, self.misses + 1
            state, *outputs = self._program((state, *self._outputs), params, *inputs)
            self._outputs = tuple(outputs)
        return state, *(self._copy(self._outputs) if self._copy else self._outputs)

    def prepare(self, arguments: tuple[Any, ...]) -> None:
        """Takes the step's arguments, with None in place of each that is to be copied."""
        self.graph = None
        each = zip(arguments[2:], self._program.in_avals[0][2:], strict=True)
        self._buffers = [None, None, *(_zeros(s) if given is None else None for given, s in each)]
        placed, _ = jax.block_until_ready((self._placed(arguments), self._outputs))
        self._addresses = list(map(_addresses, placed))
        self._checked = [lambda: None] * len(arguments)

    def capture(self, arguments: tuple[Any, ...], size: int) -> tuple[Any, capture.Capture]:
        """Gives the state, whose contents this leaves undefined, and a graph that is not in use."""
        params, state, *inputs = self._placed(arguments)
        before = _addresses(donated := (state, *self._outputs))
        found, results = capture.capture(lambda: self._program(donated, params, *inputs))
        self._outputs = tuple(results[1:])
        if found.graph and not before == list(found.results) == _addresses(results):
            found.fault = "XLA moves its results"
        if self.memory_analysis().temp_size_in_bytes > size + _SLACK // 4:
            found.fault = "its temporaries do not fit the workspace"
        return results[0], found

    def _placed(self, arguments: tuple[Any, ...]) -> list[Any]:
        each = zip(self._buffers, arguments, strict=True)
        return [given if own is None else own for own, given in each]

    def _is_in_place(self, index: int, given: Any) -> bool:
        if (own := self._buffers[index]) is not None:
            alike = isinstance(given, np.ndarray) and given.flags.c_contiguous
            return alike and (given.shape, given.dtype) == (own.shape, own.dtype)
        if self._checked[index]() is not given:
            if _addresses(given) != self._addresses[index]:
                return False
            self._checked[index] = weakref.ref(given)
        return True


def capture_all(
    replays: Mapping[Any, Replay], arguments: Callable[[Any, Any], Any], state: Any, size: int
) -> tuple[Any, list[jax.Array]]:
    """Gives the state, and the workspace, which must be held. `arguments` takes a key and a state.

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
            state, found[key] = replay.capture(arguments(key, state), size)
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


def copy(outputs: Any) -> Any:
    return jax.tree.map(jnp.copy, outputs)


def _zeros(shapes: Any) -> Any:
    return jax.device_put(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))


def _addresses(tree: Any) -> list[int]:
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]
