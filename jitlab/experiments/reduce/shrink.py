"""Makes a failing case smaller, for as long as it fails in the same way.

These go in turn, unless the failure needs them: the backend, unread values, earlier calls and
backward, operations and results, options and settings, the user's values, layouts, sizes, and what
is left of the user's strings. An operation that is removed leaves its recorded value as an input.
Dtypes always stay.
"""

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from jitlab.core.measure.diagnosis.stages import sooner_backends
from jitlab.core.progress import OnProgress
from jitlab.experiments.reduce import operands, source_edits
from jitlab.experiments.reduce.carried_values import CarriedValues, Removal
from jitlab.experiments.reduce.case import Case, Code, Modes
from jitlab.experiments.reduce.definitions import Definition
from jitlab.experiments.reduce.operands import Operand
from jitlab.experiments.reduce.script import write
from jitlab.experiments.reduce.source_cases import Statements
from jitlab.experiments.reduce.steps import Steps
from jitlab.experiments.reduce.symptoms import Symptom
from jitlab.experiments.reduce.trials import TrialResult, Trials

T = TypeVar("T")

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384, 65536)


class Found(NamedTuple):
    case: Case
    outcome: TrialResult


def backend_of(case: Case) -> str:
    return str(case.options.get("backend", "inductor")).strip("'")


def with_backend(case: Case, backend: str) -> Case:
    kept = {name: code for name, code in case.options.items() if name in ("dynamic", "fullgraph")}
    return replace(case, options={"backend": repr(backend), **kept})


def fewer(items: Sequence[T], is_enough: Callable[[list[T]], bool], least: int = 0) -> None:
    """Offer `is_enough` ever shorter lists, until no single item can go. It starts with halves."""
    kept = list(items)
    if not least and kept and is_enough([]):
        return
    size = math.ceil(len(kept) / 2)
    while len(kept) > 1:
        before = len(kept)
        for start in reversed(range(0, before, size)):
            rest = kept[:start] + kept[start + size :]
            if rest and is_enough(rest):
                kept = rest
        if size == 1 and len(kept) == before:
            return
        size = math.ceil(min(size, len(kept)) / 2)


