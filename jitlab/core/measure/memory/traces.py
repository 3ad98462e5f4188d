"""From the lifetimes of a call's storages to the points and lists that a report holds."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from jitlab.core.measure.memory.lifetimes import Content, Hold, Lifetimes
from jitlab.core.report.memory import Held, HeldAs, MemoryPoint, MemoryTrace

_MOST_POINTS = 600
_PRECEDENCE = ("buffer", "variable", "result", "saved", "gradient")
"""Of reasons that last equally long, the later says more."""


def trace_of(lifetimes: Lifetimes, levels: Mapping[int, int]) -> MemoryTrace:
    """`levels` has the bytes held after each change, by its time."""
    times = list(levels)
    stride = -(-len(times) // _MOST_POINTS) or 1
    runs = (times[start : start + stride] for start in range(0, len(times), stride))
    kept = [max(run, key=levels.__getitem__) for run in runs]
    points = [MemoryPoint(0, 0)]
    points += (MemoryPoint(0, levels[time], *lifetimes.moments[time]) for time in kept)
    if times:  # What is left once the call has returned.
        kept.append(lifetimes.end - 1)
        points.append(MemoryPoint(0, levels[times[-1]], points[-1].phase))
    held = []
    for content in lifetimes.contents:
        for hold, view_nbytes in _stretches(content, lifetimes):
            start, end = (1 + bisect.bisect_left(kept, time) for time in (hold.start, hold.end))
            if start < end:
                held.append(
                    Held(
                        nbytes=content.nbytes, kind=hold.kind, why=hold.why, start=start, end=end,
                        view_nbytes=view_nbytes, **content.maker._asdict(),
                    )
                )  # fmt: skip
    held.sort(key=lambda each: -each.nbytes)
    peak = max(range(len(points)), key=lambda index: points[index].nbytes)
    return MemoryTrace(points, held, peak)


def _stretches(content: Content, lifetimes: Lifetimes) -> Iterator[tuple[Hold, int | None]]:
    """A content's life, cut wherever its reason changes, or how much of it is in view."""

    def reason(start: int) -> tuple[HeldAs, str, int | None]:
        holds = [hold for hold in content.holds if hold.start <= start < hold.end]
        hold = max(holds, key=lambda h: (min(h.end, content.end), _rank(h)), default=unseen)
        views = {each.view for each in holds}
        nbytes = sum(view.nbytes for view in views if view)
        is_part = views and None not in views and 2 * nbytes <= content.nbytes
        return hold.kind, hold.why, nbytes if is_part else None

    unseen = _unseen_hold(content, lifetimes)
    edges = {time for hold in content.holds for time in (hold.start, hold.end)}
    cuts = sorted({content.start, *(t for t in edges if content.start < t < content.end)})
    starts = [(next(group), key) for key, group in itertools.groupby(cuts, key=reason)]
    ends = [start for start, _ in starts[1:]] + [content.end]
    for (start, (kind, why, view_nbytes)), end in zip(starts, ends, strict=True):
        yield Hold(kind, why, start, end), view_nbytes


def _rank(hold: Hold) -> int:
    return _PRECEDENCE.index(hold.kind) if hold.kind in _PRECEDENCE else -1


def _unseen_hold(content: Content, lifetimes: Lifetimes) -> Hold:
    """What can be said while no holder is known: when it is freed."""
    freed = lifetimes.moments.get(content.end)
    if freed is None:
        why = "outlives the call; its holder was not seen"
        return Hold("temporary", why, content.start, content.end)
    kind: HeldAs = "gradient" if content.is_gradient else "temporary"
    if content.phase == "forward" and content.is_freed_by_backward:
        kind = "saved"  # As a checkpoint keeps its inputs, where autograd's graph does not show it.
    why = f"in use until `{freed.doing}`" if freed.doing else f"freed in {freed.phase}"
    return Hold(kind, why, content.start, content.end)


def place_points(traces: Sequence[MemoryTrace]) -> None:
    """Spread each trace from 0 to 1. If they have the same phases, those start together."""
    phases = [
        [list(run) for _, run in itertools.groupby(trace.points, key=lambda point: point.phase)]
        for trace in traces
    ]
    if len({len(runs) for runs in phases}) > 1:
        phases = [[trace.points] for trace in traces]
    lengths = [sum(map(len, runs)) for runs in zip(*phases, strict=True)]
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    for runs in phases:
        for run, start, length in zip(runs, starts, lengths, strict=True):
            for index, point in enumerate(run):
                point.position = round((start + length * index / len(run)) / sum(lengths), 5)
