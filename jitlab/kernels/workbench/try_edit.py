"""Builds an edit, compares it with the original and times both. This runs in the subprocess.

The kernel's arguments come from running its whole program on made-up inputs, so that they are as
the kernels before it leave them, and from a call of the user's if one was given.
"""

import math
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from jitlab.core.errors import JitlabError, first_line
from jitlab.core.measure.correctness.tolerance import distance
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.machine import Crowding
from jitlab.core.replay.processes import Activity, Parent
from jitlab.core.report import Kernel
from jitlab.core.report.kernels import EditResult, Outcome
from jitlab.core.torch_api import device_asserts
from jitlab.core.trials.clock import Clock, device_among
from jitlab.kernels.preview.gpus import GPUS
from jitlab.kernels.preview.programs import PortableProgram
from jitlab.kernels.workbench import input_sets
from jitlab.kernels.workbench.error_lines import fault_of
from jitlab.kernels.workbench.guarded_buffers import Difference, GuardedArguments, Recorder
from jitlab.kernels.workbench.input_sets import InputSet
from jitlab.kernels.workbench.other_sizes import OpenSizes

PATIENCE_S = 300.0
"""For each step that does not call the edit."""
RISKY = "Running the original on "
"""How a step begins whose inputs the original itself may die of, such as an index out of range."""
_LEAST_TIMEOUT_S, _SLOWDOWN = 10.0, 10
_TIMING_S, _MOST_ROUNDS = 0.5, 2000
_ALLOCATORS = ("empty_strided_cpu", "empty_strided_cuda", "empty_cpu")


class Request(NamedTuple):
    program: bytes
    kernel: Kernel
    source: str
    tolerance: float | None
    timeout: float | None
    lines_above: int
    """Those of the cell, before the source begins."""
    sizes: OpenSizes
    real: list[GuardedArguments]
    """The kernel's arguments in a call of the user's."""
    made_up: bool
    fatal: frozenset[str] = frozenset()
    """The steps at which the original has ended an earlier subprocess."""


class TriedEdit(NamedTuple):
    result: EditResult
    changes: dict[str, Any] = {}
    """The fields of the report's kernel that building the edit has found."""
    library: bytes = b""


def try_edit(parent: Parent, request: Request) -> TriedEdit:
    tried = _build_and_judge(parent, request)
    tried.result.output = tried.result.output or parent.printed()
    return tried


def _build_and_judge(parent: Parent, request: Request) -> TriedEdit:
    name, source = request.kernel.name, request.source

    def refusal(outcome: Outcome, error: Exception) -> TriedEdit:
        fault = fault_of(error, name, source, request.lines_above)
        return TriedEdit(EditResult(name, outcome, fault.message, fault.line, output=fault.output))

    program: PortableProgram = pickle.loads(request.program)
    if program.arch:
        from jitlab.kernels.preview import fake_gpu, interpreter

        fake_gpu.pretend(GPUS[program.arch])
    namespace = program.load()
    parent.tell(Activity("Building the edit", 0.2, on_trial=True), PATIENCE_S)
    try:
        built = program.build(namespace, name, source)
        triton = request.kernel.language == "triton"
        changes = program.lower(name, source)._asdict() if triton else {}
    except Exception as error:
        return refusal("compile-error", error)

    parent.tell(Activity("Running the original", 0.5), PATIENCE_S)
    if program.arch:
        interpreter.start()
    trial = _EditTrial(parent, request, program, namespace)
    try:
        result = trial.judge(_launcher(built.kernel))
    except JitlabError:
        raise
    except Exception as error:
        return refusal("crashed", error)
    return TriedEdit(result, changes, built.library)


def _launcher(kernel: Any) -> Callable[..., Any]:
    """Inductor launches a Triton kernel through its `run`."""
    launcher: Callable[..., Any] = getattr(kernel, "run", kernel)
    return launcher


