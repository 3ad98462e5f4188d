"""Why a timing came out as it did."""

import collections
from collections.abc import Iterator

from jitlab.core.findings.breaks import is_deliberate
from jitlab.core.measure.timing.breakdown import Breakdown, break_down
from jitlab.core.measure.timing.line_times import EagerTimes, lines_of
from jitlab.core.measure.timing.rounds import VariantTimer
from jitlab.core.report import Graph, Location
from jitlab.core.report.measurements import LineTime, Reason, Timing
from jitlab.core.trials.state import pieces

_CALL_COST_S = 1e-4
"""About the most that entering one compiled frame costs."""
_CHEAPER_BACKWARDS = {
    "cumprod": "If its operand is positive, write `x.log().cumsum(dim).exp()`.",
    "prod": "If its operand is positive, write `x.log().sum(dim).exp()`.",
}


def reasons(timer: VariantTimer, timing: Timing, baseline: Timing, budget_s: float) -> list[Reason]:
    found = list(_interference(timer, timing))
    # These reasons are about eager. Against another callable, they would explain nothing.
    no_gain = timing.verdict == "slower" or (timing.verdict == "no-difference" and not timing.busy)
    if no_gain and not (timer.recompiles or timer.fallbacks or timer.timed.trial.subject.against):
        found += _no_gain(timer, timing, baseline, budget_s)
    if faults := page_faults(timing, baseline):
        found.insert(0, faults)
    return found


def page_faults(timing: Timing, baseline: Timing) -> Reason | None:
    """A reason, if without its page faults the gap would be under half as wide, or reversed."""
    gap_s = timing.median_s - baseline.median_s
    fault_gap_s = timing.page_fault_s - baseline.page_fault_s
    without = (baseline.median_s - baseline.page_fault_s) / (
        timing.median_s - timing.page_fault_s or 1
    )
    if timing.verdict in ("faster", "slower"):
        explains = fault_gap_s / gap_s >= 0.5
    else:
        moved = without * timing.median_s / baseline.median_s
        explains = timing.verdict == "no-difference" and not 0.8 < moved < 1.25
    if not explains:
        return None
    return Reason(
        "page-faults",
        f"Page faults explain much of this result: a call takes {baseline.page_faults:,.0f} in "
        f"eager and {timing.page_faults:,.0f} compiled, as the allocator gives memory back to the "
        f"system between calls. Without them the speed-up would be about {without:.2f}x.",
        "Start Python with `MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_MAX_=0`, or with "
        "tcmalloc or jemalloc, and time it again.",
    )


def _interference(timer: VariantTimer, timing: Timing) -> Iterator[Reason]:
    see = "See the report's recompiles, or `%jit_why`, for the guard that fails."
    if timer.recompiles:
        text = f"The compiler ran during {timer.recompiles} of the rounds, which are left out."
        yield Reason("recompile", text, see)
    if timer.fallbacks:
        text = (
            f"The code fell back to eager in {timer.fallbacks} of the rounds, which are left out."
        )
        yield Reason("fallback", text, see)
    limits = [hit for report in timer.variant.reports() for hit in report.limits]
    if not timer.frames:
        cause = ": it has used up its recompile limit" if limits else ""
        text = f"No compiled code runs in this call{cause}. Both times are eager's."
        yield Reason("fallback", text, see if limits else "The report's findings say why.")
    elif limits and timer.misses and not timer.fallbacks:
        text = (
            f"`{limits[0].function}` has used up its recompile limit, so wherever none of its "
            "graphs fits, the compiled time includes eager code."
        )
        yield Reason("fallback", text, see, limits[0].location)
    elif not timer.recompiles and _outgrows_its_graphs(timer, timing):
        names = [c.name for c in timer.timed.dirty if not isinstance(c, pieces.TensorData)]
        changed = ", ".join(f"`{name}`" for name in list(dict.fromkeys(names))[:3]) or "its inputs"
        text = (
            f"The call changes {changed}, so that a second call in a row would recompile. "
            "Every timed call started from the same state, so the times do not include that."
        )
        yield Reason("recompile", text, "Keep what changes in a tensor, or outside the function.")


def _outgrows_its_graphs(timer: VariantTimer, timing: Timing) -> bool:
    return timing.split.recompiling == "next-call" if timing.split else timer.outgrows_its_graphs()


def _breaks(timer: VariantTimer, timing: Timing) -> Iterator[Reason]:
    breaks = [found for report in timer.variant.reports() for found in report.breaks]
    pieces_run = f"{timer.frames} compiled {'piece' if timer.frames == 1 else 'pieces'}"
    text = (
        f"Graph breaks split the call: it runs {pieces_run}, each with its own guards and wrapper, "
        "and nothing is fused across a break."
    )
    if unwanted := [found for found in breaks if not is_deliberate(found)]:
        fix = "Remove the breaks. `fullgraph=True` stops at the first."
        if len(unwanted) < len(breaks):
            fix = "Remove the breaks that the report's findings warn of. The rest are deliberate."
        yield Reason("breaks", text, fix, unwanted[0].location)
    elif breaks:
        yield Reason("breaks", f"{text} They are all deliberate.", "", breaks[0].location)
    elif timer.variant.foreign and timer.frames > 1 and timing.split is None:
        yield Reason(
            "breaks", text, "`%%jit` or `jitlab.record()` around its first call says where."
        )


