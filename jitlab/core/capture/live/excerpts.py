"""The source around a place, with what its calls refer to, from which an edit can be made."""

import ast
import linecache
from collections.abc import Iterator

from jitlab.core.capture.live.callees import FrameCalls
from jitlab.core.report.causes import Excerpt
from jitlab.core.source import syntax
from jitlab.core.source.locations import Frame, place
from jitlab.core.source.syntax import Spot
from jitlab.core.torch_api.traced_frames import TracedFrame

_MOST_ASSIGNMENTS = 4
_LONGEST = 1000


def excerpts_at(spot: Spot, frame: TracedFrame) -> list[Excerpt]:
    """The statement at `spot`, and then the assignments from which its variables come."""
    if (first := _excerpt(spot, frame)) is None:
        return []
    made = (Spot(each.value, (each, *spot.ancestors[-1:])) for each in _assignments(spot))
    return [first, *filter(None, (_excerpt(each, frame) for each in made))]


def _assignments(spot: Spot) -> Iterator[ast.Assign | ast.AugAssign]:
    waiting, seen = [spot.node], set[ast.AST]()
    for node in waiting:
        for reference in syntax.references(node):
            while isinstance(reference, ast.Subscript):
                reference = reference.value
            made = syntax.assignment(reference, spot._replace(node=node))
            if made and made not in seen and len(seen) < _MOST_ASSIGNMENTS:
                seen.add(made)
                waiting.append(made.value)
                yield made


def _excerpt(spot: Spot, frame: TracedFrame) -> Excerpt | None:
    """Of a statement that has a body, only the expression in its head is taken."""
    whole = spot.node
    for parent in spot.ancestors:
        if isinstance(whole, ast.stmt) or (
            hasattr(parent, "body") and not isinstance(parent, ast.expr)
        ):
            break
        whole = parent if isinstance(parent, ast.stmt | ast.expr) else whole
    if not isinstance(whole, ast.stmt | ast.expr) or (
        isinstance(whole, ast.stmt) and hasattr(whole, "body")
    ):
        return None
    file = frame.code.co_filename
    lines = [
        each.encode() for each in linecache.getlines(file)[whole.lineno - 1 : whole.end_lineno]
    ]
    lines[-1] = lines[-1][: whole.end_col_offset]
    text = b"".join(lines)[whole.col_offset :].decode()
    if len(text) > _LONGEST:
        return None
    calls = (each for each in ast.walk(whole) if isinstance(each, ast.Call))
    name_of = FrameCalls(frame).name
    named = {ast.unparse(each.func): name for each in calls if (name := name_of(each))}
    location = place(Frame(file, whole.lineno, frame.code.co_name))
    return Excerpt(location, whole.col_offset, text, ast.unparse(spot.node), named)
