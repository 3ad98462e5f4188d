"""`jitlab.profile`: where does the compiled call's time go, and its memory?"""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.measure.memory.record import NotRecorded, record_memory
from jitlab.core.measure.timing.bench import require_budget
from jitlab.core.measure.timing.breakdown import Breakdown, break_down
from jitlab.core.measure.timing.line_times import EagerTimes
from jitlab.core.measure.timing.machine import Crowding, roofs
from jitlab.core.measure.timing.rounds import VariantTimer
from jitlab.core.measure.timing.split import split_call
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report.measurements import Profile
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial, silence

BUDGET_S = 1.0


def profile(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    *,
    budget_s: float = BUDGET_S,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Profile:
    """Time each kernel and library call of `fn(*args, **kwargs)`, and leave everything as it was.

    The compiled code that the call reaches is profiled as it stands, with no recompile. A callable
    that reaches none is compiled with Inductor in private. The result's `memory` says what is alive
    at each point of the call, compiled and in eager mode.

    Example::

        result = jitlab.profile(model, (x,), backward=True)
        print(result.kernels[0].name, result.kernels[0].time_s)
        result.save_trace("model.trace.json")
    """
    require_budget(budget_s)
    with (
        contextlib.closing(Subject(fn, allow_effects=allow_effects)) as subject,
        Trial(subject, args, kwargs) as trial,
        trial.blaming("when repeated"),
        silence(),
    ):
        timed = TimedCall(trial, backward)
        timer = VariantTimer(timed, subject.compiled())
        progress("Warming up", None)
        with trial.blaming(f"with {timer.variant.name}"):
            timer.warm_up(budget_s / 50)
        progress("Timing kernels", 0.1)
        crowding, eager = Crowding(), EagerTimes(timed, timer.is_long)
        parts = break_down(timer, 0.8 * budget_s, eager.sample)
        crowded = [] if trial.clock.is_gpu else crowding.caveats()
        lines, split = eager.lines(parts.rows), None
        if timer.frames > 1 or (subject.parts and not subject.is_compiled):
            progress("Timing each graph", 0.8)
            split = split_call(timer, 0.1 * budget_s, parts.unprofiled_s)
        progress("Recording memory", 0.85)
        memory, notes = None, timed.notes + _notes(timer, parts)
        try:
            memory = record_memory(timed, timer.variant)
        except NotRecorded as reason:
            notes.append(f"Memory was not recorded: {reason}.")
        progress("Measuring the machine", 0.9)
        plotted = any(row.nbytes and row.flops for row in parts.rows)
        result = Profile(
            target=subject.name,
            backend=timer.variant.name,
            device=str(trial.device),
            total_s=parts.total_s,
            unprofiled_s=parts.unprofiled_s,
            eager_s=eager.total_s,
            rows=parts.rows,
            lines=lines,
            machine=roofs(trial.device, _dtype(trial), torch.get_num_threads())
            if plotted
            else None,
            timeline=parts.timeline,
            backward=timed.backward,
            notes=notes,
            caveats=trial.timing_caveats() + crowded,
            location=trial.location,
            call=trial.describe(),
            private=timer.variant.private,
            split=split,
            memory=memory,
            eager_elsewhere_s=max(eager.total_s - sum(line.eager_s for line in lines), 0.0),
        )
    subject.attach(result)
    return result


def _dtype(trial: Trial) -> torch.dtype:
    """The precision that most of the arithmetic is likely to be in."""
    if trial.clock.is_gpu and trial.device.type in trial.autocast:
        return trial.autocast[trial.device.type]
    # On a CPU, generated kernels widen half precision to float32.
    wide = (torch.float32, torch.float64)
    dtypes = (*wide, torch.float16, torch.bfloat16) if trial.clock.is_gpu else wide
    sizes = collections.Counter({torch.float32: 1})
    for _, tensor in trial.state.tensors:
        if tensor.dtype in dtypes:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def _notes(timer: VariantTimer, parts: Breakdown) -> list[str]:
    notes = []
    if any(row.kind in ("kernel", "library") and not row.graph for row in parts.rows):
        notes.append(
            "The kernels of plain `torch.compile` are not tied to source lines. Compile with "
            "`jitlab.jit` to see those."
        )
    if timer.variant.foreign:
        notes.append(
            "A tensor that plain `torch.compile` makes is listed at the start of its function, and "
            "not by your name for it. Compile with `jitlab.jit` to see those."
        )
    if not timer.frames:
        notes.append("No compiled code runs in this call. The report's findings say why.")
    if parts.has_cuda_graphs:
        notes.append(
            "The kernels of CUDA graphs were launched one by one, to time each. The wrapper's row "
            "includes those launches, which a replay saves."
        )
    if parts.time_s("eager") > 0.05 * parts.total_s:
        notes.append(
            "Rows marked eager ran outside any generated program, and are not counted on any "
            "line's compiled time."
        )
    return notes
