"""Looks into an error of a target by running its graph again. None of the user's Python runs.

It tries eager's operators, then the earlier backends, and then `narrow`. What takes a new trace is
left to `check`. Nothing is run for a graph with over 2 GiB of inputs, in a distributed job, a
checkpoint or a backward pass, or after running out of memory.
"""

import contextlib
import os
import re
import traceback
from dataclasses import replace
from typing import Any, get_args

import torch

from jitlab.core.capture.assemble.failures import place_failure, reword
from jitlab.core.capture.live.node_operands import describe_node
from jitlab.core.errors import JitlabError, first_line
from jitlab.core.measure.diagnosis.experiments import Experiments, OutOfTime
from jitlab.core.measure.diagnosis.narrow import narrow
from jitlab.core.measure.diagnosis.stages import first_bad_stage
from jitlab.core.replay import rebuild
from jitlab.core.replay.graph_spec import GraphSpec
from jitlab.core.report import Experiment, Failure
from jitlab.core.report.causes import BreakKind
from jitlab.core.source.locations import current_stack, frames_in, frames_of, is_library, locate
from jitlab.core.targets.failed_graphs import FailedGraph
from jitlab.core.targets.target import Target
from jitlab.core.torch_api import entrances, hook_calls
from jitlab.core.torch_api.options import backend_name, for_torch, settings_of
from jitlab.core.torch_api.settings import patched
from jitlab.core.trials.modes import under_way
from jitlab.core.trials.subject import Options, Part, Subject, Variant
from jitlab.core.trials.trial import Trial, silence

MOST_BYTES = 2 << 30
"""Of inputs. The copy that undoes an experiment must not be what exhausts the memory."""
_UNEXPLAINED = (
    "compiler-error",
    "operator-error",
    "numpy-operand",
    "runtime-error",
    "raised",
    "lowering",
    "transform",
)
_NEED_NO_TRIAL = (
    "no-compiler",
    "no-headers",
    "no-triton",
    "limit",
    "lazy-dynamic",
    "missed-handler",
)


class _GraphSubject(Subject):
    """A graph that is handed to backends directly, with no Dynamo."""

    def __init__(self, graph: FailedGraph, target: Target) -> None:
        self._graph = graph
        self.interpreter = _Interpreter(self._module(), garbage_collect_values=False)
        super().__init__(lambda *inputs: self.interpreter.run(*inputs))
        self.name, self.parts = target.name, [Part(target.name, dict(target.options), target)]

    def _module(self) -> torch.fx.GraphModule:
        module = rebuild.module_of(self._graph.spec.body, gpu=True)
        for node in module.graph.nodes:
            node.stack_trace = self._graph.stack_traces.get(node.name, "")
        return module

    def variant(self, options: Options) -> Variant:
        spec = _static(self._graph.spec) if options.get("dynamic") is False else self._graph.spec

        def compile_and_run(*inputs: Any) -> Any:
            compiler = entrances.entrance_of(torch.compile(lambda: None, **for_torch(options)))
            assert compiler is not None
            with patched(settings_of(options)), rebuild.compiling(spec, gpu=True) as examples:
                compiled = compiler.compile_graph(self._module(), examples)
            return compiled(*inputs)

        return Variant(backend_name(options), compile_and_run)


def _static(spec: GraphSpec) -> GraphSpec:
    return replace(spec, inputs=spec.example_inputs(), symbols={})


class _Interpreter(torch.fx.Interpreter):
    """After an error, `node` is the one that raised."""

    def run_node(self, n: torch.fx.Node) -> Any:
        self.node, self.extra_traceback = n, False
        return super().run_node(n)


