"""From each kind of cause, the changes that may remove it, the best first."""

import ast
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from jitlab.core.findings._export_causes import OF_A_SIZE
from jitlab.core.findings._library_advice import clean_modules
from jitlab.core.measure.diagnosis.narrow import REMEDIES
from jitlab.core.source.edits import Text
from jitlab.core.torch_api import dynamo, tensor_internals
from jitlab.core.torch_api.settings import full_names
from jitlab.experiments.fix.change import Candidate, Change, Declined, edit
from jitlab.experiments.fix.export_program import EXPORT_OPTIONS, ExportProgram
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import (
    branches,
    effects,
    loops,
    names,
    operators,
    shortcuts,
    sizes,
    values,
)
from jitlab.experiments.spelling import flags_of

Source = Callable[[Problem], Iterator[Candidate]]


def _option(alters: str = "", **options: Any) -> Source:
    what = f"Compile with `{' '.join(flags_of(options))}`"
    return lambda _: iter([Candidate(what, Change(options=options), alters)])


def _setting(alters: str = "", **settings: Any) -> Source:
    """It gives no candidate on a torch that lacks one of the settings."""
    option = _option(alters, settings=settings)
    return lambda problem: option(problem) if all(map(full_names, settings)) else iter(())


def _listing(setting: str, function: object, problem: Problem, **more: Any) -> Iterator[Candidate]:
    """Adds `function` to one of Dynamo's sets of logging functions."""
    earlier = (problem.run.change.options.get("settings") or {}).get(setting, set())
    own = dynamo.changed_config().get(full_names(setting)[0], set())
    alters = "Its message is dropped." if setting.startswith("ignore") else ""
    return _setting(alters, **{setting: {*own, *earlier, function}}, **more)(problem)


def _put_off(problem: Problem) -> Iterator[Candidate]:
    function = warnings.warn if problem.cause.kind == "warning" else print
    found = [*_listing("reorderable_logging_functions", function, problem)]
    if re.search(r"\.item\(\)|\.tolist\(\)|float\(", problem.finding.culprit_source):
        more = {"capture_scalar_outputs": True}
        found += _listing("reorderable_logging_functions", function, problem, **more)
    return (replace(each, alters_if=effects.overwritten_before_printing) for each in found)


def _drop_message(problem: Problem) -> Iterator[Candidate]:
    name = problem.cause.expression.partition("(")[0].rpartition(".")[2]
    plain = {"print": print, "warning": warnings.warn}.get(problem.cause.kind)
    if function := plain or getattr(logging.Logger, name, None):
        yield from _listing("ignore_logging_functions", function, problem)


def _remedies(problem: Problem) -> Iterator[Candidate]:
    """The switches that the graphs suggest for a crash or a wrong result."""
    graphs = [graph for graph in problem.report.graphs if "dynamo" in graph.stages]
    code = "".join(graph.stages["dynamo"].code for graph in graphs)
    states = (each.settings for graph in graphs for each in graph.guards)
    if "autocast" in code or any(each.get("autocast", "off") != "off" for each in states):
        yield from _setting(backward_pass_autocast="off")(problem)
    if _has_module_hooks(problem):
        yield from _option(guard_hooks=True)(problem)
    if any(graph.symbols for graph in graphs) or (graphs and problem.report.failures):
        yield from _option(dynamic=False)(problem)
    for _, pattern, settings in REMEDIES:
        short = {name.rpartition(".")[2]: value for name, value in settings.items()}
        is_inductors = any("_inductor" in name for name in settings)
        applies = not is_inductors or any(graph.backend == "inductor" for graph in graphs)
        if applies and re.search(pattern, code):
            yield from _setting(**short)(problem)


def _has_module_hooks(problem: Problem) -> bool:
    reached = (value for _, value in problem.runner.trial.state.objects.values())
    modules = (each for each in reached if isinstance(each, torch.nn.Module))
    tables = (t for each in modules for name, t in vars(each).items() if name.endswith("_hooks"))
    return any(tables) or any(tensor_internals.global_hook_tables().values())


def _attributes(problem: Problem) -> Iterator[Candidate]:
    """The model's own attributes, with which a library's line is not reached."""
    for condition in problem.cause.conditions:
        name, value, home = condition.name, condition.avoided_by, problem.home
        if value and not (condition.is_argument or re.search(r"^self\.|\.training$", name)):
            statement = f"{name} = {value}"
            change = _after_binding(home, name, statement) if home else Change()
            alters = f"The model no longer does what `{name}` is for."
            yield Candidate(
                f"Set `{statement}`", replace(change, assignments={name: value}), alters
            )


def _after_binding(text: Text, path: str, statement: str) -> Change:
    """The statement goes after the line that makes the model, or at the top of a later cell."""
    root = re.split(r"[.\[]", path)[0]
    for node, _ in text.spots():
        if isinstance(node, ast.Assign) and root in names.bound(node):
            return edit(text, [text.after(node, statement)])
    return edit(text, [text.before(text.tree.body[0], statement)]) if text.cell else Change()


