"""Plotly figures for the results of measurements. They use only bar and scatter traces."""

import html
import itertools
import json
import math
import textwrap

import plotly.graph_objects as go

from jitlab.core.report import Bench, Check, Profile
from jitlab.core.report.experiments import Tuning, TuningRow
from jitlab.core.report.measurements import Losses, Machine, ProfileRow, Timing, trusted
from jitlab.core.report.memory import Memory, MemoryTrace
from jitlab.widgets.profile import short_name, slowest_lines
from jitlab.widgets.units import nbytes, roughly, seconds

_GREY = "#8a8f98"
_COLOURS = ("#3b82d9", "#c47a10", "#2e9a5b", "#9a6bd6", "#e0524d")
_KINDS = {
    "kernel": ("generated kernel", _COLOURS[0]),
    "library": ("library call", _COLOURS[1]),
    "eager": ("eager operator", _COLOURS[3]),
    "guards": ("guards", _COLOURS[2]),
    "wrapper": ("wrapper", _GREY),
}
_BARS, _PHASES = 15, 8
_TIME = {"ticksuffix": "s", "exponentformat": "SI", "minexponent": 0}


def figures(result: Bench | Check | Profile | Tuning) -> list[go.Figure]:
    """The charts of a result's times, or of a check's steps."""
    if isinstance(result, Check):
        drawn = [_drift(result)] if result.drift else []
        return drawn + ([_losses(result.losses, result.first_bad_step)] if result.losses else [])
    if isinstance(result, Bench):
        if result.sweep:
            return [_sweep(result)]
        timings = trusted(result.baseline, result.timings.values())
        return [_timings(timings)] if timings and result.timings else []
    if isinstance(result, Tuning):
        if started := [row for row in result.rows if row.starts]:
            return [_starts(started)]
        timed = [row for row in result.rows if row.median_s and not row.withheld]
        best = result.rows[-1] if result.eager_wins else None if result.undecided else result.best
        return [_trade_offs(timed, best)] if timed else []
    drawn = [_rows(result)]
    if result.lines:
        drawn.append(_lines(result))
    if result.machine:
        drawn.append(_roofline(result, result.machine))
    return drawn


def display_with_charts(result: Bench | Check | Profile | Tuning) -> None:
    from IPython.display import display

    display(result._repr_mimebundle_(), raw=True)
    drawn = figures(result)
    if isinstance(result, Profile) and result.memory:
        drawn.insert(0, memory_figure(result.memory))  # Its table ends the sheet.
    for figure in drawn:
        # plotly's own renderers would add its whole script to the notebook.
        display({"application/vnd.plotly.v1+json": json.loads(figure.to_json())}, raw=True)


def _figure(title: str, height: int) -> go.Figure:
    """An empty figure, whose mid-toned greys suit a light page and a dark one."""
    axis = {"gridcolor": "rgba(136,136,136,.2)", "zeroline": False, "automargin": True}
    template = {"layout": {"font": {"color": _GREY, "size": 12}, "xaxis": axis, "yaxis": axis}}
    return go.Figure(
        layout={
            "template": template,
            "title": {"text": _plain(title), "x": 0.01, "font": {"size": 14}},
            "height": height,
            "margin": {"l": 10, "r": 20, "t": 40, "b": 40},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
        }
    )