class _EditTrial:
    def __init__(
        self, parent: Parent, request: Request, program: PortableProgram, namespace: dict[str, Any]
    ) -> None:
        self._parent, self._request, self._namespace = parent, request, namespace
        self._name, self._interpreted = request.kernel.name, program.arch is not None
        self._original = _launcher(namespace[self._name])
        self._layouts = program.layouts(namespace)
        self._refusal = "it was never called"
        for allocator in namespace.keys() & _ALLOCATORS:
            namespace[allocator] = _poisoning(namespace[allocator])
        self._parameters = _parameters(request.kernel)
        self._largest, self._exact = 0.0, True
        self._scratch: set[str] = set()
        self._limit_s = PATIENCE_S
        self._ordinary = [(each, self._record(each)) for each in input_sets.ordinary(self._layouts)]
        if not (request.real or any(calls for _, calls in self._ordinary)):
            raise JitlabError(
                f"`{self._name}` cannot be tried on made-up inputs: {self._refusal}. "
                "Give a call to try it on, with `--on`."
            )

    def _run(self, inputs: InputSet, kernel: Callable[..., Any]) -> list[torch.Tensor]:
        """The program, with `kernel` in the place of the original. Returns what it leaves."""

        def stand_in(*args: Any, **kwargs: Any) -> None:
            kernel(*args, **kwargs)

        self._namespace[self._name] = vars(stand_in)["run"] = stand_in
        given = inputs.inputs(gpu=not self._interpreted)
        torch.manual_seed(0)
        with torch.no_grad():
            outputs = self._namespace["call"](list(given))
        return [each for each in (*outputs, *given) if isinstance(each, torch.Tensor)]

    def _record(self, inputs: InputSet) -> list[GuardedArguments]:
        """The kernel's calls that the original survives when its program is given `inputs`."""
        if (step := RISKY + inputs.name) in self._request.fatal:
            self._refusal = f"the original does not survive {inputs.name}"
            return []
        device_asserts.raise_late_errors()  # One of the edit's must not be blamed on these inputs.
        self._parent.tell(Activity(step, 0.7), PATIENCE_S)
        recorder, survived = Recorder(), 0

        def record(*args: Any, **kwargs: Any) -> None:
            nonlocal survived
            recorder.note(args, kwargs)
            self._original(*args, **kwargs)
            survived = len(recorder.calls)

        try:
            self._run(inputs, record)
            device_asserts.raise_late_errors()
        except Exception as error:  # A division by zero, say. Other inputs may do.
            if device_asserts.is_device_lost():
                sys.exit(1)  # Only a new process can use it again, and that skips this step.
            self._refusal = first_line(error)
        self._parent.tell(Activity("Running the original", 0.7), PATIENCE_S)
        return recorder.calls[:survived]

    def _made_up_calls(self) -> Iterator[tuple[InputSet, list[GuardedArguments]]]:
        """One set at a time, since each holds a copy of all the kernel's buffers."""
        if not self._request.made_up:
            return
        yield from self._ordinary
        sizes = self._request.sizes.input_sets(self._layouts)
        for inputs in (*input_sets.unusual_floats(self._layouts), *sizes):
            yield inputs, self._record(inputs)
        for inputs in input_sets.larger_integers(self._layouts):
            if not (calls := self._record(inputs)):
                return
            yield inputs, calls

    def judge(self, edited: Callable[..., Any]) -> EditResult:
        request = self._request
        for arguments in request.real:
            if fault := self._fault(arguments, edited, ill_conditioned=False):
                return EditResult(self._name, "wrong", fault, notes=["That is in your own call."])
        tried: list[InputSet] = []
        for inputs, calls in self._made_up_calls():
            usual_error = self._largest
            for arguments in calls:
                if fault := self._fault(arguments, edited, ill_conditioned=inputs.scale > 1):
                    return EditResult(self._name, "wrong", fault, notes=[self._found_on(inputs)])
            if inputs.scale > 1 or inputs.integers:
                self._largest = usual_error  # An absolute error says little beside large values.
            if calls:
                tried.append(inputs)

        how = f"to within {self._largest:.2g}" if self._largest else "closely"
        message = f"the edit matches `{self._name}` {'exactly' if self._exact else how}."
        result = EditResult(self._name, "accepted", message)
        result.notes = [
            f"`{name}` differs, but nothing reads it." for name in sorted(self._scratch)
        ]
        if not self._interpreted:
            limit_s = 4 * stats.FEWEST_ROUNDS * self._limit_s
            self._parent.tell(Activity("Timing", 0.9, on_trial=True), limit_s)
            ordinary = [arguments for _, calls in self._ordinary for arguments in calls]
            self._time((request.real or ordinary)[-1], edited, result)
        result.notes += self._coverage(tried)
        return result

    def _found_on(self, inputs: InputSet) -> str:
        text = f"That is on made-up inputs, with {inputs.name}."
        if any(inputs is each for each, _ in self._ordinary):
            return text
        return f"{text} If your inputs are never like that, add `--on CALL --no-made-up`."

    def _coverage(self, tried: list[InputSet]) -> list[str]:
        """What the edit was tried on, and what it was not."""
        if not tried:
            return ["It was tried on your call alone, so other values and sizes may break it."]
        resized = [each.name for each in tried if each.layouts is not self._layouts]
        names = [e.name for e in tried if e.layouts is self._layouts and not e.integers]
        names += [each.name for each in tried if each.integers][-1:]
        own = "your call, and on" if self._request.real else "none of your data, only on"
        notes = [f"It was tried on {own} made-up inputs: {', '.join(names)}."]
        if resized:
            notes.append(
                f"Its graph has dynamic sizes, so it was also tried at {'; '.join(resized)}."
            )
        elif self._request.sizes.sources:
            notes.append("Its graph has dynamic sizes, but it could not be tried at any others.")
        return notes

    def _fault(
        self, arguments: GuardedArguments, edited: Callable[..., Any], ill_conditioned: bool
    ) -> str:
        """What is wrong with the edit's result for `arguments`, if anything."""
        start = time.perf_counter()
        expected = arguments.after(self._original)
        usual_s = _LEAST_TIMEOUT_S + _SLOWDOWN * (time.perf_counter() - start)
        self._limit_s = self._request.timeout or usual_s
        self._parent.tell(Activity("Running the edit", 0.7, on_trial=True), self._limit_s)
        actual = arguments.after(edited)
        device_asserts.raise_late_errors()
        self._parent.tell(Activity("Comparing", 0.8, on_trial=True), PATIENCE_S)
        for number in expected:
            label = self._parameters.get(number, f"argument {number}")
            pair = (number, expected[number], actual[number], self._request.tolerance)
            found = arguments.compare(*pair)
            if isinstance(found, Difference) and ill_conditioned:
                # `exp` or `sin` of a large value magnifies the last bit of whatever came before.
                slack = arguments.sensitivity(self._original, number, expected[number])
                found = arguments.compare(*pair, slack)
            if not isinstance(found, Difference):
                self._largest = max(self._largest, found)
                self._exact &= not found
            elif found.stray or not (label in self._scratch or self._is_scratch(arguments, number)):
                return found.text.format(label)
            else:
                self._scratch.add(label)
        return ""

    def _is_scratch(self, arguments: GuardedArguments, number: int) -> bool:
        """Whether the program ends the same if this argument is all NaN after the kernel."""

        def spoiling(*args: Any, **kwargs: Any) -> None:
            self._original(*args, **kwargs)
            args[number].fill_(math.nan)

        working = [inputs for inputs, calls in self._ordinary if calls]
        if not (working and arguments.args[number].is_floating_point()):
            return False
        for inputs in working:
            usual, spoilt = self._run(inputs, self._original), self._run(inputs, spoiling)
            if any(distance(a, b).any() for a, b in zip(usual, spoilt, strict=True)):
                return False
        return True

    def _time(
        self, arguments: GuardedArguments, edited: Callable[..., Any], result: EditResult
    ) -> None:
        """In turns, and each call from the same memory."""
        args, kwargs = arguments.args, arguments.kwargs
        devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
        clock, written = Clock(device_among(devices)), arguments.written()
        original_s: list[float] = []
        edited_s: list[float] = []
        sides = [(self._original, original_s), (edited, edited_s)]
        crowding = Crowding()
        deadline = time.perf_counter() + _TIMING_S
        while len(edited_s) < stats.FEWEST_ROUNDS or (
            time.perf_counter() < deadline and len(edited_s) < _MOST_ROUNDS
        ):
            sides.reverse()
            for kernel, times in sides:
                arguments.rewind(written)
                times.append(clock.time_kernel(lambda: kernel(*args, **kwargs)))  # noqa: B023
        result.original_s, result.edited_s = map(statistics.median, (original_s, edited_s))
        if busy := crowding.caveats():
            result.notes += busy
        else:
            _, result.interval, result.verdict = stats.speedup(original_s, edited_s)


def _poisoning(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """New memory may happen to hold the right answer. All ones is NaN to a float."""

    def poisoned(*args: Any) -> Any:
        tensor = allocate(*args)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    return poisoned


def _parameters(kernel: Kernel) -> dict[int, str]:
    users = kernel.name.rpartition("_")[0]  # Inductor numbers a Triton kernel of the user's.
    pattern = rf"(?:void|int|def)\s+(?:kernel|{kernel.name}|{users})\(([^)]*)"
    signature = re.search(pattern, kernel.code)
    names = re.findall(r"(\w+)\s*(?:,|$)", signature[1]) if signature else []
    return dict(enumerate(names[1:] if kernel.language == "c" else names))  # C has `team` first.