def investigate(target: Target, graph: FailedGraph, failure: Failure) -> None:
    """Correct `failure` by running its graph on eager's operators, and with other options."""
    if not _may_experiment(graph, failure):
        return
    subject = _GraphSubject(graph, target)
    try:
        with Trial(subject, graph.inputs, None, waits=False) as trial, silence():
            if error := _error_of(trial, Variant("eager", subject.fn)):
                if _is_of_an_imitation(error):
                    return
                _blame_code(failure, error, subject.interpreter, target)
            else:
                failure.cause.experiments = [Experiment("eager", "eager", cured=True)]
                if graph.is_whole and failure.cause.kind in _UNEXPLAINED:
                    _find_cause(trial, failure, has_symbols=bool(graph.spec.symbols))
    except JitlabError as refusal:
        failure.summary += f" Its graph was not run again. {refusal}"
        return
    reword(failure, target.name)


def _may_experiment(graph: FailedGraph, failure: Failure) -> bool:
    # One rank that runs a collective alone would wait for the others for ever.
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    if os.environ.get("JITLAB_EXPERIMENTS") == "0" or under_way.get() or in_a_job:
        return False
    if hook_calls.is_observed_by_autograd():  # An extra run would count as a part of the user's.
        return False
    if "out of memory" in failure.message or "device-side assert" in failure.message:
        return False
    nbytes = sum(each.nbytes for each in graph.inputs if isinstance(each, torch.Tensor))
    return nbytes <= MOST_BYTES and failure.cause.kind not in (
        *_NEED_NO_TRIAL,
        *get_args(BreakKind),
    )


def _error_of(trial: Trial, variant: Variant) -> Exception | None:
    try:
        trial.run(variant)
    except Exception as error:
        return error
    finally:
        trial.state.restore()
    return None


def _is_of_an_imitation(error: Exception) -> bool:
    """Whether it comes from Dynamo's stand-in for NumPy or the like, which eager does not run."""
    files = (frame.file for frame in frames_of(traceback.walk_tb(error.__traceback__)))
    return any(re.search(r"torch/(_numpy/|_dynamo/(utils|polyfills))", file) for file in files)


def _blame_code(
    failure: Failure, error: Exception, interpreter: _Interpreter, target: Target
) -> None:
    cause, node = failure.cause, interpreter.node
    cause.kind, cause.detail = "eager-error", first_line(error)
    cause.experiments = [Experiment("eager", "eager", cured=False)]
    if not cause.operands:  # An error at run time has no scene.
        describe_node(cause, node, interpreter.env, error, target.journal.compiles)
        # A custom operator's kernel is the user's own code, though a graph calls it.
        within = frames_of(traceback.walk_tb(error.__traceback__))
        own = [frame for frame in within if not is_library(frame.file)]
        cause.expression = ""
        place_failure(failure, [*current_stack(), *frames_in(node.stack_trace or ""), *own])


def _find_cause(trial: Trial, failure: Failure, has_symbols: bool) -> None:
    subject, cause = trial.subject, failure.cause

    def fails(options: Options) -> bool:
        return _error_of(trial, subject.variant(options)) is not None

    def fails_with(backend: str) -> bool:
        return not experiments.run("stage", f"`--backend {backend}`", subject.with_backend(backend))

    experiments = Experiments(trial, subject.options, fails)
    suspect = None
    with contextlib.suppress(OutOfTime):
        if experiments.is_cured():
            return  # The fault needs something of Dynamo's, or of the first run.
        static = subject.options | {"dynamic": False}
        if has_symbols and experiments.run("option", "`--no-dynamic`", static):
            by_itself = (
                "" if subject.options.get("dynamic") else ", which a change of size has turned on"
            )
            cause.kind, cause.callee = "option", f"dynamic sizes{by_itself}"
        else:
            stage = first_bad_stage(backend_name(subject.options), fails_with)
            suspect = narrow(experiments, in_inductor=stage is None)
    cause.experiments += experiments.log
    if suspect:
        found = suspect.cause
        cause.kind, cause.callee, cause.related = found.kind, found.callee, found.related
        cause.detail = found.detail or cause.detail
        if locate(suspect.stack):
            cause.expression = ""
            place_failure(failure, suspect.stack)
        failure.culprit = found.related or failure.culprit
