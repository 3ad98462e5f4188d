"""The breaks at which the code acts on the world, or reads from it."""

import ast
from collections.abc import Iterator

from jitlab.core.findings._breaks.branches import BOTH_SIDES
from jitlab.core.findings._breaks.record import RAISED, UNTRACED_CALLS, Record, Seen, calls, says
from jitlab.core.findings._remedies import DYNAMO, OUTSIDE, setting
from jitlab.core.report import Remedy

_SEEDS = ("torch.random.manual_seed", "torch.random.seed", "torch.cuda.random.manual_seed",
          "torch.cuda.random.manual_seed_all", "random.Random.seed",
          "numpy.random.RandomState.seed", "numpy.random.seed")  # fmt: skip
_PYTHONS = ("random.Random", "_random.Random")
_GENERATOR = "torch._C.Generator"
_OTHER_NUMBERS = "The numbers then come from torch's generator."


def _listed(name: str, function: str, purpose: str) -> Remedy:
    """The remedy that adds a function to one of Dynamo's sets of logging functions."""
    key, module = f"{DYNAMO}.{name}_logging_functions", function.rpartition(".")[0]
    return Remedy(
        f"Add `{function}` to `{key}`, {purpose}.",
        alters="The message is then never shown." if name == "ignore" else "",
        settings={key: f"{key} | {{{function}}}"},
        preamble=module and f"import {module.partition('.')[0]}",
    )


def _message(seen: Seen) -> Iterator[Remedy]:
    function = {"print": "print", "_warnings.warn": "warnings.warn"}.get(seen.callee, "")
    given = seen.cause.arguments
    # Dynamo drops keyword arguments, such as `end` and `file`, or else refuses them.
    is_plain = all(not each.name and each.kind in ("tensor", "constant") for each in given)
    if function and given and is_plain:
        yield _listed("reorderable", function, "to have it run after the graph")
    elif function == "warnings.warn":
        yield _listed("ignore", function, "which drops the message")
    elif seen.callee.startswith("logging.Logger."):
        yield _listed("ignore", seen.callee, "which drops the message")
    yield Remedy(OUTSIDE, rewrite="effects.moved_to_the_end")


def _is_text(seen: Seen) -> bool:
    if seen.id in (33, 124):
        return "message" in seen.syntax
    is_formatted = seen.code is not None and isinstance(seen.code.node, ast.JoinedStr)
    is_converted = is_formatted or seen.callee in ("str", "repr", "format")
    return seen.id in (21, 569) or (
        seen.id in (59, *RAISED) and is_converted and bool(seen.tensors)
    )


def _return_and_print(seen: Seen) -> Iterator[Remedy]:
    yield Remedy(
        "Return the tensor, and print or log it outside the compiled function.",
        rewrite="effects.moved_to_the_end",
    )


def _seed_outside(seen: Seen) -> Iterator[Remedy]:
    text = "Take this line out, and set the seed before the call."
    yield seen.code.without_statement(text) if seen.code and seen.code.is_alone else Remedy(text)


def draws_a_fraction(seen: Seen) -> bool:
    """Whether the call draws one number from 0 to 1, with Python's generator or NumPy's."""
    owner, _, name = seen.callee.rpartition(".")
    is_uniform = name in ("random", "rand", "random_sample", "uniform")
    return (
        owner in (*_PYTHONS, "numpy.random.RandomState") and is_uniform and not seen.cause.arguments
    )


def _draws_within(seen: Seen) -> bool:
    called = map(seen.code.callee, ast.walk(seen.code.node)) if seen.code else ()
    return seen.callee == "range" and any(name.rpartition(".")[0] in _PYTHONS for name in called)


def _traced_draw(seen: Seen) -> Iterator[Remedy]:
    code, name = seen.code, seen.callee.rpartition(".")[2]
    call = code.node if code and isinstance(code.node, ast.Call) else None
    steers = {"if", "while", "steers"} & seen.syntax
    outside = Remedy("Draw outside the compiled function, and pass in the choice that is made.")
    # `torch.where` cannot choose a side that acts on other objects, or one that gives None.
    if {"effects", "optional"} & seen.syntax and "loop" not in seen.syntax:
        yield outside
        return
    if code and call and draws_a_fraction(seen) and steers:
        remedy = code.write(call, "torch.rand(())", f"{BOTH_SIDES} {_OTHER_NUMBERS}")
        remedy.text += " Then run both sides, and choose with `torch.where`."
        remedy.rewrite = "branches.where"
        yield remedy
    elif code and call and draws_a_fraction(seen):
        yield code.write(call, "torch.rand(())", _OTHER_NUMBERS)
    elif code and call and name in ("gauss", "normalvariate") and len(call.args) == 2:
        mean, deviation = map(code.operand, call.args)
        yield code.write(call, f"({mean} + {deviation} * torch.randn(()))", _OTHER_NUMBERS)
    elif name in ("shuffle", "sample"):
        yield Remedy("Index a tensor with `torch.randperm`.", alters=_OTHER_NUMBERS)
    elif name in ("choice", "choices"):
        yield Remedy(
            "Stack the choices, and index them with `torch.randint`.", alters=_OTHER_NUMBERS
        )
    if not (steers and "loop" in seen.syntax):  # Each pattern of choices would get a graph.
        yield outside


