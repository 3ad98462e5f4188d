"""`torch.export` and AOTInductor while they run, and the programs that they make."""

import contextlib
import inspect
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import ExportedProgram

from jitlab.core.report.exports import OPEN_INT
from jitlab.core.torch_api import frames
from jitlab.core.torch_api.facts import ExampleInput
from jitlab.core.torch_api.trace_records import TRACE_LOGGER


class ExportCall(NamedTuple):
    """What an export was asked for."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    strict: bool


class ExportEnd(NamedTuple):
    program: ExportedProgram | None
    error: BaseException | None


def _outermost(function: str, file_end: str) -> FrameType | None:
    found = None
    for frame in frames.running():
        if frame.f_code is draft.__code__:  # It runs while the export that failed is still ending.
            break
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file_end):
            found = frame
    return found


def entry_frame() -> FrameType | None:
    """The frame through which this thread has entered an export."""
    return _outermost("wrapper", f"export{os.sep}_trace.py")


def is_exporting() -> bool:
    """Whether this thread is within an export."""
    return entry_frame() is not None


def is_building() -> bool:
    """Whether this thread is within AOTInductor."""
    return _outermost("compile_fx_aot", "compile_fx.py") is not None


@contextlib.contextmanager
def watching_exports(begin: Callable[[], None], end: Callable[[ExportEnd], None]) -> Iterator[None]:
    """Call these as each export within the block begins and ends.

    The trace tells of neither. But export reports both to a function that does nothing.
    """
    from torch.export import _trace

    report_usage: Any = _trace.log_export_usage  # type: ignore[attr-defined]

    def relay(**usage: Any) -> None:
        report_usage(**usage)
        event, caller = usage["event"], sys._getframe(1)
        # Export calls itself, and so reports each end twice.
        if event == "export.enter" and _wrapper_of(caller) is entry_frame():
            begin()
        elif event == "export.time" and caller is entry_frame():
            end(ExportEnd(caller.f_locals.get("ep"), None))
        elif event.startswith("export.error") and caller is entry_frame():
            end(ExportEnd(None, sys.exception()))

    with mock.patch.object(_trace, "log_export_usage", relay):
        yield


def _wrapper_of(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller and caller.f_code.co_filename != frame.f_code.co_filename:
        caller = caller.f_back
    return caller


def running_export() -> ExportCall:
    frame = entry_frame()
    assert frame is not None
    variables = frame.f_locals
    return _call_of(variables["fn"], variables["args"], variables["kwargs"])


def requested_export(fn: object, args: Sequence[Any], kwargs: Any) -> ExportCall | None:
    """What `fn(*args, **kwargs)` would export, if it is a call of `torch.export.export`."""
    return _call_of(torch.export.export, args, kwargs or {}) if fn is torch.export.export else None


def _call_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> ExportCall:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    return ExportCall(
        given["mod"], given["args"], given["kwargs"] or {}, given["dynamic_shapes"], given["strict"]
    )


def running_build() -> tuple[ExportedProgram | None, str]:
    """The program that AOTInductor was given, unless that was a bare graph, and where it goes."""
    frame = _outermost("aoti_compile_and_package", "__init__.py")
    if frame is None:
        return None, ""
    path = frame.f_locals["package_path"]
    named = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return frame.f_locals["exported_program"], named


def running_lowering() -> Any:
    from torch._inductor.virtualized import V

    return V.graph


def printed(program: ExportedProgram) -> str:
    """`program` as torch's trace has it, but with the strides and devices too."""
    graph = program.graph_module.print_readable(False, include_stride=True, include_device=True)
    signature, ranges = program.graph_signature, program.range_constraints
    return f"{graph}\nGraph signature: {signature}\nRange constraints: {ranges}\n"


def class_name(program: ExportedProgram) -> str:
    """That of the module that was exported."""
    stacks = (node.meta.get("nn_module_stack") for node in program.graph.nodes)
    roots = (next(iter(stack.values()))[1] for stack in stacks if stack)
    return str(next(roots, "program")).rpartition(".")[2]


