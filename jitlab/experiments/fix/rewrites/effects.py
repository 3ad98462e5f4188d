"""Logging and appending, moved behind all of a function's tensor work and out of Dynamo's sight."""

import ast
import collections
import functools
import re
from collections.abc import Iterable, Iterator

from jitlab.core.report import Graph, Node, Report, Stage
from jitlab.core.source.edits import Splice, Text, indented
from jitlab.experiments.fix.change import Candidate, Declined, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names

_WHAT = "Do it after the graph"
_EFFECTS = re.compile(r"print|warn\w*|info|debug|error|log|append|extend")
_PRINTS = re.compile(r"\s+(?:print|warnings\.warn)\((.*)")
_PLAIN = re.compile(r"""(?<!f)("[^"]*"|'[^']*')|\w+=|[\w.]+\.(shape|dtype|size\(\))""")
"""The arguments that no write can change."""
_CHECKS_VALUES = re.compile(
    r"contained|assert|embedding|gather|scatter|index_|take|one_hot|multinomial|cross_entropy|"
    r"nll_loss|ctc_loss|cholesky|linalg_(inv|solve|eig|svd)|inverse"
)
_WRITES = re.compile(r"[a-z]_$|\b(setitem|i(add|sub|mul|truediv|pow))\b")


def moved_to_the_end(problem: Problem) -> Iterator[Candidate]:
    text, spots = problem.at(problem.finding.culprit) or (None, [])
    spot = next(
        (each for each in spots if _is_effect(each.node) and each.scope is each.ancestors[0]), None
    )
    if text is None or spot is None or not isinstance(spot.scope, ast.FunctionDef):
        return
    assert isinstance(spot.node, ast.stmt)
    tail = [spot.node, *names.siblings(spot)[1]]
    effects = [each for each in tail if _is_effect(each)]
    _require_movable(tail, effects, text)
    scopes = [each for each in spot.ancestors if isinstance(each, ast.FunctionDef)]
    own = {name for each in scopes for name in (*names.parameters(each), *names.bound(each))}
    splices, lines, given = [], list[str](), dict[str, str]()
    for effect in effects:
        line, kept = text.block([effect]), []
        for name in (each for each in names.read(effect) if each in own):
            # A variable that is bound again must reach the effect with the value that it had then.
            if name in names.bound(*tail[tail.index(effect) :]):
                earlier = names.unused(
                    f"{name}_{len(lines) + 1}" if lines else f"{name}_then", text
                )
                kept.append(f"{earlier} = {name}")
                line, name = _renamed(line, name, earlier), earlier
            given[name] = name
        lines.append(line)
        if effect is not tail[-1]:
            splices.append(_without(effect, "\n".join(kept), text))
    helper = names.of_helper("_after", spot, text)
    call = f"{helper}({', '.join(given)})"
    body = indented("\n".join(lines))
    definition = f"@torch.compiler.disable\ndef {call}:\n{body}\n"
    splices += [_ending(tail[-1], call, text), text.before(text.outermost(spot.scope), definition)]
    passed = [each for each in tail if each not in effects]
    check = functools.partial(_unsafe_to_move, passed, text)
    yield Candidate(_WHAT, edit(text, splices), alters_if=check)


def _is_effect(node: ast.AST) -> bool:
    """Whether `node` only logs or appends, be it under an `if`."""
    if isinstance(node, ast.If):
        return all(map(_is_effect, [*node.body, *node.orelse]))
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and bool(_EFFECTS.fullmatch(names.callee_of(call)))


def _require_movable(tail: list[ast.stmt], effects: list[ast.stmt], text: Text) -> None:
    others = [each for each in tail if each not in effects]
    passable = (ast.Assign, ast.If, ast.For, ast.With, ast.Pass)
    for each in (
        node for other in others for node in ast.walk(other) if isinstance(node, ast.stmt)
    ):
        if not (isinstance(each, passable) or (each is tail[-1] and isinstance(each, ast.Return))):
            raise Declined(_WHAT, f"It would have to pass `{text.of(each).splitlines()[0]}`.")
    for write in names.writes(*others):
        raise Declined(_WHAT, f"`{text.of(write)}` may change what it uses.")
    calls = (n for each in effects for n in ast.walk(each) if isinstance(n, ast.Call))
    for call in (each for each in calls if names.callee_of(each) in ("append", "extend")):
        container = ast.unparse(call.func).rpartition(".")[0]
        if any(re.search(rf"(?<![\w.]){re.escape(container)}\b", ast.unparse(n)) for n in others):
            raise Declined(_WHAT, f"Later code reads `{container}`.")