def _label_rows(figure: go.Figure, labels: list[str]) -> None:
    """Label the rows. They are placed by number, so that two of one name stay apart."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [_plain(x) + " " for x in labels]}
    figure.update_layout(
        xaxis={**_TIME, "rangemode": "tozero"},
        yaxis={**ticks, "autorange": "reversed", "showgrid": False},
    )


def _drift(check: Check) -> go.Figure:
    figure = _figure("Error of each step, as a multiple of what rounding explains", 280)
    # A log scale has no zero, so a step with no error at all lies on the floor.
    floor = min([0.01, *filter(None, check.drift)])
    figure.add_scatter(
        x=list(range(1, len(check.drift) + 1)),
        y=[max(error, floor) for error in check.drift],
        mode="lines+markers",
        line={"color": _COLOURS[0], "width": 1},
        marker={"color": [_COLOURS[4 if error > 1 else 0] for error in check.drift], "size": 5},
        hovertext=[f"step {n}: {error:.2g}" for n, error in enumerate(check.drift, 1)],
        hoverinfo="text",
    )
    band = {"fillcolor": _COLOURS[2], "opacity": 0.12, "line_width": 0, "layer": "below"}
    figure.add_shape(type="rect", x0=0, x1=1, xref="paper", y0=floor / 2, y1=1, **band)
    figure.add_annotation(
        x=0, xref="paper", xanchor="left", y=0, yanchor="bottom", showarrow=False,
        text="rounding explains up to here", font={"color": _COLOURS[2]},
    )  # fmt: skip
    top = math.log10(max(*check.drift, 3.0))
    span = [math.log10(floor / 2), top + 0.1 * (top - math.log10(floor))]
    figure.update_layout(yaxis={"type": "log", "range": span, "exponentformat": "power"})
    figure.update_layout(yaxis_dtick=math.ceil((span[1] - span[0]) / 6), showlegend=False)
    return _by_step(figure, check.first_bad_step)


def _losses(losses: Losses, first_bad_step: int | None) -> go.Figure:
    figure = _figure("Loss when each side runs by itself", 280)
    sides = (("eager", losses.eager, _GREY, 3), ("compiled", losses.compiled, _COLOURS[0], 1.5))
    for name, values, colour, width in sides:
        figure.add_scatter(
            x=list(range(1, len(values) + 1)),
            y=[each if math.isfinite(each) else None for each in values],
            name=name,
            mode="lines" if values[1:] else "markers",
            line={"color": colour, "width": width},
        )
    figure.update_layout(legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1.15})
    return _by_step(figure, first_bad_step)


def _by_step(figure: go.Figure, first_bad_step: int | None) -> go.Figure:
    if step := first_bad_step:
        line = {"color": _COLOURS[4], "dash": "dot", "width": 1}
        figure.add_shape(type="line", x0=step, x1=step, y0=0, y1=1, yref="paper", line=line)
        figure.add_annotation(
            x=step, xanchor="right", y=1, yref="paper", showarrow=False,
            text=f"first bad step: {step:,}", font={"color": _COLOURS[4]},
        )  # fmt: skip
    return figure.update_layout(xaxis={"title": {"text": "step"}})


def _timings(timings: list[Timing]) -> go.Figure:
    figure = _figure("Time per call: the median, and each round", 110 + 44 * len(timings))
    colours = itertools.chain([_GREY], itertools.cycle(_COLOURS))
    for row, (timing, colour) in enumerate(zip(timings, colours, strict=False)):
        figure.add_bar(
            x=[timing.median_s],
            y=[row],
            orientation="h",
            width=0.7,
            marker={"color": colour, "opacity": 0.45},
            hovertext=[f"{_plain(timing.name)}: {seconds(timing.median_s)}"],
            hoverinfo="text",
        )
        rounds = len(timing.samples_s)
        figure.add_scatter(
            x=timing.samples_s,
            y=[row + 0.5 * (index / rounds - 0.5) for index in range(rounds)],
            mode="markers",
            marker={"color": colour, "size": 4},
            hoverinfo="skip",
        )
    _label_rows(figure, [timing.name for timing in timings])
    # One stalled round must not squash the bars.
    longest = max(min(max(each.samples_s), 1.6 * each.median_s) for each in timings)
    return figure.update_layout(
        showlegend=False, barmode="overlay", xaxis_range=[0, 1.05 * longest]
    )


def _sweep(bench: Bench) -> go.Figure:
    figure = _figure("Time per call by size", 340)
    series = [[point.baseline for point in bench.sweep]]
    series += [[point.timings[name] for point in bench.sweep] for name in bench.timings]
    shown = [trusted(point.baseline, point.timings.values()) for point in bench.sweep]
    colours = itertools.chain([_GREY], itertools.cycle(_COLOURS))
    for index, (timings, colour) in enumerate(zip(series, colours, strict=False)):
        figure.add_scatter(
            x=[point.size for point in bench.sweep],
            y=[t.median_s if t in own else None for t, own in zip(timings, shown, strict=True)],
            name=_plain(timings[0].name),
            mode="lines+markers",
            line={"color": colour},
        )
        if index and (size := bench.crossovers.get(timings[0].name)):
            line = {"color": colour, "dash": "dot", "width": 1}
            figure.add_shape(type="line", x0=size, x1=size, y0=0, y1=1, yref="paper", line=line)
            figure.add_annotation(
                x=math.log10(size),
                y=1 - 0.07 * (index - 1),
                yref="paper",
                xanchor="left",
                text=f"crossover ≈ {roughly(size)}",
                font={"color": colour},
                showarrow=False,
            )
    return figure.update_layout(
        xaxis={"type": "log", "dtick": 1, "title": {"text": "size"}},
        yaxis={"type": "log", "dtick": 1, **_TIME},
    )


def _trade_offs(rows: list[TuningRow], best: TuningRow | None) -> go.Figure:
    """Names are long and points lie close, so each name stands in a column, with a line to it."""
    height = max(320, 120 + 26 * len(rows))
    figure = _figure("Time and peak memory; a larger dot compiles for longer", height)
    longest = max(row.compile_s or 0 for row in rows) or 1
    kinds = {
        "best": _COLOURS[2],
        "trade-off": _COLOURS[0],
        "other": _GREY,
        "not a match": _COLOURS[4],
    }

    def kind_of(row: TuningRow) -> str:
        if row.outcome != "match":
            return "not a match"
        return "best" if row == best else "trade-off" if row.is_trade_off else "other"

    for kind, colour in kinds.items():
        if own := [row for row in rows if kind_of(row) == kind]:
            figure.add_scatter(
                x=[row.median_s for row in own],
                y=[row.peak_nbytes or 0 for row in own],
                name=kind,
                mode="markers",
                marker={
                    "color": colour,
                    "size": [8 + 16 * ((r.compile_s or 0) / longest) ** 0.5 for r in own],
                },
                hovertext=[f"{_plain(r.name)}: {seconds(r.median_s or 0)}" for r in own],
                hoverinfo="text",
            )
    slowest = max(row.median_s or 0 for row in rows)
    top = 1.15 * (max(row.peak_nbytes or 0 for row in rows) or 1)
    ordered = sorted(rows, key=lambda row: (row.peak_nbytes or 0, -(row.median_s or 0)))
    for index, row in enumerate(ordered):
        figure.add_annotation(
            x=row.median_s, y=row.peak_nbytes or 0, text=_plain(row.name), xanchor="left",
            ax=1.15 * slowest, axref="x", ay=top * (index + 0.5) / len(rows), ayref="y",
            arrowhead=0, arrowwidth=0.5, arrowcolor=_GREY, font={"color": kinds[kind_of(row)]},
        )  # fmt: skip
    memory = {"ticksuffix": "B", "exponentformat": "SI", "range": [-0.05 * top, top]}
    return figure.update_layout(
        xaxis={**_TIME, "range": [0, 1.15 * slowest]},
        yaxis=memory,
        margin_r=20 + 7 * max(len(row.name) for row in rows),
        legend={"orientation": "h"},
        showlegend=True,
    )


def _starts(rows: list[TuningRow]) -> go.Figure:
    what = "CPU time" if rows[0].starts[0].busy else "Time"
    figure = _figure(f"{what} to the first result, in a new process", 120 + 44 * len(rows))
    for index, name in enumerate(("cold start", "second start")):
        times = [row.starts[index].trusted_s for row in rows]
        figure.add_bar(
            x=times,
            y=list(range(len(rows))),
            name=name,
            orientation="h",
            marker={"color": _COLOURS[index]},
            text=list(map(seconds, times)),
            hoverinfo="name+text",
        )
    _label_rows(figure, [row.name for row in rows])
    return figure


def _rows(profile: Profile) -> go.Figure:
    rows = profile.rows[:_BARS]
    figure = _figure("Where a compiled call's time goes", 120 + 24 * len(rows))
    for kind, (name, colour) in _KINDS.items():
        if own := [(index, row) for index, row in enumerate(rows) if row.kind == kind]:
            figure.add_bar(
                x=[row.time_s for _, row in own],
                y=[index for index, _ in own],
                name=name,
                orientation="h",
                width=0.75,
                marker={"color": colour},
                hovertext=[_hover(row) for _, row in own],
                hoverinfo="text",
            )
    labels = [short_name(r.name) + (" (backward)" if r.phase == "backward" else "") for r in rows]
    _label_rows(figure, labels)
    return figure.update_layout(barmode="overlay")


def _lines(profile: Profile) -> go.Figure:
    lines = slowest_lines(profile, _BARS)
    figure = _figure("Time per source line", 120 + 34 * len(lines))
    for name, colour, times in (
        ("eager", _GREY, [line.eager_s for line in lines]),
        ("compiled", _COLOURS[0], [line.compiled_s for line in lines]),
    ):
        figure.add_bar(
            x=times,
            y=list(range(len(lines))),
            name=name,
            orientation="h",
            marker={"color": colour},
            hovertext=[f"{name}: {seconds(time_s)}" for time_s in times],
            hoverinfo="text",
        )
    labels = (f"{line.location}: {line.source}" for line in lines)
    _label_rows(figure, [textwrap.shorten(label, 60, placeholder=" …") for label in labels])
    return figure


def _roofline(profile: Profile, machine: Machine) -> go.Figure:
    figure = _figure(f"Roofline: {machine.name}, {machine.dtype}", 380)
    points = [
        (row, row.flops / row.nbytes, row.flops / row.time_s)
        for row in profile.rows
        if row.flops and row.nbytes and row.time_s
    ]
    ridge = machine.flops_per_s / machine.bytes_per_s
    intensities = [ridge, *(intensity for _, intensity, _ in points)]
    corners = [min(intensities) / 4, ridge, max(intensities) * 4]
    figure.add_scatter(
        x=corners,
        y=[min(machine.flops_per_s, machine.bytes_per_s * x) for x in corners],
        name=f"measured: {nbytes(machine.bytes_per_s)}/s, {machine.flops_per_s / 1e9:,.0f} GFLOP/s",
        mode="lines",
        line={"color": _GREY},
        hoverinfo="name",
    )
    for kind, (name, colour) in _KINDS.items():
        if own := [point for point in points if point[0].kind == kind]:
            figure.add_scatter(
                x=[intensity for _, intensity, _ in own],
                y=[rate for _, _, rate in own],
                name=f"{name} (estimated)",
                mode="markers",
                marker={"color": colour, "size": [7 + 22 * row.share**0.5 for row, _, _ in own]},
                hovertext=[_hover(row) for row, _, _ in own],
                hoverinfo="text",
            )
    return figure.update_layout(
        xaxis={"type": "log", "dtick": 1, "title": {"text": "FLOPs per byte (estimated)"}},
        yaxis={"type": "log", "exponentformat": "SI", "title": {"text": "FLOP/s (estimated)"}},
    )


def memory_figure(memory: Memory) -> go.Figure:
    figure = _figure("Tensor memory through the call", 260)
    sides = (("eager", _GREY, memory.eager), ("compiled", _COLOURS[0], memory.compiled))
    for name, colour, trace in sides:
        figure.add_scatter(
            x=[point.position for point in trace.points],
            y=[point.nbytes for point in trace.points],
            name=f"{name}, peak {nbytes(trace.points[trace.peak].nbytes)}",
            mode="lines",
            line={"color": colour, "shape": "hv", "width": 1.5},
            hovertext=[f"{name}: {nbytes(p.nbytes)}<br>{_plain(p.doing)}" for p in trace.points],
            hoverinfo="text",
        )
    eager, compiled = (_phase_starts(trace) for _, _, trace in sides)
    starts = compiled if eager == compiled and len(compiled) <= _PHASES else {}
    return figure.update_layout(
        xaxis={
            "tickvals": [*starts],
            "ticktext": [f"{x} →" for x in starts.values()],
            "range": [0, 1],
            "fixedrange": True,
        },
        yaxis={
            "ticksuffix": "B",
            "exponentformat": "SI",
            "rangemode": "tozero",
            "fixedrange": True,
        },
        hovermode="closest",
        hoverdistance=-1,
    )


def _phase_starts(trace: MemoryTrace) -> dict[float, str]:
    runs = itertools.groupby(trace.points, key=lambda point: point.phase)
    starts: dict[float, str] = {next(run).position: phase for phase, run in runs}
    if len(starts) > 1 and starts[max(starts)] == "forward":
        starts[max(starts)] = "after"
    return starts


def _hover(row: ProfileRow) -> str:
    lines = [row.name, f"{seconds(row.time_s)}, {row.share:.1%}", *map(str, row.locations[:4])]
    return "<br>".join(map(_plain, lines))


def _plain(text: str) -> str:
    """`text`, escaped: plotly reads tags in any text, and TeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")
