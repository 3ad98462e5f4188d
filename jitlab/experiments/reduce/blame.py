"""Finds which stage of the compiler, and which part of it, a reduced case fails in."""

from collections.abc import Callable

from jitlab.core.findings._error_advice import word
from jitlab.core.measure.diagnosis.narrow import faulty_operator, part_at_fault
from jitlab.core.measure.diagnosis.stages import STAGES, sooner_backends
from jitlab.core.report.measurements import Check
from jitlab.core.report.reduction import Reduction
from jitlab.core.torch_api.compiler_parts import CompilerPart
from jitlab.core.trials.trial import Trial
from jitlab.experiments.reduce import graph_cases, quick_comparison
from jitlab.experiments.reduce.case import Case
from jitlab.experiments.reduce.original import Original
from jitlab.experiments.reduce.script import write
from jitlab.experiments.reduce.shrink import backend_of, with_backend
from jitlab.experiments.reduce.symptoms import Symptom
from jitlab.experiments.reduce.trials import Parts, Trials

_NAMES = {"eager": "Dynamo", "aot_eager": "AOTAutograd", "inductor": "Inductor"}


def name_stage(result: Reduction, case: Case, trials: Trials) -> None:
    own = backend_of(case)
    name, sooner = _NAMES.get(own, f"the backend `{own}`"), sooner_backends(own)[-1:]
    if not sooner:
        text = 'It fails in Dynamo: `backend="eager"` only replays the trace.'
    elif trials.run(with_backend(case, sooner[0])).passes:
        text = f'It fails in {name}: with `backend="{sooner[0]}"` the script is right.'
    else:
        result.blame.append(f'With `backend="{sooner[0]}"` the script fails in another way.')
        return
    result.stage = STAGES.get(own, own)
    result.blame.append(text)


def name_needs(result: Reduction, case: Case, trial: Trial) -> None:
    """Say what of the user's own the failure cannot do without."""
    for each in (each for each in case.setup if each.kind != "comparison"):
        result.blame.append(f"The failure needs {each.what}.")
    operators = [each.operator for each in write(case).definitions.values() if each.operator]
    suspect = faulty_operator(trial, []) if operators else None
    if suspect and suspect.cause.callee in operators:
        _, summary, fix = word(suspect.cause, result.target)
        result.part = suspect.cause.callee
        result.blame.append(f"{summary} {fix}")


def find_part(result: Reduction, case: Case, trials: Trials) -> CompilerPart | None:
    if result.stage != "inductor" or result.part:
        return None
    used: dict[CompilerPart, None] = {}

    def is_cured_without(parts: Parts) -> bool:
        outcome = trials.run(case, without=parts)
        used.update(dict.fromkeys(outcome.used))
        return outcome.passes

    part = part_at_fault(is_cured_without, used)
    if part is None or not is_cured_without(_only(part)):
        return None
    result.part = part.name
    result.blame.append(f"The script is right {_leaving_out(part)}.")
    return part


def try_on_call(
    result: Reduction, part: CompilerPart, original: Original, symptom: Symptom
) -> None:
    """If what cures the script cures the user's call too, the two have the same fault."""
    trial = original.trial
    verdict = original.verdict_in_a_copy(
        lambda: graph_cases.afresh(trial, trial.subject.options), symptom.in_backward, _only(part)
    )
    if isinstance(verdict, Check) and verdict.ok:
        result.cures_call = True
        result.blame.append("Your call is then right too, so it very likely has the same fault.")
    elif isinstance(verdict, Check) and verdict.differences:
        result.cures_call = True
        result.blame.append(
            f"Your own call's error is then within {quick_comparison.SLIGHT} times eager's "
            "rounding error, so the two very likely have the same fault."
        )
    elif isinstance(verdict, Symptom) and (verdict.kind != "hang" or symptom.kind == "hang"):
        result.cures_call = False
        result.blame.append(
            f"Your call still fails then, so it has a different or a second fault: {verdict.text}"
        )


def _only(part: CompilerPart) -> Callable[[CompilerPart], bool]:
    return lambda each: each == part


def _leaving_out(part: CompilerPart) -> str:
    if part.subsystem == "lowerings":
        return f"when ATen runs `{part.name}` in the place of its lowering"
    if part.subsystem == "decomposition":
        return f"when `{part.name}` is not decomposed"
    return f"without the pass `{part.name}`"
