"""The wording and columns of a Triton preview."""

from collections.abc import Iterator

from jitlab.core.report import Kernel
from jitlab.kernels.preview.result import Preview
from jitlab.widgets import units
from jitlab.widgets.measured import Block, Patch, Remark, Row, Sheet, Tone, number

_GENERATORS = {"inductor": "Inductor", "jitlab": "jitlab's generator"}
_FIGURES = ("warps", "stages", "registers", "spills", "shared_bytes")
_DISAGREEMENTS: dict[str, Tone] = {"different": "error", "not-comparable": "muted"}
_LISTED_CHARACTERS = 400_000
"""More code than this would bloat the notebook's file. The inspector has all of it."""


def sheet_of(preview: Preview, with_code: bool = True) -> Sheet:
    sheet = Sheet("Preview", _headline(preview), "info")
    sheet.add_table([_row(kernel, preview) for kernel in preview])
    sheet.blocks += _remarks(preview)
    sheet.blocks += _listings(preview) if with_code else ()
    return sheet


def _headline(preview: Preview) -> str:
    kernels = units.count(len(preview), "Triton kernel")
    source = f"from {_GENERATORS.get(preview.generator, preview.generator)} for `{preview.target}`"
    if preview.arch is None:
        untimed = "" if preview.times_s else f" `%jit_profile {preview.target}(...)` adds times."
        return f"As run: {kernels} {source}.{untimed}"
    return f"Preview for {preview.arch}: {kernels} {source}. Not autotuned, and not timed."


def _row(kernel: Kernel, preview: Preview) -> Row:
    launch = kernel.launch
    time_s = preview.times_s.get((kernel.graph, kernel.phase, kernel.name))
    spills = f", {launch['spills']} spilled" if launch.get("spills") else ""
    blocks = (f"{name}={size}" for name, size in launch.items() if name not in _FIGURES)
    return {
        "Kernel": kernel.name,
        "Graph": f"{kernel.graph} {kernel.phase}",
        "Source": _lines(kernel),
        "Blocks": " ".join(blocks),
        "Warps": str(launch.get("warps", "")),
        "Registers": f"{launch.get('registers', '')}{spills}",
        "Shared": number(launch.get("shared_bytes"), units.nbytes),
        "Time": number(time_s or None, units.seconds),
    }


def _lines(kernel: Kernel) -> str:
    if not kernel.locations:
        return ""
    first, *rest = kernel.locations
    more = [str(place.line if place.file == first.file else place) for place in rest[:4]]
    return ", ".join([str(first), *more]) + (", ..." if len(rest) > 4 else "")


def _remarks(preview: Preview) -> Iterator[Remark]:
    yield from (Remark(problem, "warning") for problem in preview.problems)
    for graph, comparisons in preview.comparisons.items():
        opening = f"Graph {graph}, under Triton's interpreter"
        for each in comparisons:
            if each.agreement in _DISAGREEMENTS:
                yield Remark(f"{opening}: {each.text}", _DISAGREEMENTS[each.agreement])
        if agreeing := [each for each in comparisons if each.agreement not in _DISAGREEMENTS]:
            names = ", ".join(f"`{each.subject}`" for each in agreeing[:5])
            names += f" and {len(agreeing) - 5} more" if len(agreeing) > 5 else ""
            error = max(each.max_error or 0 for each in agreeing)
            yield Remark(f"{opening}, matches eager to within {error:.2g} in {names}.", "good")
    if preview.libraries:
        calls = units.count(len(preview.libraries), "call")
        names = ", ".join(
            dict.fromkeys(f"`{k.name.rstrip('_0123456789')}`" for k in preview.libraries)
        )
        yield Remark(f"Left to libraries: {calls} of {names}.", "muted")


def _listings(preview: Preview) -> Iterator[Block]:
    room = _LISTED_CHARACTERS
    for kernel in preview:
        room -= len(kernel.code) + sum(map(len, kernel.artifacts.values()))
        if room < 0:
            yield Remark("Only the inspector has the code of every kernel.", "muted")
            return
        title = f"{kernel.name} ({kernel.graph} {kernel.phase})"
        yield Patch(kernel.code, title)
        for form, code in kernel.artifacts.items():
            yield Patch(code, f"{form.upper()} of {title}")
