"""A cell or a script that has run, as the calls into compiled code that were recorded of it."""

import collections
import contextlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import torch

from jitlab.core.measure.correctness.run_once import differentiable
from jitlab.core.report import Report
from jitlab.core.source.edits import Text
from jitlab.core.trials.recording.recorded_call import Replayable
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix.assignments import assigned
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.programs import Program


class RecordedProgram(Program):
    """The arguments of all the calls are one trial's, and the subject makes one call at a time."""

    def __init__(
        self, own: Text, namespace: dict[str, Any], calls: list[Replayable], report: Report
    ) -> None:
        """`report` is that of the real run."""
        self.own, self._namespace, self._report = own, namespace, report
        counts = collections.Counter[str]()
        self._calls: dict[str, Replayable] = {}
        for call in calls:
            counts[call.name] += 1
            self._calls[f"recorded call {counts[call.name]} of `{call.name}`"] = call
        self._now, self._change = calls[0], Change()
        self._inputs: list[torch.Tensor] = []
        self._names = {
            id(call): {key: f"{key} #{number}" if number > 1 else key for key in call.arguments}
            for number, call in enumerate(calls, start=1)
        }
        given = {
            name: call.arguments[key]
            for call in calls
            for key, name in self._names[id(call)].items()
        }
        super().__init__(self._replay, (), given)
        self.subject.name = name_of(own)
        self.subject.roots = [root for call in calls for root in call.roots]

    def calls(self) -> list[str]:
        return list(self._calls)

    def unlike_calls(self) -> list[str]:
        return list({call.name: name for name, call in reversed(self._calls.items())}.values())

    def turn_to(self, call: str, trial: Trial) -> None:
        self._now, self._inputs = self._calls[call], [tensor for _, tensor in trial.inputs]

    @property
    def scope(self) -> collections.ChainMap[str, Any]:
        return collections.ChainMap(self._namespace, *super().scope.maps, self._now.arguments)

    def real_report(self) -> Report:
        return self._report

    def _call(self, fn: Callable[..., Any], change: Change, /, *args: Any, **kwargs: Any) -> Any:
        self._change = change  # Its assignments must come after the recorded state.
        try:
            return fn(*args, **kwargs)
        finally:
            self._change = Change()

    def _replay(self, /, **given: Any) -> Any:
        call = self._now
        arguments = self._arguments_of(call, given)
        for each in self._change.batches:
            first = next(other for other in self._calls.values() if _is_alike(other, call))
            arguments = each.resized(arguments, self._arguments_of(first, given))
        with contextlib.ExitStack() as stack:
            stack.enter_context(call.as_it_was())
            stack.enter_context(assigned(self._change.assignments, self.scope))

            def make(**given: Any) -> Any:
                return self._with_failed_backward(lambda: call.call(given))

            return self.around(make, (), arguments)

    def _arguments_of(self, call: Replayable, given: dict[str, Any]) -> dict[str, Any]:
        return {key: given[name] for key, name in self._names[id(call)].items()}

    def _with_failed_backward(self, call: Callable[[], Any]) -> Any:
        """The call's result, after any kind of backward at which the real run has raised."""
        kinds, result = {each.cause.kind for each in self._report.failures}, call()
        if not differentiable(result):
            return result
        if "double-backward" in kinds:
            gradients = differentiable(self._gradients(result, create_graph=True)).values()
            torch.autograd.backward([each.sum() for each in gradients])
        if "donated-buffers" in kinds:
            self._gradients(result)
            self._gradients(result := call(), retain_graph=True)
        return result

    def _gradients(self, result: Any, **how: Any) -> object:
        roots = [each.sum() for each in differentiable(result).values()]
        return torch.autograd.grad(roots, self._inputs, allow_unused=True, **how)


def _is_alike(one: Replayable, other: Replayable) -> bool:
    same_names = one.arguments.keys() == other.arguments.keys()
    return same_names and (one.name, one.modes) == (other.name, other.modes)


def name_of(own: Text) -> str:
    return f"In[{own.cell.number}]" if own.cell else PurePath(own.file).name
