"""A loop that ends on a tensor's value, as `torch.while_loop`, which takes the same steps."""

import ast
from collections.abc import Iterator

from jitlab.core.source.edits import Text, indented
from jitlab.core.source.syntax import Spot
from jitlab.experiments.fix import traced_bodies
from jitlab.experiments.fix.change import Candidate, Declined, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names
from jitlab.experiments.fix.rewrites.conditions import (
    predicate,
    tests_at,
)

_WHAT = "Use `torch.while_loop`"


def while_loop(problem: Problem) -> Iterator[Candidate]:
    for text, spot in tests_at(problem):
        exit_ = spot.node if isinstance(spot.node, ast.If) else None
        spot = Spot(spot.ancestors[0], spot.ancestors[1:]) if exit_ else spot
        loop = spot.node
        if not isinstance(loop, ast.For | ast.While) or loop.orelse:
            raise Declined(_WHAT, "The loop has an `else`, or its exit is within another block.")
        if exit_ and (exit_ is not loop.body[-1] or len(exit_.body) > 1 or len(loop.body) < 2):
            raise Declined(_WHAT, "The loop does not end with a plain `if ...: break`.")
        body = loop.body[:-1] if exit_ else loop.body
        if obstacle := names.obstacle(body, spot, text):
            raise Declined(_WHAT, f"Its body would run only as a part of a graph, and {obstacle}")
        new = _rewritten(text, spot, loop, body, exit_)
        splices = [text.instead_of_block([loop], new)]
        yield Candidate(_WHAT, edit(text, splices), alters_if=traced_bodies.difference)
        # Its backward reads the number of steps from a tensor.
        change = edit(text, splices, options={"settings": {"capture_scalar_outputs": True}})
        yield Candidate(
            f"{_WHAT}, with `capture_scalar_outputs`", change, alters_if=traced_bodies.difference
        )


def _rewritten(
    text: Text, spot: Spot, loop: ast.For | ast.While, body: list[ast.stmt], exit_: ast.If | None
) -> str:
    known, later = names.bound_before(spot), names.read_after(spot)
    carried = [name for name in names.bound(*body) if name in known]
    counter = names.bound(loop.target) if isinstance(loop, ast.For) else []
    if lost := [n for n in names.bound(loop) if n in later and (n not in known or n in counter)]:
        raise Declined(_WHAT, f"`{lost[0]}` is used after the loop, and has no value before it.")
    if not carried or set(counter) & set(names.read(*loop.body)):
        raise Declined(_WHAT, "The body uses the number of the step, or hands nothing to the next.")
    # Each of these is a variable, its first value and its next one.
    state = [(name, name, names.as_result(name, body)) for name in carried]
    tests: list[str | None] = []
    if isinstance(loop, ast.For):
        match loop.iter:
            case ast.Call(ast.Name("range"), [limit]):
                steps = names.unused("steps", text)
                state.append(
                    (steps, f"{carried[0]}.new_zeros((), dtype=torch.long)", f"{steps} + 1")
                )
                tests.append(f"{steps} < {text.of(limit)}")
            case _:
                raise Declined(_WHAT, "The loop is not over `range(n)`.")
    elif not (exit_ and isinstance(loop.test, ast.Constant)):
        tests.append(predicate(loop.test, text))
    if exit_:
        done, test = names.unused("is_done", text), predicate(exit_.test, text)
        state.append((done, f"{carried[0]}.new_zeros((), dtype=torch.bool)", test or ""))
        tests.append(test and f"~{done}")
    if None in tests:
        raise Declined(_WHAT, "One part of the test may be there to guard another.")
    variables, first, following = (", ".join(each) for each in zip(*state, strict=True))
    results, first, following = (
        f"({each},)" if len(state) == 1 else each for each in (variables, first, following)
    )
    first = first if len(state) == 1 else f"({first})"
    goes_on, step = names.unused("goes_on", text), names.unused("one_step", text)
    test = " & ".join(
        f"({each})" if tests[1:] and each and " " in each else str(each) for each in tests
    )
    functions = (
        f"def {goes_on}({variables}):\n    return {test}\n\n"
        f"def {step}({variables}):\n{indented(names.out_of_place(body, text))}\n"
        f"    return {following}\n\n"
    )
    if _always_steps(loop):
        arguments = indented(f"{goes_on},\n{step},\n{first},\n")
        return f"{functions}{results} = torch.while_loop(\n{arguments})"
    start = names.unused("start", text)
    return (
        f"{functions}# The gradients of a `while_loop` that takes no step are wrong.\n"
        f"{start} = {first}\n{results} = torch.cond(\n    {goes_on}(*{start}),\n"
        f"    lambda: torch.while_loop({goes_on}, {step}, {start}),\n"
        f"    lambda: tuple(each.clone() for each in {start}),\n)"
    )


def _always_steps(loop: ast.For | ast.While) -> bool:
    match loop:
        case (
            ast.For(iter=ast.Call(args=[ast.Constant(value)])) | ast.While(test=ast.Constant(value))
        ):
            return isinstance(value, int) and value > 0
    return False
