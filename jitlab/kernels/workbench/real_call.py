"""Records what a kernel is given in one of the user's own calls."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitlab.core.errors import UsageError, first_line
from jitlab.core.measure.correctness.run_once import observe
from jitlab.core.measure.intercept_kernels import intercepted
from jitlab.core.report import Kernel
from jitlab.core.trials.subject import Subject, Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.kernels.workbench.guarded_buffers import GuardedArguments, Recorder
from jitlab.kernels.workbench.slots import LiveSlot, Slot


def arguments_in_call(
    slot: Slot, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> list[GuardedArguments]:
    """The kernel's arguments in `fn(*args, **kwargs)`, which leaves everything as it was."""
    name = slot.kernel.name
    if not isinstance(slot, LiveSlot):
        raise UsageError(f"`{name}` is a preview's kernel, so no real call runs it.")
    recorder = Recorder()

    def through(kernel: Kernel, launch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if kernel.name == name:
            recorder.note(args, kwargs)
        return launch(*args, **kwargs)

    with (
        contextlib.closing(Subject(fn)) as subject,
        Trial(subject, args, kwargs) as trial,
        silence(),
        intercepted([slot.program], through),
    ):
        # The call is the user's own, so a plain function around the target stays plain.
        seen = observe(trial, Variant(subject.name, fn), backward=slot.kernel.phase == "backward")
    if error := seen.error or seen.backward_error:
        raise UsageError(f"The call to try the edit on raises {first_line(error)}") from error
    if not recorder.calls:
        raise UsageError(f"That call does not run `{name}` of graph {slot.kernel.graph}.")
    return recorder.calls
