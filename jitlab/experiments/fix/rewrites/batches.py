"""Changes to a program's data, which are tried by giving its recorded calls the new sizes."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitlab.core.report import GuardFailure
from jitlab.core.torch_api.tensor_internals import tree_leaves, tree_map_only
from jitlab.experiments.fix.change import Candidate, Change, Declined, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.recorded_program import RecordedProgram
from jitlab.experiments.spelling import keyword_splices


@dataclass(frozen=True)
class _WithoutShort:
    size: int

    def resized(self, arguments: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        """A full batch stands in for the short one."""
        is_short = any(each.shape[:1] == (self.size,) for each in _tensors(arguments))
        return first if is_short else arguments


@dataclass(frozen=True)
class _Padded:
    dimension: int
    length: int

    def resized(self, arguments: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        lengths = _lengths(arguments, self.dimension)[:1]

        def pad(value: torch.Tensor) -> torch.Tensor:
            if not (lengths and _lengths(value, self.dimension) == lengths):
                return value
            after = [0, 0] * (value.dim() - 1 - self.dimension)
            return torch.nn.functional.pad(value, [*after, 0, -lengths[0] % self.length])

        padded: dict[str, Any] = tree_map_only(torch.Tensor, pad, arguments)
        return padded


def without_the_last(problem: Problem) -> Iterator[Candidate]:
    failure = next((each for each in _real_failures(problem) if each.last_batch_of), None)
    if failure is None:
        return
    callee, keyword = {
        "DataLoader": ("DataLoader", "drop_last"),
        "Trainer": ("TrainingArguments|SFTConfig", "dataloader_drop_last"),
    }[failure.last_batch_of]

    def is_of_that_size(call: ast.Call) -> bool:
        sizes = (each.value for each in call.keywords if each.arg == "batch_size")
        return all(
            not isinstance(s, ast.Constant) or str(s.value) == failure.expected for s in sizes
        )

    change = _with_keyword(problem, callee, keyword, True, is_of_that_size)
    yield Candidate(
        f"Drop the last, short batch with `{keyword}=True`",
        replace(change, batches=(_WithoutShort(int(failure.actual)),)),
        "Its samples are then left out of each pass.",
    )


def padded(problem: Problem) -> Iterator[Candidate]:
    program, found = problem.runner.program, re.search(r"\[(\d+)\]$", problem.cause.expression)
    if not (isinstance(program, RecordedProgram) and found):
        return
    dimension = int(found[1])
    longest = max(_lengths(program.kwargs, dimension), default=1)
    length = 1 << (longest - 1).bit_length()
    change = _with_keyword(problem, r"DataCollator\w+", "pad_to_multiple_of", length)
    yield Candidate(
        f"Pad the batches to a multiple of {length}",
        replace(change, batches=(_Padded(dimension, length),)),
        f"The padding costs time, and must be masked. A batch longer than {length} compiles again.",
    )


def static_cache(problem: Problem) -> Iterator[Candidate]:
    """The remedy's assignment is tried next, if it can be."""
    if isinstance(problem.runner.program, RecordedProgram):
        raise Declined(
            'Set `cache_implementation = "static"`',
            "`generate()` makes the cache, and only its steps are recorded. "
            "`%jit_fix model.generate(...)` tries this.",
        )
    return iter(())


def _real_failures(problem: Problem) -> Iterator[GuardFailure]:
    program = problem.runner.program
    recompiles = program.real_report().recompiles if isinstance(program, RecordedProgram) else []
    nearest = (each.failures[0] for each in recompiles)
    return (each for each in nearest if each.source == problem.cause.expression)


def _with_keyword(
    problem: Problem,
    callee: str,
    keyword: str,
    value: object,
    fits: Callable[[ast.Call], bool] = lambda call: True,
) -> Change:
    """The edit of the program's one such call. If it has none or several, the user must choose."""
    if (text := problem.home) is None:
        return Change()
    calls = [spot.node for spot in text.spots() if isinstance(spot.node, ast.Call)]
    calls = [c for c in calls if re.search(rf"({callee})$", ast.unparse(c.func)) and fits(c)]
    if len(calls) != 1:
        return Change()
    return edit(text, keyword_splices(text, calls[0], {keyword: value}))


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _lengths(value: Any, dimension: int) -> list[int]:
    """Those of the ids and masks in `value`."""
    discrete = (each for each in _tensors(value) if not each.is_floating_point())
    return [each.shape[dimension] for each in discrete if each.dim() > dimension]