def _clean_parts(problem: Problem) -> Iterator[Candidate]:
    own = problem.runner.program.own
    if (
        own
        and own.cell
        and problem.cause.module
        and problem.finding.culprit != problem.finding.location
    ):
        parts = [part.removesuffix("[i]") for part in clean_modules(problem.report)]
        if chosen := [part for part in dict.fromkeys(parts) if "[" not in part]:
            yield Candidate(f"Compile only `{' '.join(chosen)}`", Change(names=chosen))


def _export_arguments(problem: Problem) -> Iterator[Candidate]:
    program = problem.runner.program
    if isinstance(program, ExportProgram) and problem.finding.code == "compile-error":
        yield from program.other_arguments(problem.run.change, problem.cause.kind in OF_A_SIZE)


_SCALARS = _setting(capture_scalar_outputs=True)
_SHAPES = [
    _setting(capture_dynamic_output_shape_ops=True),
    _setting(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True),
]
_BRANCH: list[Source] = [
    shortcuts.dropped,
    branches.where,
    branches.cond,
    branches.cond_over_the_rest,
]
_MESSAGE: list[Source] = [_put_off, effects.moved_to_the_end, _drop_message]
_UNEXPLAINED: list[Source] = [operators.corrected, _remedies]
_SOURCES: dict[str, list[Source]] = {
    # Graph breaks.
    "branch": _BRANCH,
    "random-branch": _BRANCH,
    "empty-shortcut": [shortcuts.dropped],
    "loop-exit": [loops.while_loop],
    "value-check": [shortcuts.asserted],
    "print": _MESSAGE,
    "warning": _MESSAGE,
    "tensor-text": _MESSAGE,
    "logging": _MESSAGE[1:],
    "item": [_SCALARS],
    "int-list": [_SCALARS],
    "tensor-as-key": [_SCALARS],
    "tensor-as-int": [_SCALARS, values.bound_as_int],
    "data-dependent-size": [sizes.from_item],
    "dynamic-shape": _SHAPES,
    "masked-assignment": _SHAPES,
    "missing-output-size": _SHAPES,
    "numpy-scalar": [values.plain_number],
    "rnn": [_setting(allow_rnn=True)],
    "side-effect": [
        _setting(
            "The side effect is not repeated when backward recomputes.",
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )
    ],
    # Recompiles.
    "counter": [_setting(allow_unspec_int_on_nn_module=True)],
    "layer-constant": [_setting(allow_unspec_int_on_nn_module=True)],
    "learning-rate": [values.tensor_learning_rate],
    "growing-container": [effects.moved_to_the_end],
    "new-size": [_option(dynamic=True)],
    "static-option": [_option(dynamic=True)],
    "tied-sizes": [_setting(use_duck_shape=False)],
    "static-parameter": [_setting(force_parameter_static_shapes=False)],
    "static-attribute": [_setting(force_nn_module_property_static_shapes=False)],
    "pinned-size": [values.arange],
    # Errors and wrong results.
    "pinned-dynamic": [values.arange],
    "fixed-dim": [values.arange, sizes.from_shape, sizes.inferred],
    "traced-strides": [values.reshape],
    "result-strides": [values.reshape],
    "donated-buffers": [_setting(donated_buffer=False)],
    "checkpoint-recompile": [_option(dynamic=True)],
    "double-backward": [
        _option("No kernels are generated, so nothing is faster.", backend="eager")
    ],
    "hook-skipped": [_option(guard_hooks=True)],
    "unfused": [values.real_product],
    "mismatch": _UNEXPLAINED,
    "compile-error": _UNEXPLAINED,
}


def candidates_for(problem: Problem) -> Iterator[Candidate | Declined]:
    """They are found by the kind of the cause, or else by the finding's code."""
    sources = _SOURCES.get(problem.cause.kind) or _SOURCES.get(problem.finding.code, [])
    is_export = isinstance(problem.runner.program, ExportProgram)
    for source in [*sources, _attributes, _export_arguments if is_export else _clean_parts]:
        try:
            for candidate in source(problem):
                if is_export and not candidate.change.options.keys() <= set(EXPORT_OPTIONS):
                    continue
                texts = {k: _with_torch(v, problem) for k, v in candidate.change.texts.items()}
                yield replace(candidate, change=replace(candidate.change, texts=texts))
        except Declined as declined:
            yield declined


def _with_torch(text: Text, problem: Problem) -> Text:
    """`text`, with the import that a rewrite's `torch.cond` or the like needs."""
    imports = [n for n in text.tree.body if isinstance(n, ast.Import | ast.ImportFrom)]
    aliases = (alias for n in imports if isinstance(n, ast.Import) for alias in n.names)
    has_it = any(each.name.partition(".")[0] == "torch" and not each.asname for each in aliases)
    if (
        has_it
        or "torch" not in names.read(text.tree)
        or (text.cell and "torch" in problem.runner.program.scope)
    ):
        return text
    first = text.after(imports[0], "import torch") if imports else None
    return text.edited([first or text.before(text.tree.body[0], "import torch")])