def _renamed(code: str, old: str, new: str) -> str:
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == old:
            node.id = new
    return ast.unparse(tree)


def _without(effect: ast.stmt, new: str, text: Text) -> Splice:
    """The effect's comments move with it, unless it has been respelt."""
    splice = text.instead_of_block([effect], new)
    return splice if new else splice._replace(text="")


def _ending(last: ast.stmt, call: str, text: Text) -> Splice:
    if _is_effect(last):
        return text.instead_of_block([last], call)
    if not isinstance(last, ast.Return):
        return text.after(last, call)
    if last.value is None or not any(
        isinstance(n, ast.Call | ast.operator | ast.Subscript | ast.unaryop | ast.cmpop)
        for n in ast.walk(last.value)
    ):
        return text.before(last, call)
    result = names.unused("result", text)
    computed = text.block([last]).replace("return", f"{result} =", 1)
    return text.instead_of_block([last], f"{computed}\n{call}\nreturn {result}")


def _operations(report: Report) -> Iterator[tuple[Node, Stage]]:
    for stage in (graph.stages["dynamo"] for graph in report.graphs if "dynamo" in graph.stages):
        yield from ((node, stage) for node in stage.nodes if node.op.startswith("call"))


def _unsafe_to_move(passed: list[ast.stmt], text: Text, report: Report) -> str:
    """Why a move behind the graph is unsafe, if it writes to any tensor or may raise on the way."""
    code = "\n".join(map(text.of, passed))
    for node, stage in _operations(report):
        if _is_write(node, stage):
            return f"A tensor that {node.location} changes in place may then be used changed."
        lines = (report.source_line(each).removeprefix("result =") for each in node.stack)
        if _may_raise(node, stage) and any(each and each.strip() in code for each in lines):
            return f"It is then not done in a call in which {node.location} raises."
    return ""


def _may_raise(node: Node, stage: Stage) -> bool:
    """Whether it does for some values, as a check, a factorisation or a lookup may."""
    indices = (
        each for each in stage.nodes if each.name in node.inputs[1:] and each.shape is not None
    )
    is_lookup = node.target.endswith("etitem") and any("int" in str(each.dtype) for each in indices)
    return is_lookup or bool(_CHECKS_VALUES.search(node.target))


def _is_write(node: Node, stage: Stage) -> bool:
    is_in_place = _WRITES.search(node.target) or "inplace = True" in _code_of(node, stage)
    return bool(is_in_place)


def unsafe_to_put_off(before: Report, report: Report) -> str:
    """Why printing after the graph is unsafe. `before` is of the program that prints at once."""
    earlier = _in_one_call(graph for graph in before.graphs if not graph.follows)
    passed = _in_one_call(report.graphs) - earlier
    # Of the operations of one kind, the last are those that the printing has passed.
    for node, stage in reversed([*_operations(report)]):
        if passed[node.target] and _may_raise(node, stage):
            return f"Nothing is then shown in a call in which {node.location} raises."
    return _overwritten_before_printing(report)


def _in_one_call(graphs: Iterable[Graph]) -> collections.Counter[str]:
    """How often each operation runs. A call runs only one of a frame's graphs."""
    frames = collections.defaultdict[object, collections.Counter[str]](collections.Counter)
    for graph in (each for each in graphs if "dynamo" in each.stages):
        frames[graph.frame] |= collections.Counter(n.target for n in graph.stages["dynamo"].nodes)
    return sum(frames.values(), collections.Counter[str]())


def _overwritten_before_printing(report: Report) -> str:
    lines = [line for source in report.sources.values() for line in source.lines.values()]
    shown = [found[1] for line in lines if (found := _PRINTS.match(line))]
    if not any(re.search(r"[A-Za-z_]", _PLAIN.sub("", each)) for each in shown):
        return ""
    for stage in (graph.stages["dynamo"] for graph in report.graphs if "dynamo" in graph.stages):
        held = {n.name for n in stage.nodes if n.op == "placeholder" and "." in n.label}
        for node in stage.nodes:
            is_write = _is_write(node, stage)
            if is_write and (not held.issuperset(node.inputs[:1]) or "self." in "".join(shown)):
                return f"A tensor that {node.location} changes in place may be printed changed."
    return ""


def _code_of(node: Node, stage: Stage) -> str:
    return stage.code.split("\n")[node.code_line - 1] if node.code_line else ""
