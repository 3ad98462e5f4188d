"""Sees what each compiled function returns, wherever the call then puts it."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jitlab.core.targets.target import alive
from jitlab.core.torch_api import dynamo, entrances
from jitlab.core.trials.trial import Trial


@contextlib.contextmanager
def watched(trial: Trial, see: Callable[[str, Any], None]) -> Iterator[None]:
    """`see` gets a name and the value of each outermost call, be it eager or compiled.

    The block must be within the variant's stance, which decides what each target runs.
    """
    thread, calls, depth = threading.get_ident(), collections.Counter[str](), [0]

    def returned(name: str, value: Any) -> None:
        calls[name] += 1
        see(f"{name}(...)" if calls[name] == 1 else f"{name}(... call {calls[name]})", value)

    def around(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if threading.get_ident() != thread or depth[0]:
                return run(*args, **kwargs)
            depth[0] += 1
            try:
                value = run(*args, **kwargs)
            finally:
                depth[0] -= 1
            returned(name, value)
            return value

        vars(noting)["__wrapped__"] = run
        dynamo.never_trace(noting.__code__)
        return noting

    dynamo.never_trace(returned.__code__, nor_its_calls=True)
    with contextlib.ExitStack() as undo:
        for target in [each for each in alive if not each.private]:
            undo.callback(setattr, target, "run", target.run)
            target.run = around(target.name, target.run)
        for name, value in trial.state.objects.values():
            if (slot := entrances.callee_slot(value)) is not None:
                undo.callback(setattr, slot, "cell_contents", slot.cell_contents)
                slot.cell_contents = around(_without_method(name), slot.cell_contents)
        yield


def _without_method(name: str) -> str:
    """A compiled module keeps torch's wrapper in an attribute, which its user never names."""
    owner, _, attribute = name.rpartition(".")
    return owner if owner and attribute in entrances.WRAPPER_ATTRIBUTES else name
