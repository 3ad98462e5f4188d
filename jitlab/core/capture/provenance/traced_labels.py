"""The user's name for each value of a Dynamo graph: its variable, or else its expression."""

import ast
import functools
import re
from collections.abc import Mapping

from jitlab.core.capture.parse.graphs import PrintedGraph, sites
from jitlab.core.report import Node
from jitlab.core.source.expressions import LONGEST, last_name, shortened
from jitlab.core.source.locations import Frame, is_torch

_TARGETS = re.compile(
    r"^\s*for ([\w\s,*()]+) in |^((?:[\w\s,*)]|(?<!\w)\()+)(?::[^=(]+)?=(?!=)|(\w+) *:="
)
_NAMESPACES = re.compile(r"^torch\.(nn\.functional|_C\._nn|functional)\.|^torch\.(_C|ops)\.\w+\.")
_LONGEST_STATEMENT = 12
"""How many lines above an operation its variable is looked for."""


def label_traced(
    graph: PrintedGraph, stacks: Mapping[str, list[Frame]], lines: Mapping[str, Mapping[int, str]]
) -> None:
    """Label each operation. `stacks` has the frames at each site, and `lines` the source."""
    nodes = dict(sites(graph.stage))
    whole_calls = _whole_module_calls(nodes)
    brief: dict[str, str] = {}
    for site, node in nodes.items():
        path = site.removesuffix(node.name)
        if node.op == "placeholder":
            # A subgraph's input has the name of the node that is passed to it.
            if path and node.name in nodes:
                node.label, brief[site] = nodes[node.name].label, brief.get(node.name, node.name)
            else:
                brief[site] = last_name(node.label) if node.label[:1] != "<" else "…"
        elif site in graph.expressions and node.op != "get_attr":
            comment = graph.comments.get(site)
            own = [frame for frame in stacks.get(site, ()) if not is_torch(frame.file)]
            said = [comment.code] if comment and not is_torch(comment.frame.file) else []
            operands = {name: brief.get(path + name) or "…" for name in node.inputs}
            node.label = brief[site] = _variable(node, own, lines, said) or _expression(
                graph.expressions[site], operands, node.module if site in whole_calls else ""
            )


def _variable(
    node: Node, frames: list[Frame], lines: Mapping[str, Mapping[int, str]], said: list[str]
) -> str:
    """Dynamo names a node after the first variable that it is stored in, or else its operator."""
    stem = re.sub(r"_\d+$", "", node.name)
    reach = (
        1 if stem.strip("_") in node.target.lower().strip("_").split(".") else _LONGEST_STATEMENT
    )
    source = [lines.get(f.file, {}).get(f.line - up, "") for f in frames for up in range(reach)]
    assigned = {name for line in said + source for name in _assigned_on(line)}
    return next((name for name in (node.name, stem) if name in assigned), "")


@functools.lru_cache(maxsize=4096)
def _assigned_on(line: str) -> list[str]:
    return re.findall(r"\w+", " ".join("".join(found) for found in _TARGETS.findall(line)))


def _whole_module_calls(nodes: Mapping[str, Node]) -> set[str]:
    """The sites that are all that one call of a submodule does."""
    calls = [(site, node.module) for site, node in nodes.items() if node.op.startswith("call")]
    modules = ["", *(module for _, module in calls), ""]
    return {
        site
        for (site, module), before, after in zip(calls, modules, modules[2:], strict=False)
        if "." in module
        and not any(f"{each}.".startswith(f"{module}.") for each in (before, after))
    }


def _expression(printed: str, operands: Mapping[str, str], module: str) -> str:
    """A printed operation with its operands' labels. If that is long, it keeps only variables."""
    printed = re.sub(r"^(torch\.ops\.aten\.\w+)\.\w+\(", r"\1(", printed)  # The overload.
    printed = _NAMESPACES.sub(lambda found: "F." if found[1] else "", printed)
    printed = printed.replace("tag_activation_checkpoint(", "checkpoint(")
    variables = {name: text if text.isidentifier() else "…" for name, text in operands.items()}
    if module:
        return f"{last_name(module)}({next(iter(variables.values()), '')})"
    try:
        whole = _Respeller(operands).visit(ast.parse(printed).body[0])
        if len(ast.unparse(whole)) > LONGEST:
            whole = _Respeller(variables).visit(ast.parse(printed).body[0])
    except SyntaxError:  # An argument's printed form need not be Python.
        return f"{printed.partition('(')[0]}(…)"
    return shortened(whole.value if isinstance(whole, ast.Expr) else whole)


class _Respeller(ast.NodeTransformer):
    """Writes labels for nodes' names, and slices as they are typed."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels

    def visit_Name(self, node: ast.Name) -> ast.expr:
        label = self._labels.get(node.id, "..." if node.id == "Ellipsis" else node.id)
        if label.isidentifier():
            return ast.Name(label)
        try:  # As a tree, it gets the brackets that it needs.
            return ast.parse(label, mode="eval").body
        except SyntaxError:  # It is abbreviated.
            return ast.Name(label if re.fullmatch(r"(\(…\))?[\w.\[\]]+\([^()]*\)", label) else "…")

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_slice = isinstance(node.func, ast.Name) and node.func.id == "slice"
        is_slice &= len(node.args) == 3  # Any other is an operator of that name.
        self.generic_visit(node)
        if not is_slice:
            return node
        lower, upper, step = (None if ast.unparse(a) == "None" else a for a in node.args)
        return ast.Slice(lower, upper, step)
