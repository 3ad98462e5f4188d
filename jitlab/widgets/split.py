"""The wording and columns of a `Split`, which a benchmark and a profile share."""

from jitlab.core.report.measurements import GraphTime, Split
from jitlab.widgets.measured import Remark, Row, Sheet, number
from jitlab.widgets.units import count, seconds

_RECOMPILING = {
    "stopped": "Recompiling has stopped: the latest calls needed no new graph.",
    "continues": "Recompiling has not stopped: the compiler still ran in the latest calls.",
    "at-limit": "Recompiling has stopped only because Dynamo has given up: some steps fit no "
    "graph, and run eagerly.",
    "every-step": "Recompiling has not stopped: each of the last steps has a graph of its own, so "
    "a longer loop would likely compile more.",
    "next-call": "Recompiling has not stopped: a second call, from where this one ends, would "
    "find a graph missing.",
}


def add_split(sheet: Sheet, split: Split, with_times: bool = True) -> None:
    def row(name: str, time_s: float, **more: str) -> Row:
        share = number(time_s / split.total_s, "{:.0%}".format)
        return {"": name, "time": number(time_s, seconds), "share": share, **more}

    rows: list[Row] = [
        {**row(_name(graph), graph.forward_s + graph.backward_s), **_details(graph)}
        for graph in split.graphs
    ]
    rows.append(row("eager code and guards", split.eager_s))
    rows.append(row("compiling", split.compiling_s) if split.compiling_s else _NO_COMPILING)
    sheet.add_table(rows if with_times else [], bars="time")
    text = _RECOMPILING[split.recompiling]
    if split.warm_up_compiles:
        compiles = count(split.warm_up_compiles, "compile")
        text += f" Warming up took {compiles}, in {seconds(split.warm_up_compiling_s)}."
    sheet.blocks.append(Remark(text, "" if split.recompiling == "stopped" else "warning"))


_NO_COMPILING: Row = {"": "compiling", "time": "none"}


def _name(graph: GraphTime) -> str:
    return f"graph {graph.graph} ({graph.function})"


def _details(graph: GraphTime) -> Row:
    each_s = (graph.forward_s + graph.backward_s) / graph.runs if graph.runs else None
    return {
        "runs": number(graph.runs, "{:,.4g}".format if graph.runs < 1000 else "{:,.0f}".format),
        "each": number(each_s, seconds),
        "of which backward": number(graph.backward_s or None, seconds),
        "compiled in": number(graph.compile_s, seconds),
        "inputs": ", ".join(graph.inputs),
    }
