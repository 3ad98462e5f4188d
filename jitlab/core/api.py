"""`jit`, `unjit`, `report` and `record`."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

from jitlab.core.capture import record_block
from jitlab.core.capture.export_reports import is_shipped, report_of_shipped
from jitlab.core.errors import UsageError
from jitlab.core.feed import Feed
from jitlab.core.observers import OBSERVERS
from jitlab.core.report import Location, Report
from jitlab.core.report.base import detached
from jitlab.core.source.locations import current_stack, locate, text_at
from jitlab.core.targets import call_wrappers, explain_exceptions, inner_calls
from jitlab.core.targets.adopted import compiled_for, raiser_of
from jitlab.core.targets.target import Compiled, Target, container_of, find, target_for
from jitlab.core.torch_api import dynamo
from jitlab.core.torch_api.options import check_options

Subject = TypeVar("Subject", bound=Callable[..., Any])

latest_cell: Feed | None = None


@overload
def jit(subject: Subject, /, **options: Any) -> Subject: ...
@overload
def jit(subject: None = None, /, **options: Any) -> Callable[[Subject], Subject]: ...
def jit(subject: Any = None, /, **options: Any) -> Any:
    """Compile a function, or a module in place, and keep a report of what the compiler does.

    It takes `torch.compile`'s arguments, `settings` of Dynamo, AOTAutograd or Inductor for this
    target alone, and `guard_hooks=True` to recompile when a module gets its first hook. It
    also works as a decorator. On a target, it replaces the options.

        step = jitlab.jit(step, backend="inductor", dynamic=True)
    """
    if subject is None:
        check_options(options)
        return functools.partial(jit, **options)
    location = locate(current_stack())
    return make_target(subject, _name_of(subject, location), options, location)


def make_target(subject: Any, name: str, options: dict[str, Any], location: Location | None) -> Any:
    """Make `subject` a target, and return what its name should now be bound to."""
    if target := find(subject):
        target.configure(name, options, location)
        return subject
    if undone := call_wrappers.target_of(subject):
        subject = undone.subject
    if inspect.isclass(subject):
        raise UsageError(f"`{name}` is a class. Compile an instance of it, or one of its methods.")
    if not callable(subject):
        raise UsageError(f"`{name}` is of type {type(subject).__name__}, not a function or module.")
    for block in call_wrappers.blocks_of(subject):
        if find(block):  # Targeting something again replaces what was there.
            unjit(block)
    for module in (subject, *call_wrappers.blocks_of(subject)):
        if other := container_of(module):
            raise UsageError(
                f"`{name}` is, or has, a module that is already compiled as a block of "
                f"`{other.name}`. Undo that with `jitlab.unjit` first."
            )
        if module is not subject and is_compiled(module):
            raise UsageError(f"`{name}` has a block that is already compiled by torch.")
    if is_compiled(subject):
        raise UsageError(
            f"`{name}` is already compiled by torch. Give jitlab the original, "
            "or call it inside `with jitlab.record():`."
        )
    target = Target(subject, name, options, OBSERVERS, location)
    target.investigate = _investigate
    return target.install()


def explain_uncaught(error: BaseException) -> bool:
    """Explain an error from plain `torch.compile` or from a backward. True if that is news."""
    if hasattr(error, "jitlab_failure"):
        return False
    if isinstance(error, Exception) and (adopted := raiser_of(error)):
        investigate = functools.partial(_investigate, adopted)
        explain_exceptions.explain_call(error, adopted.name, adopted.journal, investigate)
    else:
        explain_exceptions.explain_late(error)
    return hasattr(error, "jitlab_failure")


def _investigate(target: Compiled, *graph_and_failure: Any) -> None:
    from jitlab.core.measure.diagnosis.crash import investigate

    investigate(target, *graph_and_failure)


def is_compiled(subject: Any) -> bool:
    if inner_calls.is_watched(subject):
        return False
    is_aot = hasattr(subject, "jitlab_feed")
    is_script = isinstance(subject, torch.jit.ScriptModule | torch.jit.ScriptFunction)
    return is_aot or is_script or dynamo.is_compiled(subject) or find(subject) is not None


def _name_of(subject: Any, location: Location | None) -> str:
    """A module has no name of its own, so look for one on the line that compiles it."""
    if target := find(subject):
        return target.name
    if hasattr(subject, "__name__") and not isinstance(subject, torch.nn.Module):
        return str(subject.__name__)
    line = text_at(location) if location else ""
    named = re.search(r"\bjit\(\s*([\w.]+)\s*[,)]", line) or re.match(
        r"\s*([\w.]+) = .*\bjit\(", line
    )
    return named[1] if named else type(subject).__name__


def unjit(subject: Subject) -> Subject:
    """Return the original function, or make the module eager again. Its compiled code is freed."""
    target = target_for(subject)
    original = target.subject
    target.deactivate()
    if isinstance(subject, torch.nn.Module):
        for module in (original, *filter(_is_block, call_wrappers.blocks_of(original))):
            del module._compiled_call_impl
        return subject
    result: Subject = original.__get__(subject.__self__) if inspect.ismethod(subject) else original
    return result


def _is_block(module: torch.nn.Module) -> bool:
    return call_wrappers.shared_entry(vars(module).get("_compiled_call_impl")) is not None


def report(subject: Any = None, *, trust: bool = False) -> Report:
    """A snapshot of a target's report. With no argument, that of the latest `%%jit` cell.

    It also takes what `torch.compile` returned, an `ExportedProgram`, or the path of a `.pt2` file.
    torch opens a saved program with pickle, which can run its code, so that needs `trust=True`.
    """
    if isinstance(subject, Report):
        return subject
    if is_shipped(subject):
        return report_of_shipped(subject, trust)
    if subject is not None:
        own = getattr(subject, "jitlab_feed", None)
        return detached(
            (own if isinstance(own, Feed) else compiled_for(subject, OBSERVERS)).report()
        )
    if latest_cell is None:
        raise UsageError("No `%%jit` cell has run yet. Name a target: `jitlab.report(f)`.")
    return detached(latest_cell.report())


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Report on whatever is compiled, exported or built in the block, changing nothing about it.

    with jitlab.record() as report:
        torch.compile(step)(x)
    """
    with record_block.recording(OBSERVERS) as filled:
        try:
            yield filled
        except Exception as error:
            explain_uncaught(error)
            raise
