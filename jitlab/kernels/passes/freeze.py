"""The pass that sets apart the steps that depend on frozen weights alone, so that they run once."""

from collections import defaultdict
from dataclasses import replace

from jitlab.kernels import internals
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Nest, Step
from jitlab.kernels.ir.sizes import Polynomial, Size, symbols
from jitlab.kernels.ir.values import Buffer, Value, View, leaves, memory_of, values_in


def freeze(program: LoopProgram) -> LoopProgram:
    if not program.weights:
        return program
    writers: dict[Value, list[Step]] = defaultdict(list)
    for step in program.steps:
        for value in step.writes:
            writers[value].append(step)
    changing, weights = _changing(program), frozen_values(program)

    once = [
        step for step in program.steps if _is_foldable(step) and changing.isdisjoint(step.writes)
    ]
    while True:
        chosen = set(once)
        known = weights | {value for value, steps in writers.items() if chosen.issuperset(steps)}
        kept = [step for step in once if known.issuperset([*step.reads, *step.writes])]
        if kept == once:
            break
        once = kept
    rest = [step for step in program.steps if step not in chosen]
    return replace(program, steps=once + rest, folded=len(once)) if once else program


def frozen_values(program: LoopProgram) -> set[Value]:
    """The weights that the program leaves as they are, and all that it has folded from them."""
    weights = {value for value in program.inputs if value.name in program.weights}
    written = {value for step in program.steps for value in step.writes}
    return (weights - _changing(program) - written) | set(program.kept)


def _changing(program: LoopProgram) -> set[Value]:
    # The caller may change a result, so each call must make its own.
    changing = set(values_in(program.outputs))
    for step in program.steps:
        if isinstance(step, EagerCall) and internals.mutates(step.node.target):
            changing.update(step.reads)
    return {memory for value in changing for memory in memory_of(value)}


def _is_foldable(step: Step) -> bool:
    """Whether a step gives the same result, in memory of its own, whenever its operands are."""
    tensors = [value.whole for value in step.writes if isinstance(value, Buffer)]
    if isinstance(step, EagerCall):
        operands = list(leaves((step.args, step.kwargs)))
        tensors += [x for x in operands if isinstance(x, View)]
        numbers: list[Size] = [x for x in operands if isinstance(x, Polynomial)]
        is_aten = getattr(step.node.target, "namespace", "") == "aten"
        is_pure = is_aten and not step.node.is_impure() and not step.result.aliases
    else:
        assert isinstance(step, Nest)
        numbers, is_pure = list(step.sizes), not step.in_place
    numbers += [size for x in tensors for size in (*x.shape, *x.strides, x.offset)]
    return is_pure and not symbols(numbers)
