"""Looks into a call of a target that has just raised."""

import contextlib
import os
import traceback
from typing import Any, get_args

import torch

from jitlab.core.capture.assemble.failures import place_failure, reword
from jitlab.core.capture.live.scene import scene_of
from jitlab.core.errors import JitlabError, first_line
from jitlab.core.measure.diagnosis.experiments import Experiments, OutOfTime
from jitlab.core.measure.diagnosis.narrow import narrow
from jitlab.core.report import Experiment, Failure
from jitlab.core.report.causes import BreakKind
from jitlab.core.source.locations import frames_of, locate
from jitlab.core.targets.target import Target
from jitlab.core.torch_api import hook_calls
from jitlab.core.torch_api.options import backend_name
from jitlab.core.trials.subject import Options, Subject, Variant
from jitlab.core.trials.trial import Trial, silence, under_way

MOST_BYTES = 2 << 30
"""Of tensors in reach. The copy that undoes an experiment must not be what exhausts the memory."""
_UNEXPLAINED = (
    "compiler-error",
    "operator-error",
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
    "traced-again",
    "lazy-dynamic",
    "forbidden-call",
    "pinned-dynamic",
    "dynamic-range",
)
_MAY_FAIL_IN_EAGER = ("exception", "misspelt", "wrong-argument")


def investigate(target: Target, args: Any, kwargs: Any, failure: Failure) -> bool:
    """Correct `failure` by running the call in private. It is true if eager gets through it."""
    if not _may_experiment(failure):
        return False
    with contextlib.ExitStack() as stack:
        subject = stack.enter_context(contextlib.closing(Subject(target.callable)))
        try:
            trial = stack.enter_context(Trial(subject, args, kwargs, waits=False))
        except JitlabError as refusal:
            failure.summary += (
                f" It was not tried in eager, as that could have left a trace. {refusal}"
            )
            return False
        stack.enter_context(silence())
        error = _error_of(trial, subject.eager)
        if error is not None:
            _blame_code(failure, error)
        elif failure.cause.kind in get_args(BreakKind):
            return True
        else:
            failure.cause.experiments = [Experiment("eager", "eager", cured=True)]
            if failure.cause.kind in _UNEXPLAINED:
                _find_cause(
                    trial, failure, has_symbols=bool(target.journal.compiles[-1].graphs.symbols)
                )
    reword(failure, target.name)
    return error is None


def _may_experiment(failure: Failure) -> bool:
    kind = failure.cause.kind
    # One rank that runs a collective alone would wait for the others for ever.
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    if os.environ.get("JITLAB_EXPERIMENTS") == "0" or under_way.get() or in_a_job:
        return False
    if hook_calls.is_observed_by_autograd():  # An extra run would count as a part of the user's.
        return False
    if "out of memory" in failure.message or "device-side assert" in failure.message:
        return False
    return kind in _MAY_FAIL_IN_EAGER or kind not in (*_NEED_NO_TRIAL, *get_args(BreakKind))


def _error_of(trial: Trial, variant: Variant) -> Exception | None:
    try:
        trial.run(variant)
    except Exception as error:
        return error
    finally:
        trial.state.restore()
    return None


def _blame_code(failure: Failure, error: Exception) -> None:
    failure.cause = scene_of(error).cause
    failure.cause.kind, failure.cause.detail = "eager-error", first_line(error)
    failure.cause.experiments = [Experiment("eager", "eager", cured=False)]
    place_failure(failure, frames_of(traceback.walk_tb(error.__traceback__)))


def _find_cause(trial: Trial, failure: Failure, has_symbols: bool) -> None:
    subject, cause = trial.subject, failure.cause

    def fails(options: Options) -> bool:
        return _error_of(trial, subject.variant(options)) is not None

    experiments = Experiments(trial, subject.options, fails)
    suspect = None
    with contextlib.suppress(OutOfTime):
        # The user's graph may have become dynamic over several calls, and a fresh one is not.
        if has_symbols and not subject.options.get("dynamic"):
            if experiments.run("option", "`--no-dynamic`", subject.options | {"dynamic": False}):
                cause.kind, cause.callee = (
                    "option",
                    "dynamic sizes, which a change of size has turned on",
                )
        elif experiments.is_cured():
            experiments.log.append(Experiment("option", "a fresh compile", cured=True))
        if not any(each.cured for each in experiments.log):
            suspect = narrow(experiments, in_inductor=_try_stages(experiments))
    cause.experiments += experiments.log
    if suspect:
        found = suspect.cause
        cause.kind, cause.callee, cause.related = found.kind, found.callee, found.related
        cause.detail = found.detail or cause.detail
        if locate(suspect.stack):
            cause.expression = ""
            place_failure(failure, suspect.stack)
        failure.culprit = found.related or failure.culprit


def _try_stages(experiments: Experiments) -> bool:
    """Whether all the backends that stop sooner than the user's are free of the fault."""
    subject, stages = experiments.trial.subject, ["eager", "aot_eager"]
    own = backend_name(experiments.options)
    sooner = stages[: stages.index(own)] if own in stages else stages
    return all(
        experiments.run("stage", f"`--backend {each}`", subject.with_backend(each))
        for each in sooner
    )
