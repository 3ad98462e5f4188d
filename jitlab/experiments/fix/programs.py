"""What a repair is tried on: one call, or the whole of a cell or script."""

import ast
import collections
import contextlib
import functools
import statistics
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch

from jitlab.core.capture.journal import report_of
from jitlab.core.measure.correctness.run_once import Observation
from jitlab.core.report import Location, Report
from jitlab.core.source.edits import Text
from jitlab.core.targets.explain_exceptions import explain_late
from jitlab.core.targets.target import Target, find
from jitlab.core.torch_api import compiled_calls
from jitlab.core.trials.subject import Options, Subject, Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.fix import live_code
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.program_values import CallLog, values_in
from jitlab.experiments.private_targets import PrivateTargets
from jitlab.experiments.spelling import merged

_REPEATS = 5
"""A call is made this often where it has recompiled before, since one call cannot show that."""
_TIMING_S = 0.05

Make = Callable[[Any, str, Options, Location | None], Any]
Execute = Callable[[ast.Module, str, list[str], Make], None]
"""Runs a syntax tree under a file name. It hands `make` each target, or else those named."""


@dataclass
class Outcome:
    """What one compiled run showed, beyond its values."""

    report: Report = field(default_factory=Report)
    time_s: float | None = None
    unset: set[str] = field(default_factory=set)
    """The values that the original has and this run has not, through no fault of its own."""


Observe = Callable[[Variant], Observation]


class CallProgram:
    """One call, whose compiled code is replaced by private copies."""

    own: Text | None = None

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        self.subject, self.args, self.kwargs = Subject(fn), args, kwargs
        self._calls = 1
        if (target := find(fn)) and target.report().recompiles:
            self.subject, self._calls = Subject(_repeating(fn)), _REPEATS
            self.subject.name = target.name

    @property
    def targets(self) -> list[Target]:
        return [part.target for part in self.subject.outer_parts if part.target]

    @property
    def scope(self) -> collections.ChainMap[str, Any]:
        """The names by which findings speak of the user's objects."""
        subjects = {t.name: t.subject for t in self.targets if t.name.isidentifier()}
        entered = (getattr(t.entered, "__globals__", {}) for t in self.targets)
        return collections.ChainMap(subjects, *entered)

    @contextlib.contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for text in change.texts.values():
                stack.enter_context(live_code.swapped(text))
            yield

    def run(self, change: Change, trial: Trial, observe: Observe) -> tuple[Observation, Outcome]:
        subject = self.subject
        with self.changed(change), contextlib.closing(subject):
            variant = subject.variant(merged(subject.options, change.options))
            plain = variant.fn

            def call(*args: Any, **kwargs: Any) -> Any:
                with live_code.assigned(change.assignments, self.scope):
                    return plain(*args, **kwargs)

            variant.fn = call
            seen = observe(variant)
            if seen.backward_error:
                explain_late(seen.backward_error)
            outcome = Outcome(report_of([target.journal for target in variant.targets]))
            if not seen.error:
                with variant.stance(), contextlib.ExitStack() as undo:
                    undo.callback(trial.state.restore)
                    args, kwargs = trial.arguments.fresh()
                    time_s = _median_s(lambda: call(*args, **kwargs))
                outcome.time_s = time_s and time_s / self._calls
        return seen, outcome


def _repeating(fn: Callable[..., Any]) -> Callable[..., Any]:
    def repeat(*args: Any, **kwargs: Any) -> list[Any]:
        return [fn(*args, **kwargs) for _ in range(_REPEATS)]

    vars(repeat)["__wrapped__"] = fn  # This is how a snapshot finds what the call reaches.
    return repeat