def inputs_of_program(program: ExportedProgram) -> list[ExampleInput]:
    """The user's inputs, in the order of the signature."""
    from torch.utils import _pytree as pytree

    signature = program.module_call_graph[0].signature
    assert signature is not None
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    args, kwargs = pytree.tree_unflatten(range(len(specs)), signature.in_spec)
    positional = signature.forward_arg_names or [f"args[{n}]" for n in range(len(args))]
    named = named_leaves(dict(zip(positional, args, strict=False)) | kwargs)
    names = {index: name for name, index in named}
    return [
        _example(names[index], getattr(spec.arg, "value", values.get(spec.arg.name)))
        for index, spec in enumerate(specs)
    ]


def inputs_of_call(call: ExportCall) -> list[ExampleInput]:
    """The user's inputs, in the order in which export flattens them. A wrong call has none."""
    from torch._dynamo.exc import UserError
    from torch.export.dynamic_shapes import _tree_map_with_path
    from torch.utils import _pytree as pytree

    if not isinstance(call.args, tuple):
        return []
    numbered = iter(range(sys.maxsize))
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    args, kwargs = pytree.tree_unflatten([next(numbered) for _ in leaves], structure)
    try:
        arguments = inspect.signature(call.module.forward).bind(*args, **kwargs).arguments
    except TypeError:  # The export fails with this too, and that is what is reported.
        return []
    shapes = call.dynamic_shapes
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(call.module, call.args, call.kwargs)  # type: ignore[no-untyped-call]
    declared: dict[int, Any] = {}
    if shapes:
        tree = arguments if isinstance(shapes, dict) else type(shapes)(arguments.values())
        with contextlib.suppress(UserError, ValueError):  # Likewise.
            _tree_map_with_path(
                lambda _, n, spec: declared.update({n: spec}), tree, shapes, tree_name="inputs"
            )
    names = {index: name for name, index in named_leaves(arguments)}
    return [_example(names[n], leaf, declared.get(n)) for n, leaf in enumerate(leaves)]


def named_leaves(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, with its name, such as `batch['ids']`."""
    from torch.utils import _pytree as pytree

    return [
        (name + pytree.keystr(path), leaf)
        for name, value in arguments.items()
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
    ]


def _example(name: str, value: Any, declared: Any = None) -> ExampleInput:
    if not isinstance(value, torch.Tensor):
        if isinstance(value, torch.SymInt):
            return ExampleInput(name, value=str(value) if str(value).isdigit() else OPEN_INT)
        is_plain = isinstance(value, bool | int | float | str | None)
        return ExampleInput(name, value=repr(value) if is_plain else "")
    sizes = tuple(s.node.hint if isinstance(s, torch.SymInt) else s for s in value.shape)
    by_axis = declared if isinstance(declared, dict) else dict(enumerate(declared or ()))
    by_axis = {axis % len(sizes): dim for axis, dim in by_axis.items() if sizes}
    return ExampleInput(name, sizes, tuple(_declared(by_axis.get(n)) for n in range(len(sizes))))


def _declared(dim: Any) -> str:
    if isinstance(dim, torch.export.Dim):
        return str(dim.__name__)
    hint = getattr(getattr(dim, "type", None), "name", "STATIC")
    return "" if hint == "STATIC" else f"Dim.{hint}"


def draft(call: ExportCall, listener: logging.Handler) -> None:
    """Run `draft_export` for the records that it logs, which `listener` alone gets.

    It takes the handler of `TORCH_TRACE` away for good, and writes a log of its own.
    """
    trace = logging.getLogger(TRACE_LOGGER)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCH_DTRACE=folder),
        mock.patch.object(trace, "handlers", [listener]),
        mock.patch.object(logging.getLogger("torch.export._draft_export"), "disabled", True),
    ):
        torch.export.draft_export(
            call.module, call.args, call.kwargs, dynamic_shapes=call.dynamic_shapes
        )


def unreported_violation(error: BaseException) -> str:
    """The message of a violated constraint, if torch raised `error` as it was wording that."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        violation = frame.f_locals.get("constraint_violation_error")
        if isinstance(violation, Exception) and "prettify_results" in frame.f_code.co_names:
            return str(violation)
    return ""