def _fill_anew(seen: Seen) -> Iterator[Remedy]:
    match (code := seen.code) and code.node:
        case ast.Call(ast.Attribute(owner, "random_"), [_, *_] as bounds, []) if code:
            made = f"torch.randint_like({', '.join(map(code.text, [owner, *bounds]))})"
            yield code.write(code.node, f"{code.text(owner)}.copy_({made})")
        case _:
            yield Remedy("Make a new tensor with `torch.randint` or `torch.rand`.")


def _global_generator(seen: Seen) -> Iterator[Remedy]:
    if (code := seen.code) and isinstance(call := code.node, ast.Call):
        kept = [*call.args, *(each for each in call.keywords if each.arg != "generator")]
        if len(kept) < len(call.args) + len(call.keywords):
            new = f"{code.text(call.func)}({', '.join(map(code.text, kept))})"
            yield code.write(call, new, "Seed with `torch.manual_seed` before the call.")
    yield Remedy("Draw the numbers outside the compiled function, and pass them in.")


def _store_afterwards(seen: Seen) -> Iterator[Remedy]:
    if seen.cause.within.endswith("checkpoint"):
        name = f"{DYNAMO}.skip_fwd_side_effects_in_bwd_under_checkpoint"
        yield setting({name: "True"}, ", to have it done in forward alone")
    yield Remedy("Return the value, and store it after that body has returned.")


def _probe_once(seen: Seen) -> Iterator[Remedy]:
    if "try" not in seen.syntax:
        yield Remedy("Install the module, or correct its name.")
        return
    text = "Try the import once, at the top level of the file, and use its result here."
    code, statement = seen.code, seen.code and seen.code.statement
    if code and isinstance(statement, ast.Import | ast.ImportFrom) and len(statement.names) == 1:
        name = statement.names[0].asname or statement.names[0].name
        if name.isidentifier():
            preamble = f"try:\n    {code.text(statement)}\n    _{name} = {name}\n"
            preamble += f"except ImportError:\n    _{name} = None"
            indent = " " * seen.cause.excerpts[0].column
            new = f"if ({name} := _{name}) is None:\n{indent}    raise ImportError({name!r})"
            yield Remedy(text, edits=[code.replacement(statement, new)], preamble=preamble)
            return
    yield Remedy(text)


RECORDS = [
    Record(
        "logging",
        "logs a message",
        when=lambda seen: (
            seen.id == 291 or (seen.id in UNTRACED_CALLS and seen.callee.startswith("logging."))
        ),
        remedies=_message,
    ),
    Record(
        "print",
        "prints or logs, which a graph cannot do",
        (*UNTRACED_CALLS, 296),
        calls("print", "tqdm.", "pprint.", "_io.TextIOWrapper.write"),
        _message,
    ),
    Record(
        "warning",
        "gives a warning, which a graph cannot do",
        (*UNTRACED_CALLS, 296),
        calls("_warnings.warn"),
        _message,
    ),
    Record(
        "tensor-text", "turns a tensor's value into text", when=_is_text, remedies=_return_and_print
    ),
    Record(
        "clock",
        "reads the clock, which a graph cannot do",
        when=calls("time.", "datetime."),
        remedies=says("Time around the call, outside the compiled function."),
    ),
    Record("seed", "sets a random seed", when=calls(*_SEEDS), remedies=_seed_outside),
    Record(
        "python-random",
        "draws a random Python value, which a graph cannot do",
        (*UNTRACED_CALLS, 33),
        lambda seen: seen.callee.rpartition(".")[0] in _PYTHONS or draws_a_fraction(seen),
        _traced_draw,
    ),
    Record(
        "python-random",
        "takes its bounds from a random Python value, which a graph cannot draw",
        (4841,),  # Dynamo has put off the break at the draw until its result is used.
        _draws_within,
        says("Draw outside the compiled function, and pass in the number as a Python int."),
    ),
    Record(
        "random-fill",
        "fills a tensor with random numbers in place, in a form that Dynamo does not trace",
        (107, 110),
        remedies=_fill_anew,
    ),
    Record(
        "generator",
        "uses a `torch.Generator`, which a graph cannot take",
        (*UNTRACED_CALLS, 55, 112, 7489, 7650),
        lambda seen: seen.id == 7650 or seen.has(_GENERATOR) or seen.callee == _GENERATOR,
        _global_generator,
        is_of_operands=True,
    ),
    Record(
        "lock",
        "takes a lock",
        (142, 156),
        lambda seen: seen.has("_thread.lock", "_thread.RLock"),
        says("Take the lock around the call, outside the compiled function."),
    ),
    Record(
        "context-manager",
        "enters a context manager that Dynamo cannot trace",
        (142, 262),
        remedies=says("Put the `with` around the call, outside the compiled function."),
    ),
    Record(
        "side-effect",
        "changes {operand} from within {within}, which may not change anything outside itself",
        (67, 1177, 4413),
        lambda seen: "register_hook" not in seen.cause.within,
        remedies=_store_afterwards,
        about=lambda operand: operand.kind in ("container", "object", "module"),
    ),
    Record(
        "failed-import",
        "fails to import, and Dynamo cannot trace that even where the code handles it",
        (22, 69),
        remedies=_probe_once,
    ),
]
