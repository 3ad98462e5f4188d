"""Runs a helper on its real arguments and on others, and notes the form of what it gives."""

import ast
import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jitlab.core.errors import first_line
from jitlab.core.torch_api.tensor_internals import has_plain_storage, tree_map_only, version
from jitlab.core.trials.modes import Modes
from jitlab.core.trials.state.pieces import Holder, TensorData
from jitlab.core.trials.state.reach import Reach, autograd_nodes
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix.made_up import OTHER_VALUES, Watch
from jitlab.experiments.fix.regions.helper import Helper, Unfit, leaves, mapped
from jitlab.experiments.fix.rewrites import names
from jitlab.repairs.containment import Lines, results_in
from jitlab.repairs.operands import described, is_trained

Arguments = tuple[Any, ...]
Growth = Callable[[int], int]
_MOST_TESTS, _MOST_NUMBERS, _SEEDS = 8, 8, 32
_NEAR: list[Growth] = [lambda size: size + 1, lambda size: 3 * size]
_FAR: list[Growth] = [*_NEAR, lambda size: size + 256]
"""The last shows a size that changes only in large steps, such as a count of blocks."""
_MOST_GROWTH, _SMALL = 27, 2**18
"""A tensor is made at most so many times as large, unless it then has at most so many elements."""


class Sample(NamedTuple):
    args: Arguments
    kinds: str
    """What `described` says of `args`."""
    result: Any
    """Each tensor, float or int in it is a tensor."""
    ints: set[int]
    """The numbers of those that were ints."""
    writes: set[int]
    sources: dict[int | tuple[int], set[tuple[int, int]]]
    """For each tensor of the result by its number, and for each argument by `(position,)`: the
    tensors that it is differentiable in, each as an argument's position and a number within it."""
    tracked: set[int]
    """The results that require grad for the sake of a tensor which is gone after the lines."""
    has_lasting_leaf: bool
    """One does so for a tensor that is no trained argument, and that later code can see."""
    trained: set[int]
    """The arguments that would get a gradient, as they were given."""


