"""Finding a kernel, editing it and restoring it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitlab.core.errors import UsageError, unknown
from jitlab.core.observers import OBSERVERS
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay.processes import Died, require_timeout
from jitlab.core.replay.worker import Worker
from jitlab.core.report import Location, Phase
from jitlab.core.report.kernels import EditResult
from jitlab.core.targets.adopted import compiled_for
from jitlab.core.targets.target import Compiled
from jitlab.kernels.workbench import try_edit
from jitlab.kernels.workbench.other_sizes import OpenSizes
from jitlab.kernels.workbench.real_call import arguments_in_call
from jitlab.kernels.workbench.slots import Slot, slots_of

Call = (
    tuple[Callable[..., Any], Sequence[Any]]
    | tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any] | None]
)


def kernel_source(
    fn: Callable[..., Any],
    kernel: str | None = None,
    *,
    graph: str | None = None,
    phase: Phase | None = None,
) -> tuple[str, str]:
    """How `%%jit_kernel` names the kernel, and its present source."""
    target = compiled_for(fn, OBSERVERS)
    slots = slots_of(target)
    slot = _only(target, slots, kernel, graph, phase)
    return _spelling(slot, slots), slot.kernel.code


def edit_kernel(
    fn: Callable[..., Any],
    kernel: str | None,
    source: str,
    *,
    graph: str | None = None,
    phase: Phase | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    on: Call | None = None,
    made_up: bool = True,
    at: Location | None = None,
    progress: OnProgress = no_progress,
) -> EditResult:
    """Try `source` in a subprocess, and if it matches the original, put it in the kernel's place.

    `timeout` is for one call of the edit. `at` is the line above the source, if it is in a cell.
    `on` is a real call to try it on too, as `(callable, args)` or `(callable, args, kwargs)`.
    With `made_up=False`, it is tried on that alone.
    """
    if timeout is not None:
        require_timeout(timeout)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"`tolerance` is a relative error such as 1e-3, not {tolerance!r}.")
    if on is not None and not (isinstance(on, tuple) and len(on) in (2, 3) and callable(on[0])):
        raise UsageError("`on` is a callable and its arguments, such as `(step, (x,))`.")
    if on is None and not made_up:
        raise UsageError("Without made-up inputs, the edit needs a call to be tried on: `--on`.")
    target = compiled_for(fn, OBSERVERS)
    slot = _only(target, slots_of(target), kernel, graph, phase)
    name = slot.kernel.name
    above = at.line if at else 0
    real = arguments_in_call(slot, *on) if on else []
    (traced,) = (each for each in target.report().graphs if each.id == slot.kernel.graph)
    sizes = OpenSizes.of(traced, slot.kernel.phase)
    request = try_edit.Request(
        slot.pickled_program(), slot.kernel, source, tolerance, timeout, above, sizes, real, made_up
    )
    try:
        result, changes, library = _try(request, progress, slot.on_gpu)
    except Died as death:
        if not death.activity.on_trial:
            raise
        result = _obituary(name, death)
        result.output = death.output
    if result.line is not None:
        result.line_text = source.split("\n")[result.line - 1]
        result.line += above

    if result.outcome != "accepted":
        kept = "Your earlier edit" if slot.kernel.edited else "The original"
        result.notes.append(f"{kept} is still in place.")
        return result
    slot.replace(changes | {"code": source, "edited": True}, library, at)
    result.notes.insert(0, _where_it_went(slot))
    target.journal.publish()
    return result


def _try(request: try_edit.Request, progress: OnProgress, gpu: bool) -> try_edit.TriedEdit:
    """Starts again, without them, if some made-up inputs are fatal to the original."""
    with Worker(gpu=gpu) as worker:
        while True:
            job = functools.partial(try_edit.try_edit, request=request)
            try:
                return worker.run(job, try_edit.PATIENCE_S, progress)
            except Died as death:
                if not death.activity.text.startswith(try_edit.RISKY):
                    raise
                request = request._replace(fatal=request.fatal | {death.activity.text})


def restore_kernel(
    fn: Callable[..., Any],
    kernel: str | None = None,
    *,
    graph: str | None = None,
    phase: Phase | None = None,
) -> EditResult:
    """Put back the original of each edited kernel that fits: by default, of all."""
    target = compiled_for(fn, OBSERVERS)
    fitting = _fitting(target, slots_of(target), kernel, graph, phase)
    edited = [slot for slot in fitting if slot.kernel.edited]
    for slot in edited:
        slot.restore()
    target.journal.publish()
    names = ", ".join(f"`{slot.kernel.name}`" for slot in edited)
    message = f"`{target.name}` has its original {names}." if edited else "there was no edit."
    return EditResult(kernel or "", "restored", message)


def _fitting(
    target: Compiled, slots: list[Slot], kernel: str | None, graph: str | None, phase: Phase | None
) -> list[Slot]:
    report = target.report()
    if not report.graphs:
        raise UsageError(f"`{target.name}` has no graph. Call it first, or see its findings.")
    if any(each.name == kernel and each.language == "library" for each in report.kernels):
        raise UsageError(f"`{kernel}` is a library call, so it has no source to edit.")
    if not slots:
        raise UsageError(
            f"`{target.name}` has no generated kernel to edit. The backends `inductor` and "
            "`jitlab` generate them, and so does `%jit_triton`."
        )
    for field, wanted in (("name", kernel), ("graph", graph), ("phase", phase)):
        known = {getattr(slot.kernel, field) for slot in slots}
        if wanted is not None and wanted not in known:
            raise unknown("kernel" if field == "name" else field, wanted, known)
        slots = [slot for slot in slots if wanted in (None, getattr(slot.kernel, field))]
    return slots


def _only(
    target: Compiled, slots: list[Slot], kernel: str | None, graph: str | None, phase: Phase | None
) -> Slot:
    fitting = _fitting(target, slots, kernel, graph, phase)
    if len(fitting) > 1:
        choices = "".join(f"\n    {_spelling(slot, slots)}" for slot in fitting)
        raise UsageError(f"Say which kernel of `{target.name}`:{choices}")
    return fitting[0]


def _spelling(slot: Slot, slots: list[Slot]) -> str:
    kernel = slot.kernel
    if sum(other.kernel.name == kernel.name for other in slots) == 1:
        return kernel.name
    return f"{kernel.name} --graph {kernel.graph} --phase {kernel.phase}"


def _obituary(name: str, death: Died) -> EditResult:
    if death.timed_out:
        message = f"the edit of `{name}` did not return. If it is only slow, raise `--timeout`."
        return EditResult(name, "timed-out", message)
    return EditResult(
        name, "crashed", f"the edit of `{name}` ended its process with {death.cause}."
    )


def _where_it_went(slot: Slot) -> str:
    if slot.kernel.preview:
        return (
            f"It was interpreted, so it has no time. The preview for {slot.kernel.preview} now "
            f"shows it; `{slot.target.name}` itself runs as before."
        )
    return f"`{slot.target.name}` now calls it."