class Shrinker:
    def __init__(
        self, trials: Trials, symptom: Symptom, first: Found, progress: OnProgress
    ) -> None:
        self._trials, self._symptom, self._progress = trials, symptom, progress
        self._failed, self._first_offered = [first], math.inf
        self._doing, self._last = "", first.outcome

    @property
    def best(self) -> Case:
        return self._failed[-1].case

    @property
    def history(self) -> list[Found]:
        """Each case that has failed and has no unread value of the user's, the smallest last."""
        return [each for n, each in enumerate(self._failed) if n >= self._first_offered]

    def shrink(self) -> None:
        for doing, step in (
            ("the backend", self._backend),
            ("unread values", self._unread_values),
            ("calls", self._calls),
            ("operations", self._operations),
            ("results", self._results),
            ("options and settings", self._options),
            ("operations", self._operations),
            ("values", self._values),
            ("layouts", self._layouts),
            ("sizes", self._sizes),
            ("values", self._values),
            ("the backend", self._backend),
            ("your values and strings", self._carried_values),
        ):
            self._doing = doing
            step()

    def _keeps(self, case: Case) -> bool:
        """Whether `case` fails in the same way. If it does, it is the best."""
        left = len(self.best.function.operations(self.best.definitions))
        self._progress(
            f"Shrinking {self._doing}, with {left} of the operations left", self._trials.fraction
        )
        outcome = self._last = self._trials.run(case)
        if is_same := self._symptom.is_like(outcome.symptom):
            self._failed.append(Found(case, outcome))
        return is_same

    def _try(self, case: Case) -> bool:
        """As `_keeps`, for a change that may make no difference to the script."""
        return not _is_same_script(case, self.best) and self._keeps(case)

    def _backend(self) -> None:
        """With no kernels to build, each later trial is quicker."""
        for backend in reversed(sooner_backends(backend_of(self.best))):
            if not self._keeps(with_backend(self.best, backend)):
                return

    def _unread_values(self) -> None:
        self._carried_values(likely_only=True)
        self._first_offered = len(self._failed) - 1

    def _carried_values(self, likely_only: bool = False) -> None:
        """Taking out a method may leave more values unread, so this goes on until none can go."""
        before = None
        while before is not self.best:
            before, carried = self.best, CarriedValues(self.best)
            removals = carried.likely_unread() if likely_only else carried.removals
            fewer(removals, functools.partial(self._needs_only, carried, removals))

    def _needs_only(
        self, carried: CarriedValues, removals: list[Removal], kept: list[Removal]
    ) -> bool:
        case = carried.without(set(removals) - set(kept))
        return _is_same_script(case, self.best) or self._keeps(case)

    def _calls(self) -> None:
        *earlier, last = self.best.calls
        fewer(earlier, lambda kept: self._keeps(replace(self.best, calls=(*kept, last))))
        if self.best.backward:
            self._keeps(replace(self.best, backward=""))

    def _operations(self) -> None:
        function = self.best.function
        if isinstance(function, Statements):
            self._statements()
            return
        assert isinstance(function, Steps)

        def is_enough(steps: list[Any]) -> bool:
            now = self.best.function
            assert isinstance(now, Steps)
            smaller = now.keeping(steps)
            return smaller.kept == now.kept or self._keeps(replace(self.best, function=smaller))

        fewer(function.kept, is_enough, least=1)

    def _statements(self) -> None:
        before = None
        while before is not self.best:
            before = self.best
            for name in ("f", *reversed(write(self.best).definitions)):
                self._edit(name)
            function = self.best.function
            assert isinstance(function, Statements)
            self._try(
                _edited(self.best, "f", source_edits.without_unread_parameters(function.node))
            )

    def _edit(self, name: str) -> None:
        index = 0
        while (root := _editable(self.best, name)) and index < len(source_edits.places(root)):
            versions = source_edits.smaller(root, index)
            if not any(self._try(_edited(self.best, name, each)) for each in versions):
                index += 1

    def _results(self) -> None:
        if isinstance(function := self.best.function, Steps):
            every = {step.key for step in function.outputs}

            def is_enough(keys: list[str]) -> bool:
                smaller = replace(function, dropped_outputs=frozenset(every - set(keys)))
                return self._keeps(replace(self.best, function=smaller))

            fewer(sorted(every), is_enough, least=1)
        if self.best.backward:
            self._try(replace(self.best, backward="sum"))
            self._try(self.best.with_values(lambda _, value: _plain_leaf(value)))
        else:
            self._try(self.best.with_values(lambda _, value: _without_grad(value)))
            self._try(self.best.with_values(lambda _, value: _plain_leaf(value)))
        wrong = (code for code, how in self._failed[-1].outcome.wrong if how in self._symptom.marks)
        self._try(replace(self.best, watched=next(wrong, "out")))

    def _options(self) -> None:
        case = self.best
        extras: list[tuple[str, Any]] = [("setup", each) for each in case.setup]
        extras += [("option", name) for name in case.options if name not in ("backend", "options")]
        extras += [("inductor", name) for name in case.options.get("options", ())]
        extras += [("modes", None)] if case.modes != Modes() else []
        if write(_with_extras(case, extras)).head != write(case).head:
            extras.append(("open sizes", None))
        fewer(extras, lambda kept: self._keeps(_with_extras(case, kept)))

    def _each_operand(self, change: Callable[[Operand], Operand]) -> None:
        """Change all the operands, or else as many as may be. Those that overlap go together."""

        def changed(keys: list[str]) -> Case:
            return self.best.with_values(
                lambda key, v: change(v) if key in keys and isinstance(v, Operand) else v
            )

        groups = operands.sharing(self.best.operands(self.best.calls[-1]))
        if not self._try(changed([key for group in groups for key in group])) and groups[1:]:
            for group in groups:
                self._try(changed(group))

    def _values(self) -> None:
        for fill in ("normal", "range"):
            self._each_operand(
                lambda each, fill=fill: replace(each, fill=fill) if each.fill == "real" else each  # type: ignore[misc]
            )

    def _layouts(self) -> None:
        self._each_operand(Operand.compact)

    def _sizes(self) -> None:
        sizes = sorted(_sizes_of(self.best))
        least = {size: new for new, size in enumerate(sizes, start=2) if new < size}
        if not least or self._resize(least):
            return
        for size in reversed(sizes):
            if size in _sizes_of(self.best):
                self._shrink_size(size)

    def _shrink_size(self, size: int) -> None:
        """Bisect a ladder of sizes. Real values are halved, as the one that matters must stay."""
        case = self.best
        if any(each.fill == "real" for each in case.operands(case.calls[-1]).values()):
            while size > 1 and any(
                self._resize({size: -(-size // 2)}, end) for end in (False, True)
            ):
                size = -(-size // 2)
            return
        others = _sizes_of(case) - {size}
        ladder = [each for each in _SIZES if each < size]
        # Two sizes that have become equal could only be shrunk together from then on.
        ladder = [each + 1 if each in others and each + 1 < size else each for each in ladder]
        index = 0
        while ladder:
            if self._resize({size: ladder[index]}):
                size, ladder = ladder[index], ladder[:index]
            else:
                ladder = ladder[index + 1 :]
            index = len(ladder) // 2

    def _resize(self, sizes: Mapping[int, int], from_end: bool = False) -> bool:
        for case in _resized(self.best, sizes, from_end):
            if self._keeps(case):
                return True
            if not self._last.invalid:
                return False
        return False


def _is_same_script(first: Case, second: Case) -> bool:
    one, other = write(first), write(second)
    return (one.head, one.compiling) == (other.head, other.compiling)


def _sizes_of(case: Case) -> set[int]:
    tensors = (each.tensor for call in case.calls for each in case.operands(call).values())
    sizes = {size for tensor in tensors for size in tensor.shape}
    if not sizes:  # It makes its own tensors.
        tree = ast.parse(case.function.write(case.definitions).text)
        numbers = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        sizes = {each for each in numbers if type(each) is int and each > 8}
    return {size for size in sizes if size > 2}


def _resized(case: Case, sizes: Mapping[int, int], from_end: bool) -> Iterator[Case]:
    """Ever wider readings of a change of sizes, for as long as eager refuses the last one."""
    yield _with_sizes(case, sizes, from_end)
    yield replace(_with_sizes(case, sizes, from_end), function=case.function.resized(sizes))
    if len(sizes) == 1:
        ((old, new),) = sizes.items()
        tree = ast.parse(case.function.write(case.definitions).text)
        numbers = {n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)} | _sizes_of(case)
        scaled = {n: n // old * new for n in numbers if type(n) is int and n and n % old == 0}
        yield replace(_with_sizes(case, scaled, from_end), function=case.function.resized(scaled))


def _with_sizes(case: Case, sizes: Mapping[int, int], from_end: bool) -> Case:
    groups = operands.sharing(case.operands(case.calls[-1]))
    shared = {key for group in groups if group[1:] for key in group}

    def resized(key: str, value: Operand | Code) -> Operand | Code:
        if isinstance(value, Code):
            is_size = value.text.isdigit() and int(value.text) in sizes
            return value._replace(text=str(sizes[int(value.text)])) if is_size else value
        smaller = value.resized(sizes, key in shared, from_end)
        return smaller if key in shared else smaller.within(sizes)

    return case.with_values(resized)


def _with_extras(case: Case, kept: list[tuple[str, Any]]) -> Case:
    options = {k: v for k, v in case.options.items() if k == "backend" or ("option", k) in kept}
    inductor = {k: v for k, v in case.options.get("options", {}).items() if ("inductor", k) in kept}
    case = replace(
        case,
        options=options | ({"options": inductor} if inductor else {}),
        setup=tuple(each for each in case.setup if ("setup", each) in kept),
        modes=case.modes if ("modes", None) in kept else Modes(),
    )
    return case if ("open sizes", None) in kept else case.with_values(lambda _, v: _static(v))


def _static(value: Operand | Code) -> Operand | Code:
    if isinstance(value, Code):
        return value._replace(is_dynamic=False)
    return replace(value, dynamic=())


def _without_grad(value: Operand | Code) -> Operand | Code:
    if isinstance(value, Code):
        return value
    return replace(value, requires_grad=False, is_parameter=False)


def _plain_leaf(value: Operand | Code) -> Operand | Code:
    return value if isinstance(value, Code) else replace(value, is_parameter=False)


def _editable(case: Case, name: str) -> ast.stmt | None:
    """The code of a definition that the function needs, unless it is a part of the compiler."""
    assert isinstance(case.function, Statements)
    if name == "f":
        return case.function.node
    definition = write(replace(case, setup=(), options={})).definitions.get(name)
    if definition is None or definition.operator:
        return None
    root = definition.statements[0]
    return root if isinstance(root, ast.FunctionDef | ast.ClassDef) else None


def _edited(case: Case, name: str, root: ast.stmt) -> Case:
    function = case.function
    assert isinstance(function, Statements)
    if name == "f":
        definition = Definition((root,), function.definition.file)
        return replace(case, function=replace(function, definition=definition))
    definition = Definition((root,), case.definitions[name].file)
    return replace(case, definitions={**case.definitions, name: definition})
