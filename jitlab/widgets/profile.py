"""The wording and columns of a `Profile`."""

import itertools
import textwrap

from jitlab.core.report import Location, Profile
from jitlab.core.report.measurements import LineTime, ProfileRow, program_of
from jitlab.core.source.expressions import spelled
from jitlab.widgets.markup import details, tag
from jitlab.widgets.measured import Cell, KernelName, Row, Sheet, number
from jitlab.widgets.memory import add_memory
from jitlab.widgets.split import add_split
from jitlab.widgets.static import CODE_LIMIT
from jitlab.widgets.units import amount, count, nbytes, seconds

_ROWS, _LINES = 30, 40


def appendix(profile: Profile) -> str:
    room, code = CODE_LIMIT, []
    for row in profile.kernels[:_ROWS]:
        if row.code and (room := room - len(row.code)) >= 0:
            code.append(details(f"{row.name} ({row.phase})", tag("pre", row.code)))
    return details("Code", *code) if code else ""


def sheet_of(profile: Profile) -> Sheet:
    name = program_of(profile, profile.backend, profile.private)
    if profile.backward:
        name = f"{name.removesuffix(',')}, forward and backward,"
    headline = (
        f"{name} takes {seconds(profile.unprofiled_s)} a call on {profile.device}; "
        f"eager takes {seconds(profile.eager_s)}."
    )
    sheet = Sheet("Profile", headline, "")
    sheet.add_call(profile.call, profile.location, profile.private)
    if profile.split:
        add_split(sheet, profile.split)
    rest = profile.kernels[_ROWS:]
    several = len({row.graph for row in profile.rows if row.graph}) > 1
    more = count(len(rest), "more row")
    rows = [_row(row, several) for row in profile.rows if not any(row is each for each in rest)]
    sums = [_sum(more, rest)] if rest else []
    sheet.add_table(rows, [*sums, _sum("total, as profiled", profile.rows)], bars="time")
    sheet.add_table([_row(row, several) for row in rest], folded=more)
    lines = slowest_lines(profile, _LINES)
    unlisted_s = sum(line.eager_s for line in profile.lines if line not in lines)
    elsewhere_s = profile.eager_elsewhere_s + unlisted_s
    elsewhere = [{"line": "on no line above", "eager": seconds(elsewhere_s)}] if elsewhere_s else []
    sheet.add_table([_line(line) for line in lines], elsewhere)
    if profile.memory:
        add_memory(sheet, profile.memory)
    sheet.add_small_print(profile.caveats, profile.notes)
    return sheet


def slowest_lines(profile: Profile, most: int) -> list[LineTime]:
    """The `most` slowest source lines of a profile, in the source's order."""
    slowest = sorted(profile.lines, key=lambda line: -max(line.eager_s, line.compiled_s))[:most]
    return [line for line in profile.lines if line in slowest]


def short_name(name: str) -> str:
    """A kernel's name without its middle. Its end tells it from its neighbours."""
    return name if len(name) <= 44 else f"{name[:29]}…{name[-14:]}"


def _row(row: ProfileRow, with_graph: bool) -> Row:
    return {
        "": Cell(short_name(row.name), kernel=KernelName(row.graph, row.phase, row.name)),
        "kind": "" if row.kind == row.name else row.kind,
        "graph": row.graph if with_graph and row.graph else "",
        "phase": row.phase or "",
        "time": number(row.time_s, seconds),
        "share": number(row.share, "{:.1%}".format),
        "calls": number(row.calls, "{:g}".format),
        "bytes (est.)": number(row.nbytes or None, nbytes),
        "FLOPs (est.)": number(row.flops or None, amount),
        "lines": textwrap.shorten(_places(row.locations), 44, placeholder=" …"),
        "module": _module(row.modules),
    }


def _module(paths: list[str]) -> str:
    """The last of them, without the model's name, which they all have."""
    names = [spelled(path).partition(".")[2] or spelled(path) for path in paths]
    return names[-1] + (", …" if names[1:] else "") if names else ""


def _places(locations: list[Location]) -> str:
    """The lines, with each cell or file named once: "In[2] line 3, 4; model.py:10"."""
    ordered = sorted({(each.file, each.line): each for each in locations}.items())
    by_file = itertools.groupby((each for _, each in ordered), key=lambda each: each.file)
    groups = (list(group) for _, group in by_file)
    return "; ".join(
        ", ".join([str(first), *(str(x.line) for x in rest)]) for first, *rest in groups
    )


def _sum(name: str, rows: list[ProfileRow]) -> Row:
    time_s, share = sum(row.time_s for row in rows), sum(row.share for row in rows)
    return {"": name, "time": seconds(time_s), "share": f"{share:.0%}"}


def _line(line: LineTime) -> Row:
    return {
        "line": str(line.location),
        "eager": number(line.eager_s, seconds),
        "compiled": number(line.compiled_s or None, seconds),
        "source": textwrap.shorten(line.source, 70, placeholder=" …"),
    }
