"""Compares what a graph returns at a graph break, where only Python sees it.

Such a value may be printed, queued or branched on, and then be gone. Eager has no name for it, so
the reference is a fresh trace of the same code, whose graphs run on eager operators.
"""

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.run_once import Key, Observation
from jitlab.core.report.measurements import Comparison
from jitlab.core.torch_api import graph_runs, tensor_internals
from jitlab.core.torch_api.graph_runs import LiveGraph
from jitlab.core.trials.state.reach import autograd_nodes
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial

_ENTRY = re.compile(r"result\['(output \d+ of graph run \d+ in [^']*)'\]")
_MOST_RUNS = 1000


class LooseEnds:
    """Which outputs of graphs go neither into a later graph, nor into what is compared."""

    def __init__(self) -> None:
        self._runs = 0
        self._by_memory: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        self._by_edge: dict[tuple[int, int], str] = {}
        self.names: set[str] = set()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return graph_runs.wrapped(self._run)

    def _run(self, graph: LiveGraph, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
        self._tie_memory(inputs)
        given = {each.untyped_storage() for each in _tensors(inputs)}
        outputs = run()
        self._runs += 1
        for name, tensor in _named(graph, self._runs, outputs).items():
            if tensor.untyped_storage() not in given:
                self._by_memory.setdefault(tensor.untyped_storage(), set()).add(name)
                self.names.add(name)
                if tensor.grad_fn is not None:
                    self._by_edge[_edge(tensor.grad_fn, tensor.output_nr)] = name
        return outputs

    def tie(self, values: Sequence[Any]) -> None:
        """`values` will be compared. Autograd shows which outputs eager code computed them from."""
        self._tie_memory(values)
        if self.names.intersection(self._by_edge.values()):
            edges = (edge for n in autograd_nodes(_tensors(values)) for edge in n.next_functions)
            self.names -= {self._by_edge.get(_edge(*edge)) for edge in edges if edge[0]}

    def _tie_memory(self, values: Sequence[Any]) -> None:
        for tensor in _tensors(values):
            self.names -= self._by_memory.pop(tensor.untyped_storage(), set())


def looked_at(trial: Trial, variant: Variant, names: set[str]) -> set[str]:
    """Those of `names` that Python reads or keeps. At a break, a graph also returns dead variables.

    This takes one more run, in which those outputs tell of their use.
    """
    used: set[str] = set()
    alive: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
    runs = itertools.count(1)

    class Telling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            given = {id(each) for each in tensor_internals.tree_leaves((args, kwargs))}
            used.update(name for name, each in alive.items() if id(each) in given)
            with tensor_internals.as_plain_tensors():
                return fn(*args, **(kwargs or {}))

    def swap(graph: LiveGraph, run: Callable[[], Any], _: object) -> Any:
        outputs = run()
        named = _named(graph, next(runs), outputs).items()
        swapped = {
            id(t): alive.setdefault(n, t.as_subclass(Telling)) for n, t in named if n in names
        }
        if not isinstance(outputs, list | tuple):
            return swapped.get(id(outputs), outputs)
        return type(outputs)(swapped.get(id(each), each) for each in outputs)

    try:
        # A guard on such a tensor fails, and must not add a graph to the user's code.
        with graph_runs.wrapped(swap):
            trial.run(variant, lambda: torch.compiler.set_stance("eager_on_recompile"))
        return used | set(alive)
    except Exception:  # The code has refused a subclass, and so has looked at it.
        return names
    finally:
        trial.state.restore()


class GraphComparer(RunComparer):
    """Its runs have only the outputs of graphs that go by `names` for their result."""

    def __init__(self, trial: Trial, names: set[str]) -> None:
        self.trial, self._names = trial, names
        traced = trial.subject.variant(trial.subject.with_backend("eager"))
        super().__init__(trial, backward=False, reference=self._recording(traced))

    def observe(self, variant: Variant) -> Observation:
        return super().observe(self._recording(variant))

    def lined_up(self, seen: Observation) -> list[Key]:
        """The values that both sides have. A fresh trace may be cut into other graphs."""
        return [
            key
            for key, value in self.eager.values.items()
            if isinstance(value, torch.Tensor)
            and isinstance(other := seen.values.get(key), torch.Tensor)
            and (other.shape, other.dtype) == (value.shape, value.dtype)
        ]

    def _recording(self, variant: Variant) -> Variant:
        def call(*args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
            found: dict[str, torch.Tensor] = {}
            # Dynamo runs no graph under a dispatch mode, so the mode is on only within each graph.
            with tensor_internals.outside_dispatch_modes() as modes, self._kept(found, modes):
                variant.fn(*args, **kwargs)
            with tensor_internals.outside_dispatch_modes():
                self.trial.state.restore()
            return found

        try:
            self.trial.run(variant)  # Only a graph that has been compiled can be watched.
        except Exception as error:
            return replace(variant, fn=lambda *_, error=error, **__: _raise(error))
        finally:
            self.trial.state.restore()
        return replace(variant, fn=call)

    @contextlib.contextmanager
    def _kept(self, found: dict[str, torch.Tensor], modes: Sequence[Any]) -> Iterator[None]:
        runs: list[LiveGraph] = []

        def keep(graph: LiveGraph, run: Callable[[], Any], _: object) -> Any:
            runs.append(graph)
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                outputs = run()
                named = _named(graph, len(runs), outputs)
                found.update({n: t.detach().clone() for n, t in named.items() if n in self._names})
            return outputs

        with graph_runs.wrapped(keep):
            yield


def reworded(comparison: Comparison) -> Comparison:
    comparison.subject = _ENTRY.sub(r"\1", comparison.subject)
    comparison.text = _ENTRY.sub(r"\1", comparison.text)
    return comparison


def _named(graph: LiveGraph, number: int, outputs: Any) -> dict[str, torch.Tensor]:
    function = re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", graph.code.co_name)
    # Each compile of a stock module has a number of its own in its name.
    function = re.sub(r"_\d+$", "", function)
    tensors = _tensors(outputs) if number <= _MOST_RUNS else []
    return {f"output {n} of graph run {number} in {function}": t for n, t in enumerate(tensors, 1)}


def _edge(node: Any, output: int) -> tuple[int, int]:
    return tensor_internals.autograd_node_number(node), output


def _tensors(values: Any) -> list[torch.Tensor]:
    listed = values if isinstance(values, list | tuple) else [values]
    return list(filter(tensor_internals.has_plain_storage, listed))


def _raise(error: Exception) -> None:
    raise error