class Sampler:
    def __init__(self, helper: Helper, trial: Trial) -> None:
        self._helper, self._trial, self._watch = helper, trial, Watch(trial)
        self._lines, self._draws, self._has_results = helper.function(), False, False
        self._real = [(helper.given(each), each.modes) for each in helper.visits]
        self._of_each_kind = {described(each[0]): each for each in reversed(self._real)}.values()
        self._starts: list[tuple[Lines, Arguments, Modes, list[Growth]]] = []
        self._state = self._snapshot([args for args, _ in self._real])

    def real(self) -> list[Sample]:
        try:
            self._run_on_earlier_objects()
            found = [self._sample(self._lines, *each) for each in self._real]
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"On their own, the lines raise {first_line(error)}") from error
        self._has_results = any(results_in(each.result) for each in found)
        return found

    def _run_on_earlier_objects(self) -> None:
        """Lines that set an object up once do nothing now that the call has run. An operator also
        finds objects as they were before its graph, since Dynamo changes them only afterwards."""
        pieces = (each for each in self._trial.state.pieces if isinstance(each, Holder))
        if not (changed := [each for each in pieces if each.changed()]):
            return
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_state", self._state)
            for each in changed:
                undo.callback(each.hold, each.members_now())
                each.restore()
            (args, modes), earlier = self._real[0], self._helper.given(self._helper.visits[0])
            self._state = self._snapshot([args, earlier])
            self._sample(self._lines, args, modes)
            self._tried(self._lines, earlier, modes)

    def _snapshot(self, calls: list[Arguments]) -> Snapshot:
        objects = [("an argument", each) for each in leaves(calls) if not torch.is_tensor(each)]
        return Snapshot(Reach([(self._helper.name, self._lines), *objects]))

    def made_up(self) -> Iterator[Sample]:
        """Each side of each test, and other values, numbers, flags and draws."""
        for args, modes in self._of_each_kind:
            self._starts.append((self._lines, args, modes, _FAR))
            starts = [(lines, args, True) for lines in self._reversed(args)]
            starts += [(self._lines, *each) for each in _other_numbers(args)]
            for lines, start, is_resized_too in starts:
                for sample in self._tried(lines, start, modes):
                    self._starts += [(lines, start, modes, _NEAR)] * is_resized_too
                    yield sample
            for change in OTHER_VALUES.values():
                yield from self._with_other_values(args, modes, change)
            for seed in range(_SEEDS if self._draws else 0):
                yield from self._tried(functools.partial(_seeded, seed, self._lines), args, modes)
            if _modules(args):
                yield from self._tried(functools.partial(_in_other_phase, self._lines), args, modes)

    def _with_other_values(
        self, args: Arguments, modes: Modes, change: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[Sample]:
        """All tensors change. If an index is then out of range, say, each changes by itself."""
        made = {id(each): change(each.detach().clone()) for each in _tensors(args)}
        alone = (_with(args, {key: each}) for key, each in made.items() if len(made) > 1)
        return self._tried(self._lines, _with(args, made), modes) or [
            sample for each in alone for sample in self._tried(self._lines, each, modes)
        ]

    def of_other_forms(self) -> Iterator[Sample]:
        """Other sizes and dtypes, for each side and number of `made_up` that the lines took."""
        for lines, start, modes, growths in self._starts:
            for attempts in _other_forms(start, growths):
                # The first of these that the lines take is enough.
                found = (each for other in attempts for each in self._tried(lines, other, modes))
                yield from itertools.islice(found, 1)

    def _reversed(self, args: Arguments) -> Iterator[Lines]:
        """The helper with one test reversed. Within a `while`, that might never end.

        An operator with results takes only the strings that it was made for, and None only where
        it was, so a test of those alone is settled.
        """
        given = zip(self._helper.arguments, args, strict=True) if self._has_results else ()
        settled = {name for name, each in given if each is None or type(each) is str}
        settled -= set(names.bound(*self._helper.body))
        for number in range(_MOST_TESTS):
            tree = ast.parse(self._helper.definition())
            spared = {n for w in ast.walk(tree) if isinstance(w, ast.While) for n in ast.walk(w)}
            tests = [n for n in ast.walk(tree) if isinstance(n, ast.If | ast.IfExp)]
            tests = [each for each in tests if not settled.issuperset(names.read(each.test))]
            for node in [each for each in tests if each not in spared][number : number + 1]:
                node.test = ast.UnaryOp(ast.Not(), node.test)
                yield self._helper.function(tree.body[0].body)  # type: ignore[attr-defined]

    def _tried(self, lines: Lines, args: Arguments, modes: Modes) -> list[Sample]:
        try:
            return [self._sample(lines, args, modes)]
        except Unfit:
            raise
        except Exception:  # The operator would raise for these arguments as the lines do.
            return []

    def _sample(self, lines: Lines, args: Arguments, modes: Modes) -> Sample:
        """All floats require grad if the lines take that, so as to show where gradients go."""
        try:
            return self._run(lines, args, modes, all_trained=True)
        except RuntimeError:
            return self._run(lines, args, modes, all_trained=False)

    def _run(self, lines: Lines, args: Arguments, modes: Modes, all_trained: bool) -> Sample:
        with contextlib.ExitStack() as stack:
            stack.callback(self._state.restore)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(modes._replace(grad=True, inference=False).entered())
            trained = {n for n, each in enumerate(args) if modes.grad and is_trained(each)}
            origins: dict[int, tuple[int, int]] = {}
            own = tuple(_copied(each, n, origins, all_trained) for n, each in enumerate(args))
            tensors = [[t for t in leaves(each) if isinstance(t, torch.Tensor)] for each in own]
            before, members = [[*map(version, each)] for each in tensors], [*map(id, leaves(own))]
            with self._trial.effects_stopped(), self._watch.over_run():
                result = _as_tensors(raw := lines(*own))
            self._draws |= any(each.changed() for each in self._state.streams)
            pieces = (each for each in self._state.pieces if not isinstance(each, TensorData))
            if any(each.changed() for each in pieces) or members != [*map(id, leaves(own))]:
                raise Unfit("They change a Python object, which a graph would not see.")
            writes = {n for n, each in enumerate(tensors) if [*map(version, each)] != before[n]}
            ends: dict[int | tuple[int], list[torch.Tensor]]
            ends = {n: [each] for n, each in enumerate(results_in(result))}
            ends |= {(n,): each for n, each in enumerate(tensors) if each}
            sources = {key: _sources(each, origins) for key, each in ends.items()}
            forms = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            ints = {n for n, each in enumerate(results_in(raw)) if type(each) is int}
            made = [{*map(id, _trained_leaves([t]))} - origins.keys() for t in results_in(result)]
            seen = [*results_in(result), *leaves(own), *(t for _, t in self._state.tensors)]
            tracked = {n for n, each in enumerate(made) if each}
            lasts = any(id(each) in ids for ids in made for each in seen)
            return Sample(
                args, described(own), forms, ints, writes, sources, tracked, lasts, trained
            )


def _seeded(seed: int, lines: Lines, *args: Any) -> Any:
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    return lines(*args)


def _in_other_phase(lines: Lines, *args: Any) -> Any:
    modules = {part: part.training for each in _modules(args) for part in each.modules()}
    for module, is_training in modules.items():
        module.training = not is_training
    result = lines(*args)
    for module, is_training in modules.items():
        module.training = is_training
    return result


def _copied(value: Any, position: int, origins: dict[int, Any], all_trained: bool) -> Any:
    """`origins` gets the place of each leaf that a gradient could reach, by its `id`."""
    numbers = itertools.count()

    def copy(part: Any) -> Any:
        if isinstance(part, torch.nn.Module):
            for each in part.parameters():
                origins[id(each.requires_grad_(_trains(each)))] = position, next(numbers)
        elif isinstance(part, torch.Tensor):
            leaf = part.detach().clone().requires_grad_(_trains(part))
            origins[id(leaf)] = position, next(numbers)
            return leaf.clone()
        return part

    def _trains(tensor: torch.Tensor) -> bool:
        return tensor.requires_grad or (all_trained and tensor.is_floating_point())

    return mapped(value, copy)


def _sources(ends: list[torch.Tensor], origins: dict[int, Any]) -> set[tuple[int, int]]:
    return {origins[id(each)] for each in _trained_leaves(ends) if id(each) in origins}


def _trained_leaves(ends: list[torch.Tensor]) -> list[torch.Tensor]:
    reached = [*ends, *(n.variable for n in autograd_nodes(ends) if hasattr(n, "variable"))]
    return [each for each in reached if each.is_leaf and each.requires_grad]


def _as_tensors(result: Any) -> Any:
    if type(result) is int and -(2**63) <= result < 2**63:
        return torch.tensor(result)
    if type(result) is list and int in map(type, result):
        raise Unfit("An operator gives no list of ints.")
    if type(result) in (tuple, list):
        return type(result)(map(_as_tensors, result))
    if isinstance(result, float | np.floating):
        return torch.as_tensor(result, dtype=torch.float64 if isinstance(result, float) else None)
    if result is None or has_plain_storage(result):
        return result
    raise Unfit(f"An operator gives only tensors and numbers, and no `{type(result).__name__}`.")


def _modules(args: Arguments) -> list[torch.nn.Module]:
    return [each for each in leaves(args) if isinstance(each, torch.nn.Module)]


def _tensors(args: Arguments) -> list[torch.Tensor]:
    return [each for each in leaves(args) if type(each) is torch.Tensor]


def _with(args: Arguments, made: dict[int, Any]) -> Arguments:
    """`made` has what stands in for some leaves, by their `id`. Equal small ints share one."""
    return tuple(mapped(args, lambda each: made.get(id(each), each)))


def _other_numbers(args: Arguments) -> Iterator[tuple[Arguments, bool]]:
    """The arguments with one number or flag changed, and whether that is one of them itself."""
    for position, value in enumerate(args):
        parts = [*leaves(value)]
        for n, each in enumerate(parts[:_MOST_NUMBERS]):
            if type(each) in (int, float, bool):
                for other in [not each] if type(each) is bool else [each + 1, 3 * each or -1]:
                    new = _refilled(value, [*parts[:n], other, *parts[n + 1 :]])
                    yield (*args[:position], new, *args[position + 1 :]), value is each


def _refilled(value: Any, parts: list[Any]) -> Any:
    return mapped(value, lambda _: parts.pop(0))


def _other_forms(args: Arguments, growths: Sequence[Growth]) -> Iterator[Iterator[Arguments]]:
    """For each way in which the arguments could differ, some attempts to make them differ so."""
    for grow, tensor in itertools.product(growths, _tensors(args)):
        yield from (_grown(args, tensor, dim, grow) for dim in range(tensor.dim()))
    for dtype in (torch.float64, torch.bfloat16) if not _modules(args) else ():
        floats = (t for t in leaves(args) if isinstance(t, torch.Tensor) and t.is_floating_point())
        yield iter([_with(args, {id(each): each.detach().to(dtype) for each in floats})])


def _grown(args: Arguments, tensor: torch.Tensor, dim: int, grow: Growth) -> Iterator[Arguments]:
    """One size is larger: alone, and then with ever more of those that it may have to equal."""
    size = tensor.shape[dim]
    alike: list[Callable[[torch.Tensor, int], bool]] = [
        lambda t, d: t is tensor and d == dim,
        lambda t, d: d == dim,
        lambda t, d: d - t.dim() == dim - tensor.dim(),
        lambda t, d: True,
    ]
    ints = {id(each): grow(size) for each in leaves(args) if type(each) is int and each == size}
    for is_alike in alike if size else ():
        made = {}
        for each in _tensors(args):
            dims = [d for d, n in enumerate(each.shape) if n == size and is_alike(each, d)]
            if (grow(size) / size) ** len(dims) > max(_MOST_GROWTH, _SMALL / (each.numel() or 1)):
                return
            index = torch.arange(grow(size), device=each.device) % size
            made[id(each)] = each.detach()
            for d in dims:
                made[id(each)] = made[id(each)].index_select(d, index)
        yield _with(args, made)
        if ints:
            yield _with(args, made | ints)
