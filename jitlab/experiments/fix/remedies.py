"""The changes that a finding's remedies and torch's own messages describe."""

import ast
import contextlib
import copy
import functools
import importlib
import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import torch

from jitlab.core.findings._breaks import record_of
from jitlab.core.findings._breaks.record import Seen
from jitlab.core.findings.mismatch import blamed
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.diagnosis.bisect_stage import culprit_of
from jitlab.core.report import Break, Remedy
from jitlab.core.report.causes import BreakKind
from jitlab.core.source.edits import Splice, Text
from jitlab.core.torch_api.settings import full_names
from jitlab.core.trials.trial import silence
from jitlab.experiments.fix.change import Candidate, Change, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import effects, names
from jitlab.experiments.spelling import flags_of

_NAMED_SETTING = re.compile(r"\b(torch\.[\w.]*config\.\w+)`? ?(?:=|to) ?`?(True|False)\b")
_NO_CURES = ("suppress_errors", "verbose", "disable")
_MOST_EDITS_SHOWN = 2
_FAULTS = ("mismatch", "compile-error")


def with_options(alters: str = "", **options: Any) -> Candidate:
    what = f"Compile with `{' '.join(flags_of(options))}`"
    return Candidate(what, Change(options=options), alters)


def with_settings(settings: dict[str, Any], alters: str = "") -> Iterator[Candidate]:
    """It gives no candidate on a torch that lacks one of them."""
    if all(map(full_names, settings)):
        yield with_options(alters, settings={_short(name): v for name, v in settings.items()})


def _short(name: str) -> str:
    last = name.rpartition(".")[2]
    return last if full_names(last) == full_names(name) else name


def remedies_of(problem: Problem) -> list[Remedy]:
    """The finding's, and for a library's line also the edits, which an override can make."""
    found = problem.found_break
    if found is None and problem.cause.kind in get_args(BreakKind):  # It stops an export, say.
        found = Break("", cause=problem.cause)
    own = record_of(found).remedies(Seen(found)) if found else ()
    own = [*own, *_of_the_real_run(problem)]
    texts = {each.text for each in problem.finding.remedies}
    return [*problem.finding.remedies, *(each for each in own if each.text not in texts)]


def _of_the_real_run(problem: Problem) -> Iterator[Remedy]:
    """Only the real run has seen the data loader, so only its findings know a last batch."""
    report = problem.runner.program.real_report() if problem.finding.code == "recompile" else None
    for finding in report.findings if report else ():
        if finding.cause and finding.cause.expression == problem.cause.expression:
            yield from (each for each in finding.remedies if each.rewrite.startswith("batches."))


def diagnosed(problem: Problem) -> Problem:
    """A fault of the unchanged program, with the line and remedies that experiments give it."""
    program, trial, finding = problem.runner.program, problem.runner.trial, problem.finding
    if finding.code not in _FAULTS or program.is_export or problem.run.change != Change():
        return problem
    real = program.real_report()
    for known in (each for each in (real.findings if real else ()) if each.code in _FAULTS):
        # A replay may show an error of backward only as a gradient that is missing.
        if known.cause and (known.cause.experiments or finding.cause is None):
            return replace(problem, finding=known)
    for call in program.calls() if finding.code == "mismatch" else ():
        program.turn_to(call, trial)
        with silence(), contextlib.closing(subject := trial.subject):
            comparer = RunComparer(trial, backward=True)
            if comparer.eager.error:
                continue
            culprit = culprit_of(Examination(comparer, subject.variant(subject.options)))
        if culprit:
            return replace(problem, finding=blamed(copy.copy(finding), culprit, subject.name))
    return problem


def followed(remedy: Remedy, problem: Problem) -> Iterator[Candidate]:
    if remedy.edits:
        yield from _edited(remedy, problem)
    elif remedy.rewrite:
        module, function = remedy.rewrite.split(".")
        rewrites = importlib.import_module(f"jitlab.experiments.fix.rewrites.{module}")
        yield from getattr(rewrites, function)(problem)
    elif remedy.settings:
        earlier = problem.run.change.options.get("settings") or {}
        values = {name: _value(code) for name, code in remedy.settings.items()}
        for name in (name for name, each in values.items() if isinstance(each, set)):
            values[name] |= earlier.get(_short(name), set())
        for candidate in with_settings(values, remedy.alters):
            is_put_off = any(name.endswith("reorderable_logging_functions") for name in values)
            check = functools.partial(effects.unsafe_to_put_off, problem.report)
            yield replace(candidate, alters_if=check) if is_put_off else candidate
    elif remedy.options:
        yield with_options(remedy.alters, **{k: _value(v) for k, v in remedy.options.items()})
    for name, value in remedy.assignments.items():
        statement, home = f"{name} = {value}", problem.home
        change = replace(_after_binding(home, name, statement), assignments={name: value})
        alters = remedy.alters or f"The model then computes what it does with `{statement}`."
        yield Candidate(f"Set `{statement}`", change, alters)


def _value(code: str) -> Any:
    return eval(code, {"torch": torch, "logging": logging, "warnings": warnings})


def _edited(remedy: Remedy, problem: Problem) -> Iterator[Candidate]:
    splices: dict[Text, dict[Splice, None]] = {}
    for each in remedy.edits:
        text, start = problem.text_of(each.location.file), (each.location.line, each.column)
        if text is None or (splice := text.instead_of_source(start, each.old, each.new)) is None:
            return
        splices.setdefault(text, {})[splice] = None
    texts = {t.file: t.edited(own).with_preamble(remedy.preamble) for t, own in splices.items()}
    pairs = (f"`{each.new}` for `{each.old}`" for each in remedy.edits)
    changes = dict.fromkeys(" ".join(each.split()) for each in pairs)
    more = len(changes) - _MOST_EDITS_SHOWN
    shown = [*changes][:_MOST_EDITS_SHOWN] + [f"{more} more of the kind"] * (more > 0)
    yield Candidate(f"Write {' and '.join(shown)}", Change(texts), remedy.alters)


def _after_binding(text: Text | None, path: str, statement: str) -> Change:
    """The statement goes after the line that makes the model, or at the top of a later cell."""
    if text is None:
        return Change()
    root = re.split(r"[.\[]", path)[0]
    for node, _ in text.spots():
        is_its_class = isinstance(node, ast.ClassDef) and node.name == root
        if is_its_class or (isinstance(node, ast.Assign) and root in names.bound(node)):
            assert isinstance(node, ast.stmt)
            return edit(text, [text.after(node, statement)])
    return edit(text, [text.before(text.tree.body[0], statement)]) if text.cell else Change()


def named_by_torch(problem: Problem) -> Iterator[Candidate]:
    """Each setting that torch's own message on the problem names."""
    found = problem.found_break
    said = [found.explanation, *found.hints] if found else []
    said += [each.message for each in problem.report.failures]
    for name, value in dict(_NAMED_SETTING.findall("\n".join(said))).items():
        if not name.endswith(_NO_CURES):
            yield from with_settings({name: value == "True"})
