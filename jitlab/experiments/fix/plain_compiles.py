"""Options for code from plain `torch.compile`, whose call may be a library's and out of reach."""

import ast
from dataclasses import replace

from jitlab.core.findings._spelling import OPEN_SIZES
from jitlab.core.torch_api.options import for_torch, settings_of
from jitlab.experiments import spelling
from jitlab.experiments.fix.change import Candidate, Declined
from jitlab.experiments.fix.programs import Program


def has_plain_parts(program: Program) -> bool:
    return any(part.entrance for part in program.subject.outer_parts)


def in_its_terms(candidate: Candidate, program: Program) -> Candidate:
    """`candidate` as it can be written into the program, so that just that is tried."""
    options = dict(candidate.change.options)
    if not (options and has_plain_parts(program)):
        return candidate
    if program.own and not _makes_its_own_calls(program):
        settings = dict(options.pop("settings", None) or {})
        is_unsaid = all("dynamic" not in part.options for part in program.subject.outer_parts)
        if options.get("dynamic") is True and is_unsaid:  # An argument would override the setting.
            del options["dynamic"]
            settings |= {name: ast.literal_eval(code) for name, code in OPEN_SIZES.items()}
        inductors = options.pop("options", None) or {}
        settings |= {f"torch._inductor.config.{name}": each for name, each in inductors.items()}
        options |= {"settings": settings} if settings else {}
        if arguments := spelling.keywords_of(for_torch(options)):
            raise Declined(
                f"Give `torch.compile` `{', '.join(arguments)}`",
                "That call is made elsewhere. Give this to the library or the code that makes it.",
            )
    change = replace(candidate.change, options=options)
    return replace(
        candidate, what=candidate.what if change.texts else _words(options), change=change
    )


def _words(options: dict[str, object]) -> str:
    settings = (f"`{name} = {spelling.code_of(v)}`" for name, v in settings_of(options).items())
    lines, arguments = " and ".join(settings), ", ".join(spelling.keywords_of(for_torch(options)))
    if not arguments:
        return f"Set {lines}"
    return f"Give `torch.compile` `{arguments}`" + (f", and set {lines}" if lines else "")


def _makes_its_own_calls(program: Program) -> bool:
    """Whether the cell or script surely makes as many wrappers as its calls have gone through."""
    assert program.own is not None
    wrappers = {id(p.entrance.context) for p in program.subject.outer_parts if p.entrance}
    sure = (
        not any(map(_is_conditional, spot.ancestors))
        for spot in spelling.compile_calls(program.own)
    )
    return sum(sure) >= len(wrappers)


def _is_conditional(node: ast.AST) -> bool:
    if isinstance(node, ast.If | ast.IfExp):
        return not ast.unparse(node.test).startswith("__name__ ==")
    return isinstance(node, ast.Match | ast.BoolOp | ast.ExceptHandler)