def _no_gain(
    timer: VariantTimer, timing: Timing, baseline: Timing, budget_s: float
) -> Iterator[Reason]:
    eager = EagerTimes(timer.timed, timer.is_long)
    parts = break_down(timer, budget_s, eager.sample)
    scale = timing.median_s / parts.total_s
    gap_s = max(timing.median_s - baseline.median_s, 0.0)
    # Around compiled code, the "wrapper" row is mostly the user's own Python, as it is in eager.
    overhead_s = parts.time_s("guards", *(() if timing.split else ("wrapper",))) * scale
    if timing.split:
        overhead_s = max(overhead_s, timing.split.eager_s - baseline.median_s)
    if not parts.time_s("kernel") and gap_s < _CALL_COST_S * timer.frames:
        overhead_s = max(overhead_s, gap_s)  # The profiler overstates operators this small.
    if parts.has_cuda_graphs:  # The wrapper's row is of the launches that a replay does not make.
        overhead_s = max(timing.median_s - parts.time_s("kernel", "library", "eager"), 0.0)
    costly = overhead_s >= (gap_s / 2 if timing.verdict == "slower" else timing.median_s / 4)
    library = parts.time_s("library") / parts.total_s
    if parts.has_cuda_graphs:
        library = min(parts.time_s("library") / timing.median_s, 1.0)
    could_replay = timer.timed.clock.cuda and not parts.has_cuda_graphs
    yield from _breaks(timer, timing)
    outside = timing.split.eager_s / timing.split.total_s if timing.split else 0.0
    lines = eager.lines(parts.rows) if gap_s else []
    if backward := _slow_backward(timer, lines, parts, gap_s / scale):
        yield backward
        return
    if costly:
        yield Reason(
            "overhead",
            f"Call overhead: guards and wrappers take {overhead_s / timing.median_s:.0%} of the "
            "compiled call, and there is too little work to repay that.",
            "Compile a larger piece of the program, or use larger inputs"
            + (', or `mode="reduce-overhead"`.' if could_replay else "."),
        )
    elif outside >= 0.5 and gap_s < 0.25 * baseline.median_s:
        yield Reason(
            "unfused",
            f"{outside:.0%} of the call runs outside any graph, where compiling changes nothing.",
            "`%jit_profile` shows each line's time. Compile more of those that take the most.",
        )
        return
    if library >= 0.5:
        top = next(row for row in parts.rows if row.kind == "library")
        yield Reason(
            "library",
            f"Library calls, led by `{top.name}`, take {library:.0%} of the compiled call. "
            "Eager makes the same ones, so there is little left to speed up.",
            'Try `mode="max-autotune"`, or a narrower dtype.',
            next(iter(top.locations), None),
        )
    if parts.time_s("kernel") and gap_s and not costly:
        yield from _slow_kernel(lines, parts, gap_s)
    elif not parts.time_s("kernel", "library") and not costly:
        text = "No generated kernel runs in this call: its operators are eager's, one by one."
        yield Reason("unfused", text, "" if timer.variant.name == "inductor" else "Try Inductor.")


def _slow_backward(
    timer: VariantTimer, lines: list[LineTime], parts: Breakdown, gap_s: float
) -> Reason | None:
    """A reason, if one line's backward alone takes longer than all of that line in eager."""
    rows = [row for row in parts.rows if row.phase == "backward"]

    def own_s(line: LineTime) -> float:
        return sum(row.time_s / len(row.locations) for row in rows if lines_of(row, [line]))

    line = max(lines, key=lambda each: own_s(each) - each.eager_s, default=None)
    if line is None or not 0 < line.eager_s < own_s(line):
        return None
    if line.compiled_s - line.eager_s < max(gap_s, line.eager_s) / 4:
        return None
    operator = _longest_backward(timer.variant.graphs(), line.location)
    fix = _CHEAPER_BACKWARDS.get(operator, "")
    return Reason(
        "kernel",
        f"The backward of {f'`{operator}`' if operator else 'this line'} takes "
        f"{own_s(line) / line.eager_s:.1f}x as long compiled as the whole line does in eager. "
        "A traced backward cannot look at values, so it may use a more general formula.",
        fix or "Rewrite the line, or move it into a `torch.compiler.disable` function.",
        line.location,
    )


def _longest_backward(graphs: list[Graph], location: Location) -> str:
    """Of the operations on a line, the one from which most of the backward's nodes come."""
    counts: collections.Counter[str] = collections.Counter()
    for graph in graphs:
        if {"dynamo", "backward"} <= graph.stages.keys():
            traced = {node.name: node for node in graph.stages["dynamo"].nodes}
            for node in graph.stages["backward"].nodes:
                origin = traced.get(node.origin or "")
                at = origin.location if origin and origin.op.startswith("call") else None
                if origin and at and (at.file, at.line) == (location.file, location.line):
                    counts[origin.target.rpartition(".")[2]] += 1
    return max(counts, key=counts.__getitem__, default="")


def _slow_kernel(lines: list[LineTime], parts: Breakdown, gap_s: float) -> Iterator[Reason]:
    kernels = [row for row in parts.rows if row.kind == "kernel"]
    losses = [
        (sum(line.compiled_s - line.eager_s for line in lines_of(row, lines)), row.time_s, row)
        for row in kernels
    ]
    *_, row = max(losses, key=lambda loss: loss[:2])
    if row.time_s >= gap_s / 2 and gap_s >= 0.05 * parts.total_s:
        loses = ", and its lines lose the most against eager" if row.locations else ""
        yield Reason(
            "kernel",
            f"A slow kernel: `{row.name}` takes {row.share:.0%} of the compiled call{loses}.",
            "`%jit_profile` shows each line beside eager. Rewrite those lines, or move them into "
            "a `torch.compiler.disable` function.",
            next(iter(row.locations), None),
        )
