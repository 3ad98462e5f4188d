"""`rank-divergence`: the ranks of one job did not compile the same things in the same order."""

import itertools
from collections.abc import Iterator, Sequence

from jitlab.core.report import Evidence, Finding, Report
from jitlab.core.report.logs_and_ranks import RankCompile

_GROUPS = 4
_FIX = (
    "The other ranks wait in their next collective while one compiles, and time out or hang if its "
    "graph has other collectives. Give every rank the same shapes and Python values, or mark what "
    "varies with `torch._dynamo.mark_dynamic` from the first call."
)


def rule(report: Report) -> Iterator[Finding]:
    compiles = {rank.number: rank.compiles for rank in report.ranks}
    if compiles:
        size = report.environment.world_size or max(compiles) + 1
        if len(compiles) < size:
            message = f"The folder has only {name_ranks(sorted(compiles))} of {size:,}."
            fix = "Gather the files of every node in one folder."
            yield Finding("capture-incomplete", "warning", message, fix=fix)
    if report.divergence is None:
        return
    index, groups = report.divergence.index, report.divergence.groups
    steps = [next(iter(compiles[group[0]][index:]), None) for group in groups]
    clauses = [
        f"{name_ranks(g)} {_did(steps[i], steps[:i])}" for i, g in enumerate(groups[:_GROUPS])
    ]
    rest = "; and the remaining ranks differ from all of these" if groups[_GROUPS:] else ""
    message = f"The ranks diverge at compile {index + 1}: {'; '.join(clauses)}{rest}."
    shown = next(filter(None, steps))
    evidence = Evidence("guards" if shown.guard else "pipeline", shown.graph, shown.guard or None)
    yield Finding("rank-divergence", "warning", message, shown.location, _FIX, evidence)


def _did(step: RankCompile | None, before: Sequence[RankCompile | None]) -> str:
    if step is None:
        return "compiled nothing more"
    because = f" because {step.reason}" if step.reason else ""
    if step.graph is None:
        return f"reached the recompile limit of `{step.function}`{because}"
    verb = "recompiled" if step.reason else "compiled"
    namesake = any(other and other.graph and other.function == step.function for other in before)
    unlike = " with other operations" if namesake else ""
    return f"{verb} `{step.function}` (graph {step.graph}){unlike}{because}"


def name_ranks(numbers: Sequence[int]) -> str:
    """Ranks in words, such as "rank 3" and "ranks 0-2, 4"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    listed = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"ranks {listed}" if len(numbers) > 1 else f"rank {listed}"