class SourceProgram:
    """A cell or a script, which is run again from its text in `namespace`, and then undone."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    targets: Sequence[Target] = ()

    def __init__(
        self, own: Text, namespace: dict[str, Any], execute: Execute, names: Sequence[str] = ()
    ) -> None:
        self.own, self.scope, self._execute = own, namespace, execute
        self._wanted: list[str] | None = None

        def original() -> dict[str, Any]:
            return self._run(Change(), None)

        vars(original)["__wrapped__"] = _reading_what_it_reads(own, namespace, names)
        self.subject = Subject(original)
        self.subject.name = f"In[{own.cell.number}]" if own.cell else PurePath(own.file).name

    def run(self, change: Change, trial: Trial, observe: Observe) -> tuple[Observation, Outcome]:
        outcome = Outcome()
        return observe(Variant("compiled", lambda: self._run(change, outcome))), outcome

    def _run(self, change: Change, outcome: Outcome | None) -> dict[str, Any]:
        """The values that the program computes. An eager run has no `outcome` to fill in."""
        private, log = PrivateTargets(), CallLog()
        own = change.texts.get(self.own.file, self.own)

        def make(subject: Any, name: str, options: Options, location: Location | None) -> Any:
            made = private.make(subject, name, merged(options, change.options), location)
            private.targets[-1].around = functools.partial(log.call, name)
            return made

        with contextlib.ExitStack() as stack:
            before = dict(self.scope)
            stack.callback(_put_back, self.scope, before)
            file = stack.enter_context(live_code.filed(own))
            for text in (each for each in change.texts.values() if each is not own):
                stack.enter_context(live_code.swapped(text))
            stack.callback(private.close)
            stack.enter_context(private.in_place())
            stack.enter_context(live_code.assigned(change.assignments, self.scope))
            try:
                self._execute(ast.parse(own.code), file, change.names, make)
            except Exception as error:
                explain_late(error)
                raise
            finally:
                if outcome:
                    outcome.report = report_of([target.journal for target in private.targets])
            named = {n.id for n in ast.walk(self.own.tree) if isinstance(n, ast.Name)}
            variables = {name: self.scope[name] for name in sorted(named) if name in self.scope}
            values = log.results | values_in(variables) | log.gradients(variables)
            if outcome:
                outcome.time_s = _median_s(log.repeat_last_calls)
        self._wanted = self._wanted or list(values)
        if outcome:
            optional = ("grad(", "call ") if change.names else ("grad(",)
            outcome.unset = {n for n in self._wanted if n not in values and n.startswith(optional)}
        return {name: values.get(name) for name in self._wanted}


Program = CallProgram | SourceProgram


def _reading_what_it_reads(own: Text, namespace: dict[str, Any], names: Sequence[str]) -> Any:
    """A function, never called, from which a snapshot finds the state that `own` starts from."""
    read, made = {name.partition(".")[0] for name in names}, set[str]()
    for statement in own.tree.body:
        nodes = list(ast.walk(statement))
        used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        used |= {ast.unparse(n.target) for n in nodes if isinstance(n, ast.AugAssign)}
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            made.add(statement.name)  # Its body runs later, by when the cell has bound more.
            continue
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        # In a loop or a block, a name that is both bound and used is as a rule bound first.
        read |= used - made - (bound if hasattr(statement, "body") else set())
        made |= bound
    scope = {name: value for name, value in namespace.items() if name in read or name not in made}
    mentioned = {n.id for n in ast.walk(own.tree) if isinstance(n, ast.Name)} | read
    known = sorted(mentioned & scope.keys())
    loads = ast.parse(f"lambda: ({''.join(f'{name}, ' for name in known)})").body
    code = compile(ast.Module([*own.tree.body, *loads], []), own.file, "exec")
    return types.FunctionType(code, scope)


def _put_back(namespace: dict[str, Any], before: dict[str, Any]) -> None:
    """Dynamo's own globals, which start with two underscores, come and go with its graphs."""
    for name in [each for each in namespace | before if not each.startswith("__")]:
        if name in before:
            namespace[name] = before[name]
        else:
            del namespace[name]


def _median_s(call: Callable[[], object]) -> float | None:
    """The time of a call that may be repeated, unless it then fails or compiles."""
    times: list[float] = []
    with silence(), compiled_calls.CompileCounter() as compiles:
        while not compiles.count and (len(times) < 3 or sum(times) < _TIMING_S):
            start = time.perf_counter()
            try:
                call()
            except Exception:  # It has used something up, and so has no time to show.
                return None
            if torch.cuda.is_initialized() or torch.xpu.is_initialized():
                torch.accelerator.synchronize()
            times.append(time.perf_counter() - start)
    return None if compiles.count else statistics.median(times)
